"""The value check fails, with exit status 1, when the compiler makes a classic mistake."""

import json
from dataclasses import replace

import pytest

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.tools.run.program import Program
from npucc.tools.run.workload import Workload

MODEL = """
import torch

def model():
    return torch.nn.Linear(96, 80).eval(), (torch.randn(72, 96),)
"""


def drop_the_bias(instruction):
    if not isinstance(instruction, isa.Vector):
        return instruction
    sums = max(range(2), key=lambda n: sum(map(bool, instruction.inputs[n].strides)))
    steps = instruction.body.steps
    read = next(n for n, s in enumerate(steps) if (s.operation, s.literal) == ("input", sums))
    return replace(instruction, body=replace(instruction.body, results=(read,)))


def skip_a_k_tile(instruction):
    """Not accumulating onto the first tile loses it."""
    if not isinstance(instruction, isa.Matmul):
        return instruction
    assert instruction.accumulate != Affine()
    return replace(instruction, accumulate=instruction.accumulate - 1)


def misplace_a_tile(instruction):
    """Each tile of the input is taken from one row further down."""
    if (
        not isinstance(instruction, isa.Load)
        or not instruction.axes
        or instruction.axes[0].limit != 72
    ):
        return instruction
    first, *rest = instruction.axes
    return replace(instruction, axes=(replace(first, start=first.start + 1), *rest))


@pytest.mark.parametrize(
    ("mutate", "status"),
    [(lambda same: same, 0), (drop_the_bias, 1), (skip_a_k_tile, 1), (misplace_a_tile, 1)],
)
def test_run_notices(cli, tmp_path, monkeypatch, mutate, status):
    honest = Workload.compile

    def faulty(*arguments):
        program = honest(*arguments)
        return Program(replace(program.binary, code=tuple(map(mutate, program.binary.code))))

    monkeypatch.setattr(Workload, "compile", faulty)
    (tmp_path / "m.py").write_text(MODEL)
    outcome = cli(
        "run", "m.py:model", "-c", "edge", "--set", "scratchpad.size=12KiB", "--json", "r"
    )
    assert outcome.status == status
    assert ("FAILED" in outcome.out) == bool(status)
    assert json.loads((tmp_path / "r").read_text())["check"]["passed"] == (status == 0)
