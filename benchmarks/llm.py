"""Language models at full size on tpuv6e, in bf16 and without weights.

    python benchmarks/llm.py [host] [attention] [chips]

host: `npucc run llama3-8b` as a process of its own, against PyTorch's export and decomposition of
the same step in another; and what the decode step reads, against the least that it could.
attention: the MACs of causal attention at 8,192 tokens. chips: two models on eight chips.
The exit status is 1 if a figure misses its target.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from npucc.tools.workloads.catalogue import LANGUAGE_MODELS

MODEL, ELEMENT_BYTES = "llama3-8b", 2
SHAPE: Any = LANGUAGE_MODELS[MODEL].arguments
CONTEXTS = {"prefill": 2048, "decode": 4096}
LONG_PROMPT = 8192


class Figure(NamedTuple):
    name: str
    value: float
    most: float | None = None


def run(model: str, phase: str, context: int, *more: str) -> tuple[dict[str, Any], float, float]:
    """The report, and the whole process's CPU seconds and peak GiB."""
    options = f"--no-weights --dtype bf16 -c tpuv6e --phase {phase} --context {context} --json -"
    command = [sys.executable, "-m", "npucc", "run", model, *options.split(), *more]
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        output.seek(0)
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.load(output), usage.ru_utime + usage.ru_stime, peak_bytes / 2**30


def export_seconds(phase: str) -> float:
    """Of `torch.export.export` and `run_decompositions` alone, with nothing imported meanwhile."""
    from npucc.compiler.frontend.export import export
    from npucc.tools.workloads.models.resolve import load_model

    model = load_model(MODEL, phase=phase, context=CONTEXTS[phase], dtype="bf16", weights=False)
    start = time.process_time()
    export(model.module, model.inputs)
    return time.process_time() - start


def least_decode_bytes(context: int) -> int:
    """Every matrix but the embedding, of which a step uses one row, and the whole cache."""
    width = SHAPE["width"]
    kv_width = width // SHAPE["heads"] * SHAPE["kv_heads"]
    layer = width * (2 * width + 2 * kv_width + 3 * SHAPE["hidden"]) + 2 * context * kv_width
    return ELEMENT_BYTES * (SHAPE["layers"] * layer + width * (SHAPE["vocabulary"] + 1))


def host() -> Iterator[Figure]:
    for phase, context in CONTEXTS.items():
        report, seconds, peak_gib = run(MODEL, phase, context)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            exporting = pool.submit(export_seconds, phase).result()
        yield Figure(f"{phase}: simulated ms", report["seconds"] * 1e3)
        yield Figure(f"{phase}: CPU seconds", seconds)
        yield Figure(f"{phase}: CPU time / PyTorch's export", seconds / exporting, 3)
        yield Figure(f"{phase}: peak GiB", peak_gib, 2)
        if phase == "decode":
            least_bytes = least_decode_bytes(context)
            least_seconds = least_bytes / 1e9 / report["peak"]["dram_gb_per_s"]
            read_bytes = report["dram"]["read_bytes"]
            yield Figure("decode: bytes read / weights and cache", read_bytes / least_bytes, 1.1)
            yield Figure("decode: time / theirs at peak", report["seconds"] / least_seconds, 1.25)


def attention() -> Iterator[Figure]:
    layers = run(MODEL, "prefill", LONG_PROMPT)[0]["layers"]
    macs = sum(x["macs"] for x in layers if "scaled_dot_product_attention" in x["operators"])
    unmasked = SHAPE["layers"] * 2 * LONG_PROMPT**2 * SHAPE["width"]
    yield Figure("causal attention: MACs / unmasked", macs / unmasked, 0.6)


def chips() -> Iterator[Figure]:
    for model in ("llama3-70b", "mixtral-8x7b"):
        report = run(model, "decode", CONTEXTS["decode"], "--chips", "8")[0]
        cluster = report["cluster"]
        yield Figure(f"{model}: ms per token", report["seconds"] * 1e3)
        yield Figure(f"{model}: of which waiting for links", cluster["exposed_seconds"] * 1e3)
        yield Figure(f"{model}: collectives", len(cluster["collectives"]))
        yield Figure(f"{model}: GB read by a chip", report["dram"]["read_bytes"] / 1e9)
        yield Figure(f"{model}: joules per token", report["llm"]["joules_per_token"])


def main() -> int:
    parts = {part.__name__: part for part in (host, attention, chips)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    missed = 0
    for name, value, most in (figure for part in chosen for figure in parts[part]()):
        verdict = "" if most is None else f"  {'within' if value <= most else 'MISSES'} {most}"
        print(f"{name:45}{value:9.3f}{verdict}", flush=True)
        missed += most is not None and value > most
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
