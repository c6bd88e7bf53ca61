"""`npucc serve` on llama3-8b and a TPU v6e: what it costs the host, and how true its steps are."""

import json
import os
import resource
import subprocess
import sys
import tempfile

import click
import numpy as np

import npucc

MODEL = {"config": "tpuv6e", "dtype": "bf16"}


def write_trace(path, count):
    """Draw requests with about the lengths of Azure's conversations, at four a second."""
    random = np.random.default_rng(0)
    prompts = random.lognormal(6.7, 0.85, count).clip(2, 14_000).astype(int)
    outputs = random.lognormal(5.0, 0.85, count).clip(2, 1000).astype(int)
    rows = zip(random.exponential(0.25, count).cumsum(), prompts, outputs, strict=True)
    with open(path, "w") as file:
        print("arrived_at,num_prefill_tokens,num_decode_tokens", file=file)
        file.writelines(f"{time:.6f},{prompt},{output}\n" for time, prompt, output in rows)


def cpu_seconds(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


@click.group(help=__doc__)
def main():
    pass


@main.command()
def speed():
    """Give CPU times over that of `import torch`, from an empty cache of models and steps."""
    unit = min(cpu_seconds("-c", "import torch")[0] for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault(
            "NUMBA_CACHE_DIR", os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        )
        os.environ["XDG_CACHE_HOME"] = folder
        cpu_seconds("-m", "npucc", "run", "gemm:8x8x8", "--no-weights")  # compiles the simulator
        for label, count in (("first time", 1000), ("again", 1000), ("100 times as many", 100_000)):
            write_trace(trace := f"{folder}/trace.csv", count)
            command = f"serve llama3-8b --dtype bf16 -c tpuv6e --requests {trace} --json -"
            seconds, output = cpu_seconds("-m", "npucc", *command.split())
            error = json.loads(output)["interpolation"]["mean_error"]
            print(f"{label:18} {seconds / unit:5.1f}; steps are off by {error:.1%}", flush=True)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB")


@main.command()
def lone():
    """Divide a lone request's times by those of `run --phase`."""
    for length in (128, 2048, 6000):
        served = npucc.serve("llama3-8b", **MODEL, num_prompts=1, input_len=length, output_len=2)
        for name, phase, seq in (("ttft", "prefill", length), ("tpot", "decode", length + 1)):
            step = npucc.run("llama3-8b", **MODEL, weights=False, phase=phase, seq=seq)
            print(length, name, f"{served.to_dict()[f'mean_{name}_ms'] / 1000 / step.seconds:.2f}")


if __name__ == "__main__":
    main()
