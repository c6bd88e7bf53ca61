"""Printing and parsing are inverses, in both forms and at both levels."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from xdsl.xdsl_opt_main import xDSLOptMain

from npucc import Error
from npucc.compiler.pipeline import compile_graph
from npucc.ir.graph import Location
from npucc.ir.text.document import parse_ir, print_ir
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.studies.single_run import time_program
from npucc.tools.workloads.catalogue import BUILT_INS, LANGUAGE_MODELS
from npucc.tools.workloads.named import capture_named
from tests.support import chip

GRAPH = (Path(__file__).parent / "every_field.mlir").read_text(encoding="utf-8")
TILES = """\
npu.program version = 1 {
  npu.func @"odd name"(%table, %ids, %out) {
    %core = npu.core
    %rows = npu.alloc address = 0 : memref<4xi64>
    npu.for %i = %core to 8 step 2 {
      %n = npu.min -4 * %i + 30, 4
      %tile, %before = npu.alloc depth = 2, address = 64 : memref<4xf16>, memref<4xf16>
      npu.wait load, counter = 4, lag = 1
      npu.load %tile<f16>[1], %table<f16, offset = 2 * %i>[0], axes = [(%n, step = 2, limit = 4)],
          gather = (%rows<i64>[1], stride = 8, limit = 5), space = shared, fill = -inf
      npu.wait vector, counter = load
      npu.vector extents = [%n], outputs = [%tile<f16>[0], %rows<i64>[1]], combiners = [max, none],
          accumulate = %i, counts_macs = true {
        %0 = npu.read %before<f16>[1] : f16
        %1 = npu.position (4 * %i, slopes = [1]) : i64
        npu.yield %0, %1
      }
      npu.store %out<f16>[1], %tile<f16>[1], axes = [(%n, start = %i, limit = 9)],
          space = scratchpads, combiner = add
      npu.signal store, counter = 4
    }
  }
  %a = npu.buffer address = 256 : memref<40xf16, "shared">
  npu.launch @"odd name", [%a, %a, %a], layer = ("l", operators = ["gather"], source = "m.py:3")
}
"""


def comparable(program):
    """Constants' elements are functions, which compare by identity."""
    return replace(program, constants=dict.fromkeys(program.constants))


@pytest.mark.parametrize("text", [GRAPH, TILES], ids=["graph", "tile"])
def test_every_field_comes_back(text):
    program = parse_ir(text).program
    assert print_ir(program).split() == text.split()
    assert parse_ir(print_ir(program, generic=True)).program == program


@pytest.mark.parametrize("text", [GRAPH, TILES], ids=["graph", "tile"])
def test_xdsl_parses_the_generic_form_and_we_parse_its_output(text, tmp_path):
    ours, theirs = tmp_path / "ours.mlir", tmp_path / "theirs.mlir"
    ours.write_text(print_ir(parse_ir(text).program, generic=True), encoding="utf-8")
    flags = ["--allow-unregistered-dialect", "--print-debuginfo"]
    xDSLOptMain(args=[*flags, str(ours), "-o", str(theirs)]).run()
    again = print_ir(parse_ir(theirs.read_text(encoding="utf-8")).program)
    # It renumbers values, so only the ops can be compared.
    assert [w for w in again.split() if "npu." in w] == [w for w in text.split() if "npu." in w]


# As LLVM's mlir-opt prints: results in packs, names used again in each region, aliased locations.
FROM_MLIR_OPT = """\
#loc1 = loc("net.py":7:0)
module {
  "npu.graph"() ({
    %0 = "npu.input"() {arguments = ["x"]} : () -> tensor<4xf32> loc(#loc1)
    %1:2 = "npu.kernel"() ({
      %3 = npu.generic (i = 4), out[i] : tensor<4xf32> { BODY(%0, exp) } loc(#loc3)
      %4 = npu.generic (i = 4), out[i] : tensor<4xf32> { BODY(%3, tanh) }
      "npu.yield"(%3, %4) {arguments = [#npu.term<$0>, #npu.term<$1>]} : (TWO) -> ()
    }) : () -> (TWO)
    %2 = npu.kernel {
      %3 = npu.generic (i = 4), out[i] : tensor<4xf32> { BODY(%1#1, neg) }
      npu.yield %3
    }
    "npu.output"(%1#0) {arguments = ["a", #npu.term<$0>]} : (tensor<4xf32>) -> ()
    "npu.output"(%2) {arguments = ["b", #npu.term<$0>]} : (tensor<4xf32>) -> ()
  }) {version = 1 : i64} : () -> ()
} loc(#loc)
#loc = loc(unknown)
#loc2 = loc("exp"(#loc1))
#loc3 = loc("layer"(#loc2))
""".replace("TWO", "tensor<4xf32>, tensor<4xf32>")
FROM_MLIR_OPT = re.sub(
    r"BODY\((.*), (\w+)\)",
    r"%5 = npu.read \1[i] : f32 %6 = npu.\2 %5 : f32 npu.yield %6",
    FROM_MLIR_OPT,
)


def test_what_mlir_opt_prints_is_read():
    graph = parse_ir(FROM_MLIR_OPT).program
    first, second, third = graph.ops()
    assert third.inputs[0].value == second.result
    assert [port.view.value for port in graph.outputs] == [first.result, third.result]
    assert first.result != third.result
    assert first.location == Location("layer", "exp", "net.py", 7)
    assert parse_ir(print_ir(graph)).program == graph


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%1#1", "%1#2", "is not defined here"),
        ("%1:2", "%1:3", "3 results but 2 types"),
        ("loc(#loc3)", "loc(#loc9)", "#loc9 is not defined"),
        ('"exp"(#loc1)', '"exp"(#loc3)', "is defined by itself"),
    ],
)
def test_bad_result_numbers_and_aliases_are_refused(old, new, message):
    with pytest.raises(Error, match=message):
        parse_ir(FROM_MLIR_OPT.replace(old, new))


XDSL_MAX_LAYERS = 200  # it takes minutes on the language models
QUICK = ("resnet18", "gemm:96x200x72")
MODELS = [name.replace("MxKxN", "96x200x72") for name in BUILT_INS | LANGUAGE_MODELS]


@pytest.mark.parametrize(
    "model", [m if m in QUICK else pytest.param(m, marks=pytest.mark.long) for m in MODELS]
)
def test_built_in_models_compile_from_text_to_the_same_cycles(model, tmp_path):
    config, stages = chip("tpuv3", {"dram.capacity": "2TB"}), {}
    capture = capture_named(model, Options(weights=False))
    original = capture.compile(config, lambda _, program: stages.update({type(program): program}))
    cycles = time_program(original, config).to_dict()["cycles"]
    for program in stages.values():
        text = print_ir(program)
        parsed = parse_ir(text).program
        assert comparable(parsed) == comparable(program)
        assert print_ir(parsed) == text
        binary = compile_graph(parsed, config)
        assert binary.code == original.binary.code
    assert time_program(Program(binary), config).to_dict()["cycles"] == cycles
    assert comparable(parse_ir(print_ir(capture.graph)).program) == comparable(capture.graph)
    for program in stages.values() if len(binary.manifest.layers) < XDSL_MAX_LAYERS else ():
        (path := tmp_path / "generic.mlir").write_text(print_ir(program, generic=True))
        xDSLOptMain(args=["--allow-unregistered-dialect", str(path), "-o", f"{path}.out"]).run()


def test_resnet18_prints_in_under_600_lines(cli):
    result = cli("ir", "resnet18", "--stage", "graph")
    assert result.out.count("npu.contract") >= 21
    assert result.out.count("\n") < 600
