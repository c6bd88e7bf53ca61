"""Bad IR gets a line, a column and a cause; what the verifier lets through compiles correctly."""

import random
import re
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from npucc.backend_sim.hazards.checker import HazardsFound
from npucc.compiler import pipeline
from npucc.compiler.scheduling.structure import Structure
from npucc.compiler.verify import first_fault
from npucc.ir.graph import Graph
from npucc.ir.schedule import Engine, Nest, Schedule
from npucc.ir.text.document import parse_ir, print_ir
from npucc.ir.text.source import SourceError
from npucc.tools.run.options import Options
from npucc.tools.workloads.ir_text.storage import header_for, read_ir
from npucc.tools.workloads.named import capture_named
from tests.support import captured, check_of, chip, randn

PASSES = Path(__file__).parent / "passes"
GRAPH = (Path(__file__).parents[2] / "examples" / "linear_relu.mlir").read_text(encoding="utf-8")
SCATTER = (PASSES / "bufferize.mlir").read_text(encoding="utf-8")
POOL = (PASSES / "fuse.mlir").read_text(encoding="utf-8")
TILES = (PASSES / "synchronize.mlir").read_text(encoding="utf-8")
PLACED = print_ir(
    program := pipeline.run_passes(
        parse_ir((PASSES / "allocate-scratchpad.mlir").read_text(encoding="utf-8")).program,
        pipeline.PASSES[-3:],
        chip(),
    ),
    header_for(program, chip()),
)


def error_in(text, tmp_path, config=None):
    (path := tmp_path / "bad.mlir").write_text(text, encoding="utf-8")
    with pytest.raises(SourceError) as raised:
        read_ir(str(path)).verify(config or chip())
    return raised.value


