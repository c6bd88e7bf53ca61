"""Every mutant that can compute a wrong value is caught. `pytest -s` prints the counts."""

from collections import Counter
from dataclasses import replace
from itertools import permutations

import pytest

from npucc.backend_sim.hazards.checker import check_hazards
from npucc.backend_sim.launch import Launch
from npucc.compiler.codegen.link import link
from npucc.compiler.tile_passes.allocate import buffer_lifetimes
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.tile import Alloc, For, walk
from tests.backend_sim.hazards.adversary import goes_wrong, outputs_with
from tests.backend_sim.hazards.models import NAMES, small_model
from tests.support import chip, tiny_chip

NOTHING = isa.Set("r255", isa.Arithmetic.ADD, Affine.of("r255"), Affine())
CHIPS = {
    "tiny": tiny_chip(cores=2),
    "cramped": tiny_chip(cores=1, scratchpad__size="2KiB"),
    "five-core": tiny_chip(cores=5, scratchpad__size="3KiB"),
    "one-core": tiny_chip(cores=1, scratchpad__size="12KiB"),
    "roomy": chip(),
}


def with_instruction(binary, pc, instruction):
    return replace(binary, code=(*binary.code[:pc], instruction, *binary.code[pc + 1 :]))


def dropped_waits(binary, program, relink):
    for pc, each in enumerate(binary.code):
        if isinstance(each, isa.Wait):
            yield with_instruction(binary, pc, NOTHING)


def weakened_lags(binary, program, relink):
    for pc, each in enumerate(binary.code):
        if isinstance(each, isa.Wait) and each.lag < isa.MAX_LAG:
            yield with_instruction(binary, pc, replace(each, lag=each.lag + 1))


def dropped_barriers(binary, program, relink):
    for pc, each in enumerate(binary.code):
        if isinstance(each, isa.Barrier):
            yield with_instruction(binary, pc, NOTHING)


def moved(block, name, address):
    return tuple(
        replace(each, body=moved(each.body, name, address))
        if isinstance(each, For)
        else replace(each, address=address)
        if isinstance(each, Alloc) and each.name == name
        else each
        for each in block
    )


def shifted_tiles(binary, program, relink):
    for function in program.functions:
        tiles = [each for each in walk(function.body) if isinstance(each, Alloc)]
        for name, address in {
            (a.name, b.address): 0 for a in tiles for b in tiles if a.address != b.address
        }:
            mutant = replace(function, body=moved(function.body, name, address))
            functions = tuple(mutant if each is function else each for each in program.functions)
            yield relink(replace(program, functions=functions))


def shifted_tensors(binary, program, relink):
    lives, constants = buffer_lifetimes(program), {value.name for value in program.constants}
    for one, other in permutations(program.buffers, 2):
        (first, last), (other_first, other_last) = lives[one.name], lives[other.name]
        is_live = first <= other_last and other_first <= last
        if is_live and one.value.space is other.value.space and one.name not in constants:
            mutant = replace(one, address=other.address)
            buffers = tuple(mutant if each is one else each for each in program.buffers)
            try:
                yield relink(replace(program, buffers=buffers))
            except Error:
                continue


MUTATIONS = (dropped_waits, weakened_lags, dropped_barriers, shifted_tiles, shifted_tensors)


def try_mutants(mutation, name, config):
    source, stages = small_model(name), []
    binary = source.compile(config, lambda _, program: stages.append(program)).binary
    inputs = source.metadata.example_inputs
    wanted = outputs_with(binary, inputs, isa.Queue.LOAD)
    assert not goes_wrong(binary, inputs, wanted)
    counts = Counter()
    for mutant in mutation(binary, stages[-1], lambda p: link(p, config, source.metadata)):
        report, is_wrong = check_hazards(Launch(mutant)), goes_wrong(mutant, inputs, wanted)
        counts.update(tried=1, wrong=is_wrong, caught=not report.passed)
        if is_wrong:
            assert any(hazard.sites or "output" in hazard.message for hazard in report.hazards)
        if mutation is shifted_tensors:
            assert not report.passed
        if mutation in (dropped_waits, weakened_lags):
            assert {(h.kind, len(h.sites)) for h in report.hazards} <= {("missing wait", 2)}
    return counts


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_mutants_of_one_program(mutation):
    assert try_mutants(mutation, "convolutions", CHIPS["tiny"])["wrong"] > 0


@pytest.mark.long
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_mutants_of_many_programs(mutation):
    runs = (try_mutants(mutation, name, config) for name in NAMES for config in CHIPS.values())
    counts = sum(runs, Counter())
    print(f"\n{mutation.__name__}: {dict(counts)}")
    assert counts["wrong"] > counts["caught"] / 2
