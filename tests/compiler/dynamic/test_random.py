"""Random programs with branches and bounds from data, against PyTorch and the hazard checker."""

import random

import numpy as np
import pytest
import torch

from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.tools.studies.single_run import time_program
from tests.compiler.random_programs import DataDependentProgram, random_chip
from tests.support import captured


def check_program(seed):
    function, config = DataDependentProgram(seed), random_chip(random.Random(seed))
    function.forget_generators()
    workload = captured(lambda *leaves: function(*leaves), *function.leaves, optimize=seed % 3)
    program, inputs = workload.compile(config), workload.example_inputs
    with torch.compiler.set_stance("force_eager"):
        exact = function(*(x.double() if x.is_floating_point() else x for x in function.leaves))
    execution = program.execute(inputs)
    for got, want in zip(execution.outputs, exact, strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-4 * max(want.abs().max().item(), 1))
    require_no_hazards(execution.launch)
    report = time_program(program, config, inputs, workload.value_check(program)).to_dict()
    assert (report["macs"], report["check"]["verdict"]) == (execution.macs, "passed")
    assert report["dram"]["requested_bytes"] == execution.requested_bytes


@pytest.mark.parametrize("seed", range(6))
def test_a_few(seed):
    check_program(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6, 306))
def test_many(seed):
    check_program(seed)
