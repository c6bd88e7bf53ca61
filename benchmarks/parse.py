"""Does parse time grow linearly? Parses and verifies ResNet-18's graph, and ten copies of it."""

import re
import time

from npucc.configs.load import load_config
from npucc.ir.text.document import parse_ir, print_ir
from npucc.ir.verify_graph import graph_faults
from npucc.tools.run.options import Options
from npucc.tools.studies.inspection.stages import snapshots
from npucc.tools.workloads.named import capture_named

COPIES = 10
ROUNDS = 5


def repeated(text, copies):
    """One graph that holds several copies of the text's, each with names of its own."""
    first, *body, last = text.splitlines(keepends=True)
    named = r'(%|npu\.(?:input|output) ")(?=[A-Za-z_])'
    return first + "".join(re.sub(named, rf"\1c{n}.", "".join(body)) for n in range(copies)) + last


def cpu_seconds(text):
    start = time.process_time()
    assert next(graph_faults(parse_ir(text).program), None) is None
    return time.process_time() - start


def main():
    capture = capture_named("resnet18", Options(weights=False))
    _, graph = snapshots(capture, load_config("tpuv3-core"), "graph", None)[-1]
    texts = [repeated(print_ir(graph), copies) for copies in (1, COPIES)]
    rounds = [[cpu_seconds(text) for text in texts] for _ in range(ROUNDS)]
    small, large = map(min, zip(*rounds, strict=True))
    for text, seconds in zip(texts, (small, large), strict=True):
        print(f"{len(text.splitlines()):>6,} lines: {seconds:.3f} s")
    print(f"{COPIES} times the text takes {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