# The text, an edit to it, what the marked place starts with, and the cause.
EDITS = [
    (GRAPH, "%a[m, k]", "%aa[m, k]", "%aa", "%aa is not defined here. Did you mean '%a'?"),
    (GRAPH, "%2, %3", "%2, %4", "%4 :", "%4 is not defined"),
    (GRAPH, '"y", %y', '"y", %product', "%product", "not defined"),
    (GRAPH, "%b = npu", "%a = npu", "%a", "defined twice"),
    (GRAPH, "%0, %1", "%0, %a", "%a", "not a scalar"),
    (GRAPH, "256x64xf32", "256x64xf33", "f33", "expected one of f32"),
    (GRAPH, "256x64xf32", "?x64xf32", "tensor", "fixed sizes"),
    (GRAPH, "256x64xf32", "256x64xbf16", "%product", "one type, not f32 and bf16"),
    (GRAPH, "0.5 : f32", "1 : i32", "%2 =", "'add' cannot make f32 from f32, i32"),
    (GRAPH, "0.5 : f32", "300 : i8", "300", "does not fit in i8"),
    (GRAPH, "[m, n] : f32", "[m, n] : f16", "%0", "is not f16"),
    (GRAPH, "npu.max", "npu.maximum", "%4", "Did you mean 'npu.max'?"),
    (GRAPH, "%a[m, k]", "%a[m]", "%product", "takes 2 coordinates"),
    (GRAPH, "%a[m, k]", "%a[m, j]", "%product", "no loop 'j'"),
    (GRAPH, "%a[m, k]", "%a<shape = [96, 256], strides = [257, 1]>[m, k]", "%product", "spans"),
    (GRAPH, "out[m, n] +=", "out[m + 1, n] +=", "%product", "stay inside"),
    (GRAPH, "out[m, n] :", "out[m, 0] :", "%y = npu.generic", "needs a combiner"),
    (GRAPH, "%product[m, n]", "%product[m, 63 - n]", "%y = npu.generic", "just where it is"),
    (GRAPH, "(m = 96, n = 64), out", "(m = 95, n = 64), out", "%y = npu.generic", "96 iterations"),
    (GRAPH, "n = 64), out[m, n] : tensor<96", "n = 64), out[m, n] : tensor<97", "npu.out", "only"),
    (GRAPH, "m = 96", "m = 99999999999999999999", "9999", "64 bits"),
    (GRAPH, "version = 1", "version = 2", "npu.graph", "format version 2"),
    (GRAPH, "engines", "engine", "engine", "Did you mean 'engines'?"),
    (GRAPH, "[array, vector]", "[array, array]", "%y = npu.kernel", "must be vector"),
    (GRAPH, "[array, vector]", "[array]", "%y = npu.kernel", "each of the 2 stages"),
    (GRAPH, "m = 32", "m = 0", "%y = npu.kernel", "1 to 96"),
    (GRAPH, "[([m]), ([k])]", "[([m])]", "%y = npu.kernel", "once in 'nests'"),
    (GRAPH, "[([m]), ([k])]", "[([k]), ([m])]", "%y = npu.kernel", "must be outside"),
    (GRAPH, "[([m]), ([k])]", "[([m, k])]", "%y = npu.kernel", "nest of its own"),
    (GRAPH, "([k])", "([k], cores = 2)", "%y = npu.kernel", "cannot share 'k'"),
    (GRAPH, "([m])", "([m], cores = 2)", "%y = npu.kernel", "takes 2 cores"),
    (GRAPH, "vector])", "vector], retained = [2])", "%y = npu.kernel", "0 for %a, 1 for %b"),
    (SCATTER, '"twice", %twice', '"t", %twice, is_state = true', "npu.output", "only an input"),
    (POOL, "(i = 64, j = 48), out[i, j]", "(i = 63, j = 48), out[i, j]", "%y", "nothing writes"),
    (SCATTER, ", init = %table", "", "%once", "needs an init"),
    (SCATTER, "limit = 8", "limit = 9", "%once", "spans elements 0 to 35"),
    (SCATTER, "3xi64", "3xf32", "%once", "i32 or i64"),
    (SCATTER, "init = %table", "init = %update", "%once", "shape"),
    (SCATTER, '"twice", %twice', '"t", %twice, updates = "rows"', "npu.output", "strides"),
    (TILES, "cores = 1", "cores = 2", "npu.program", "written for cores = 2"),
    (TILES, "256 * %row>", "256 * %col>", "%col", "not defined"),
    (TILES, "256 * %row>", "256 * %tile>", "%tile>", "not an index"),
    (TILES, "memref<64xf32>", "memref<63xf32>", "npu.load", "bytes 0 to 255 of %tile"),
    (TILES, "memref<64xf32>", "memref<64xi32>", "npu.load", "holds i32"),
    (TILES, "0 to 8", "0 to 9", "npu.launch", "used up to byte 2,304"),
    (TILES, "0 to 8", "0 to 8 step 0", "npu.for", "positive steps"),
    (TILES, "[%x, %y]", "[%x]", "npu.launch", "takes 2 buffers"),
    (TILES, "[%x, %y]", "[%y, %x]", "npu.launch", "nothing has written"),
    (TILES, "launch @copy", "launch @move", "npu.launch", "no function @move"),
    (TILES, "%y = npu.buffer", "%y = npu.constant 0.0", "npu.launch", "is a constant"),
    (PLACED, "address = 256 : memref<20", "address = 128 : memref<20", "%out", "overlaps %in"),
    (PLACED, "address = 384", "address = 99999936", "%first", "the scratchpad has"),
    (PLACED, "alloc address = 384", "alloc", "%first", "either all"),
    (PLACED, "buffer address = 256", "buffer address = 64", "%y", "overlaps %x"),
]


@pytest.mark.parametrize(
    ("text", "old", "new", "marked", "cause"), EDITS, ids=[e[4] for e in EDITS]
)
def test_an_error_marks_its_place(tmp_path, text, old, new, marked, cause):
    text = re.sub(r" *//.*\n", "", text)
    assert old in text
    text = text.replace(old, new, 1)
    error = error_in(text, tmp_path)
    assert cause in error.cause
    assert text.split("\n")[error.line - 1][error.column - 1 :].startswith(marked)
    assert f"bad.mlir:{error.line}:{error.column}: " in str(error) and "^" in str(error)


@pytest.mark.parametrize("text", [GRAPH, TILES], ids=["graph", "tile"])
def test_text_cut_off_anywhere_is_refused_on_its_last_line(tmp_path, text):
    text = re.sub(r" *//.*\n", "", text).rstrip()
    for length in range(0, len(text), 5):
        assert error_in(text[:length], tmp_path).line == text[:length].rstrip().count("\n") + 1


@pytest.mark.parametrize("opening", ["[", "(", "%x<", "%x[", "{ npu.kernel "])
def test_very_deep_nesting_is_refused(tmp_path, opening):
    closing = {"[": "]", "(": ")", "%x<": ">", "%x[": "]"}.get(opening, "}")
    inside = opening * 20_000 + "1" * (closing != "}") + closing * 20_000
    error = error_in(f"npu.graph version = 1 {{\n npu.kernel {inside} }}", tmp_path)
    assert error.line == 2 and len(str(error)) < 500


