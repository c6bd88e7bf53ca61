"""Random graphs on random machines, at every level, against PyTorch and the hazard checker."""

import random

import numpy as np
import pytest

from npucc.compiler import pipeline
from npucc.compiler.context import Context
from npucc.compiler.frontend.importer import Stored, import_graph
from npucc.compiler.frontend.tracing import trace
from npucc.compiler.optimizations import Optimization, chosen
from npucc.tools.run.program import Program
from npucc.tools.studies.single_run import time_program
from tests.compiler.random_programs import RandomProgram, random_chip, random_mesh


def check_program(seed, levels, chips=random_chip, more=frozenset()):
    program, rng = RandomProgram(seed), random.Random(seed)
    module = trace(lambda *leaves: program(*leaves), program.leaves)
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    weights = {names[n]: Stored(f"weight{n}", program.leaves[n]) for n in program.weights}
    graph = import_graph(module, weights).graph
    inputs = [leaf.numpy() for n, leaf in enumerate(program.leaves) if n not in program.weights]
    exact = program(
        *(leaf.double() if leaf.is_floating_point() else leaf for leaf in program.leaves)
    )
    for level in levels:
        config = chips(rng)
        compiled = Program(pipeline.compile_graph(graph, Context(config, chosen(level) | more)))
        execution = compiled.execute(inputs)
        for got, want in zip(execution.outputs, exact, strict=True):
            tolerance = 1e-4 * max(want.abs().max().item(), 1)
            np.testing.assert_allclose(got, want, 0, tolerance, err_msg=f"seed {seed}, -O{level}")
        report = time_program(compiled, config, inputs).to_dict()
        assert report["macs"] == execution.macs
        assert report["dram"]["requested_bytes"] == execution.requested_bytes
        assert report["cycles"] >= report["lower_bound_cycles"]


@pytest.mark.parametrize("seed", range(24))
def test_a_few(seed):
    check_program(seed, [seed % 2, 2])


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.long) for n in range(12, 512))]
)
def test_on_meshes_with_unlike_cores(seed):
    check_program(
        seed, [2], random_mesh, {Optimization.RESIDENT_WEIGHTS} if seed % 3 == 0 else set()
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24, 5024))
def test_many(seed):
    check_program(seed, [seed % 3])
