"""Language models at full size on tpuv6e, in bf16 and without weights.

    python benchmarks/llm.py [host] [blocks] [attention] [chips]

host: `npucc run llama3-8b` as a process of its own, against PyTorch's export and decomposition of
the same step in another; and what the decode step reads, against the least that it could.
blocks: exporting equal blocks once, against exporting each.
attention: the MACs of causal attention at 8,192 tokens. chips: two models on eight chips.
The exit status is 1 if a figure misses its target.
"""

import argparse
import hashlib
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
    """Return the report, and the whole process's CPU seconds and peak GiB."""
    options = f"--no-weights --dtype bf16 -c tpuv6e --phase {phase} --context {context} --json -"
    options += " --no-cache"
    command = [sys.executable, "-m", "npucc", "run", model, *options.split(), *more]
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        output.seek(0)
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.load(output), usage.ru_utime + usage.ru_stime, peak_bytes / 2**30


def exported(phase: str, each_block: bool) -> tuple[float, str]:
    """Return the CPU seconds of an export, with nothing imported meanwhile, and its ops' digest."""
    import torch

    from npucc.compiler.frontend.export import decompose, export, quietly
    from npucc.compiler.frontend.importer import import_program
    from npucc.garbage import without_garbage_collection
    from npucc.ir.signature import signature_of
    from npucc.tools.workloads.models.resolve import load_model

    model = load_model(MODEL, phase=phase, context=CONTEXTS[phase], dtype="bf16", weights=False)
    export(torch.nn.ReLU(), (torch.ones(1),))
    start = time.process_time()
    with without_garbage_collection(), quietly():
        if each_block:
            program = decompose(torch.export.export(model.module, model.inputs))
        else:
            program = export(model.module, model.inputs)
    seconds = time.process_time() - start
    ops = list(import_program(program, model.argument).graph.ops())
    text = repr((signature_of(ops).key, [op.location for op in ops]))
    return seconds, hashlib.sha256(text.encode()).hexdigest()


def exported_apart(phase: str, each_block: bool) -> tuple[float, str]:
    """Call `exported` in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(exported, phase, each_block).result()


def least_decode_bytes(context: int) -> int:
    """Count the whole cache, and every matrix but the embedding, of which a step uses one row."""
    width = SHAPE["width"]
    kv_width = width // SHAPE["heads"] * SHAPE["kv_heads"]
    layer = width * (2 * width + 2 * kv_width + 3 * SHAPE["hidden"]) + 2 * context * kv_width
    return ELEMENT_BYTES * (SHAPE["layers"] * layer + width * (SHAPE["vocabulary"] + 1))


def host() -> Iterator[Figure]:
    for phase, context in CONTEXTS.items():
        report, seconds, peak_gib = run(MODEL, phase, context)
        exporting, _ = exported_apart(phase, each_block=True)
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


def blocks() -> Iterator[Figure]:
    (once, ours), (each, theirs) = (exported_apart("decode", each) for each in (False, True))
    yield Figure("export: CPU seconds, equal blocks once", once)
    yield Figure("export: CPU seconds, each block", each)
    yield Figure("export: once / each", once / each, 0.25)
    yield Figure("export: graphs that differ", int(ours != theirs), 0)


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
    parts = {part.__name__: part for part in (host, blocks, attention, chips)}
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