def test_the_switch_names_the_pass_that_broke_the_ir():
    class DropInputs:
        name: ClassVar[str] = "drop-inputs"

        def run(self, graph, context):
            return replace(graph, inputs=())

    with pytest.raises(SourceError, match=r"(?s)<after drop-inputs>.*%a is not defined.*contract"):
        pipeline.run_passes(parse_ir(GRAPH).program, [DropInputs()], chip())


def mutated(text, rng):
    """The text with one word replaced by another from it, or by a nearby number."""
    words = list(re.finditer(r"%?[\w.]+", text))
    old = rng.choice(words)
    if old[0].isdigit():
        new = str(rng.choice([0, 1, 2, -1, int(old[0]) + 1, int(old[0]) - 1, int(old[0]) * 2]))
    else:
        new = rng.choice(
            [
                w[0]
                for w in words
                if (w[0][0] == "%") == (old[0][0] == "%") and abs(len(w[0]) - len(old[0])) < 4
            ]
        )
    return text[: old.start()] + new + text[old.end() :]


@pytest.mark.parametrize("tries", [200, pytest.param(6000, marks=pytest.mark.long)])
def test_a_mutated_file_is_refused_or_runs_correctly(tmp_path, tries):
    rng, path, config = random.Random(tries), tmp_path / "mutant.mlir", chip("edge", {"cores": 2})
    texts = [GRAPH, *(each.read_text(encoding="utf-8") for each in sorted(PASSES.glob("*.mlir")))]
    texts = [re.sub(r" *//.*\n", "", t).replace("cores = 1", "cores = 2") for t in texts]
    ran = 0
    for _ in range(tries):
        path.write_text(text := mutated(rng.choice(texts), rng))
        try:
            capture = capture_named(str(path), Options())
            capture.verifier.before(config)
        except SourceError:
            continue
        if not capture.metadata.has_weights:
            continue
        try:
            program = capture.compile(config)
        except HazardsFound:
            assert not isinstance(capture.graph, Graph), text
            continue
        if capture.value_check(program):
            assert check_of(capture, program).verdict != "failed", text
        else:
            program.execute(capture.example_inputs)
        ran += 1
    assert ran > tries // 50


def random_schedule(kernel, rng):
    structure = Structure(kernel)
    loops = [loop for loop in structure.extents if rng.random() < 0.5]
    loops.sort(
        key=lambda loop: rng.random() + any(loop in s.reduced for s in structure.stages) * 0.8
    )
    nests = []
    for loop in loops:
        if nests and rng.random() < 0.2:
            nests[-1] = replace(nests[-1], loops=(*nests[-1].loops, loop))
        else:
            nests.append(Nest((loop,), rng.choice([1, 1, 1, 2, 3])))
    return Schedule(
        tiles=tuple((loop, rng.randint(1, structure.extents[loop])) for loop in loops),
        nests=tuple(nests),
        engines=tuple(
            rng.choice(list(Engine)) if op.is_contraction else Engine.VECTOR for op in kernel.stages
        ),
        depth=rng.randint(1, 3),
        retained=tuple(n for n in range(len(structure.loads)) if rng.random() < 0.4),
    )


@pytest.mark.parametrize("tries", [40, pytest.param(1500, marks=pytest.mark.long)])
def test_a_random_schedule_is_refused_or_runs_correctly(tries):
    def model(image, filters, keys):
        features = torch.conv2d(image, filters, stride=2, padding=1).relu()
        return features, torch.softmax(keys @ keys.mT, -1) @ keys

    source = captured(model, randn(2, 3, 7, 6), randn(5, 3, 3, 3), randn(2, 7, 5))
    config, rng, graphs = chip("edge", {"cores": 6}), random.Random(tries), []
    source.compile(config, lambda _, each: graphs.append(each) if isinstance(each, Graph) else None)
    graph, ran = graphs[-1], 0
    for _ in range(tries):
        kernels = list(graph.kernels)
        number = rng.randrange(len(kernels))
        kernels[number] = replace(kernels[number], schedule=random_schedule(kernels[number], rng))
        if first_fault(edited := replace(graph, kernels=tuple(kernels)), config):
            continue
        program = replace(source, graph=edited).compile(config)
        assert check_of(source, program).passed, kernels[number].schedule
        ran += 1
    assert tries // 10 < ran < tries
