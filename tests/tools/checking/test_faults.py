"""The second of three ops is corrupted, at each stage in turn."""

import json
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from torch import nn

from npucc.compiler import pipeline
from npucc.compiler.tile_passes.lower import Lower
from npucc.ir import isa, scalar
from npucc.tools.run.program import Program
from tests import support
from tests.support import captured, chip, randn, tiny_chip


class ThreeOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(12, 20)
        self.second = nn.LeakyReLU(0.25)
        self.third = nn.Linear(20, 7)

    def forward(self, x):
        return self.third(self.second(self.first(x)))


@cache
def three_ops(dtype=None):
    torch.manual_seed(0)
    return captured(ThreeOps().eval(), randn(9, 12), dtype=dtype)


def with_slope(body, slope):
    def changed(step):
        is_slope = step.dtype.is_float and step.literal == scalar.to_literal(0.25, step.dtype)
        return replace(step, literal=scalar.to_literal(slope, step.dtype)) if is_slope else step

    return replace(body, steps=tuple(map(changed, body.steps)))


@dataclass(frozen=True)
class Spoil:
    slope: float = 0.5
    name = "spoil"

    def run(self, graph, context=None):
        def spoilt(kernel):
            stages = (replace(op, body=with_slope(op.body, self.slope)) for op in kernel.stages)
            return replace(kernel, stages=tuple(stages))

        return replace(graph, kernels=tuple(map(spoilt, graph.kernels)))


def insert_pass(monkeypatch, new, position):
    honest = pipeline.passes_left

    def passes_left(*arguments):
        passes = list(honest(*arguments))
        lowering = next(n for n, each in enumerate(passes) if isinstance(each, Lower))
        passes.insert(0 if position == "first" else lowering, new)
        return tuple(passes)

    monkeypatch.setattr(pipeline, "passes_left", passes_left)


def check_of(source, program):
    return support.check_of(source, program).to_dict()


def assert_names_the_second_op(fault, source, slope=0.5):
    module = source.reference.module
    before = module.first(*source.reference.args)[tuple(fault["index"])].item()
    assert "leaky_relu" in fault["operators"]
    assert fault["want"] == pytest.approx(0.25 * before, rel=1e-2)
    assert fault["got"] == pytest.approx(slope * before, rel=1e-2)


@pytest.mark.parametrize(("dtype", "slope"), [(None, 0.5), (None, 0.25002), ("bf16", 0.75)])
def test_a_wrong_lowering(dtype, slope):
    source = replace(three_ops(dtype), graph=Spoil(slope).run(three_ops(dtype).graph))
    fault = check_of(source, source.compile(tiny_chip()))["fault"]
    assert (fault["stage"], fault["layer"]) == ("lowering", "second")
    assert fault["source"].startswith("test_faults.py:")
    assert_names_the_second_op(fault, source, slope)


@pytest.mark.parametrize("position", ["first", "last"])
def test_a_wrong_pass(monkeypatch, position):
    insert_pass(monkeypatch, Spoil(), position)
    fault = check_of(three_ops(), three_ops().compile(tiny_chip()))["fault"]
    assert (fault["stage"], fault["layer"]) == ("pass 'spoil'", "second")
    assert_names_the_second_op(fault, three_ops())


@pytest.mark.parametrize("config", [tiny_chip(), chip()], ids=["tiny", "roomy"])
def test_wrong_code(config):
    program = three_ops().compile(config)
    code = (
        replace(each, body=with_slope(each.body, 0.5)) if isinstance(each, isa.Vector) else each
        for each in program.binary.code
    )
    program = Program(replace(program.binary, code=tuple(code)))
    fault = check_of(three_ops(), program)["fault"]
    assert fault["stage"] == "tiling and code generation"
    (layer,) = (each for each in program.binary.manifest.layers if "leaky_relu" in each.operators)
    assert fault["layer"] == layer.name
    if layer is not program.binary.manifest.layers[-1]:
        assert_names_the_second_op(fault, three_ops())


def test_a_tensor_filled_piece_by_piece_is_not_blamed():
    source = captured(
        lambda x, w: torch.nn.functional.leaky_relu(torch.cat([x, x.exp()], 1) @ w, 0.25),
        randn(5, 6),
        randn(12, 4),
    )
    program = source.compile(tiny_chip())
    code = (
        replace(each, body=with_slope(each.body, 0.5)) if isinstance(each, isa.Vector) else each
        for each in program.binary.code
    )
    program = Program(replace(program.binary, code=tuple(code)))
    assert "leaky_relu" in check_of(source, program)["fault"]["operators"]


def test_a_model_that_exports_as_another():
    source = captured(lambda x: x + (1 if torch.compiler.is_exporting() else 2), randn(3, 4))
    fault = check_of(source, source.compile(chip()))["fault"]
    assert fault["stage"] == "export"
    assert fault["want"] - fault["got"] == pytest.approx(1)


def test_a_passing_check_compiles_nothing_again(monkeypatch):
    program = three_ops().compile(chip())
    monkeypatch.setattr(pipeline, "compile_graph", pytest.fail)
    assert check_of(three_ops(), program)["fault"] is None


def test_the_command_shows_it(cli, tmp_path, monkeypatch):
    insert_pass(monkeypatch, Spoil(), "first")
    (tmp_path / "m.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def model():\n"
        "    layers = nn.Linear(8, 8), nn.LeakyReLU(0.25), nn.Linear(8, 8)\n"
        "    return nn.Sequential(*layers).eval(), (torch.randn(4, 8),)\n"
    )
    outcome = cli("run", "m.py:model", "-c", "edge", "--json", "r.json")
    fault = json.loads((tmp_path / "r.json").read_text())["check"]["fault"]
    shown = " ".join(outcome.out.split())
    assert outcome.status == 1
    assert "first in layer '1' (leaky_relu" in shown
    assert f"{fault['index']} is {fault['got']:.8g}, not {fault['want']:.8g}" in shown
    assert "introduced by pass 'spoil'" in shown
