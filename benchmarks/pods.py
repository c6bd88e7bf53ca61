"""What pods cost on the host, with the CPU time of `import torch` in the same run as the unit.

Each command runs in a process of its own, without the cache of workloads.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import npucc

TRAINING = "--train --dtype bf16 --optimizer adamw --seq 8192 -c tpuv5p --no-cache"
MESH = "dp=4,fsdp=256,tp=4"
COMMANDS = {
    "run": f"run llama3-405b {TRAINING} --no-weights --recompute full --parallel {MESH}",
    "plan": f"plan llama3-70b {TRAINING} --chips 256 --batch 2 -j 1",
}


def cost(*arguments):
    """Give the CPU seconds and the peak bytes of a Python process."""
    usage = os.wait4(subprocess.Popen([sys.executable, *arguments]).pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def host():
    cost("-m", "npucc", "run", "gemm:8x8x8", "--json", os.devnull)  # compiles the simulator
    for name, command in COMMANDS.items():
        unit = min(cost("-c", "import torch")[0] for _ in range(3))
        seconds, peak_bytes = cost("-m", "npucc", *command.split())
        print(
            f"{name}: {seconds / unit:.1f} imports of torch, {peak_bytes / 2**30:.2f} GiB",
            flush=True,
        )


def agreement():
    """Compare the time that one chip and the links give with that of every event."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=2048, intermediate_size=8192, num_attention_heads=16
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        step = {"train": True, "dtype": "bf16", "seq": 1024, "batch": 2, "weights": False}
        for parallel in ("fsdp=16", "fsdp=4,tp=4", "dp=2,fsdp=2,tp=2,pp=2"):
            options = step | {
                "parallel": parallel,
                "micro_batches": 2 if "pp" in parallel else None,
            }
            quick, exact = (
                npucc.run(f"hf:{folder}", "tpuv5e", exact=x, **options) for x in (False, True)
            )
            print(f"{parallel}: {quick.seconds / exact.seconds - 1:+.2%}", flush=True)


def deepseek():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps(transformers.DeepseekV3Config().to_dict())
        )
        step = {"phase": "decode", "dtype": "bf16", "context": 4096, "batch": 16, "weights": False}
        print(npucc.run(f"hf:{folder}", "tpuv5p", parallel="ep=64", **step))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("host", "agreement", "deepseek"):
        globals()[part]()
