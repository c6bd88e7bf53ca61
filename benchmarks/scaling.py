"""How compiling and timing grow with depth, on a Llama-3-8B shape without weights.

    python benchmarks/scaling.py [--layers 8]

Runs N and 4N layers (bf16, 512 tokens), each in a process of its own, and prints each step's CPU
time and the peak memory. A step that is linear in the number of layers has a ratio of 4.
"""

import argparse
import gc
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

FACTOR = 4
# The shape is that of Meta's published config.json for Llama 3 8B.
LLAMA3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def measure(layers: int, config_name: str) -> tuple[dict[str, float], float]:
    """CPU seconds for each step, and the peak resident MiB."""
    _steps(1, config_name)  # imports and caches are not what grows
    gc.collect()
    gc.freeze()  # or a full collection of torch's objects lands in some step by chance
    seconds = _steps(layers, config_name)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 2**20


def _steps(layers: int, config_name: str) -> dict[str, float]:
    import transformers

    from npucc.compiler.codegen.link import Metadata, link
    from npucc.compiler.frontend.export import export
    from npucc.compiler.frontend.importer import import_program
    from npucc.compiler.pipeline import PASSES, run_passes
    from npucc.configs.load import load_config
    from npucc.tools.run.program import Program
    from npucc.tools.studies.single_run import time_program
    from npucc.tools.workloads.models.resolve import load_model

    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"], num_hidden_layers=layers, **LLAMA3_8B
        ).save_pretrained(folder)
        model = load_model(f"hf:{folder}", seq=512, weights=False, dtype="bf16")
    config = load_config(config_name)
    seconds: dict[str, float] = {}
    start = time.process_time()

    def finished(step: str) -> None:
        nonlocal start
        seconds[step] = seconds.get(step, 0.0) + time.process_time() - start
        gc.collect()
        start = time.process_time()

    exported = export(model.module, model.inputs, model.kwargs)
    finished("export (PyTorch)")
    graph = import_program(exported).graph
    finished("import")
    program = run_passes(graph, PASSES, config, lambda each, _: finished(each.name))
    binary = link(program, config, Metadata(has_weights=False))
    finished("link")
    time_program(Program(binary), config)
    finished("simulate")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=8, help="N (default: 8)")
    parser.add_argument("--config", default="tpuv3-core")
    arguments = parser.parse_args()
    depths = (arguments.layers, FACTOR * arguments.layers)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        (few, few_mib), (many, many_mib) = pool.map(measure, depths, [arguments.config] * 2)
    rows = [(f"{step}, s", few[step], many[step]) for step in few]
    rows += [("all, s", sum(few.values()), sum(many.values())), ("peak, MiB", few_mib, many_mib)]
    print(f"{'layers':<28}{depths[0]:>10}{depths[1]:>10}{'ratio':>8}")
    for label, small, large in rows:
        print(f"{label:<28}{small:>10.3f}{large:>10.3f}{large / max(small, 1e-9):>8.1f}")


if __name__ == "__main__":
    main()
