"""Times that can be worked out on paper. See `programs.PAPER` for the chip."""

import tracemalloc
from contextlib import contextmanager

import pytest

from npucc import progress
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.isa import Arithmetic, Barrier, Call, Layer, Set, Wait
from tests.backend_sim.timing.programs import (
    LOAD,
    MATRIX,
    STORE,
    VECTOR,
    binary,
    load,
    matmul,
    negate,
    paper_chip,
    repeat,
    store,
    time_job,
    total,
)

CORE, STEP = Affine.of("r0"), Affine.of("r1")
FILL_AND_DRAIN = 32 + 32 + 32 - 2
MIB = 2**20


def test_a_matmul_streams_its_rows_and_then_drains():
    counts = total([matmul(1000, 32, 32)])
    assert counts.cycles == 1000 + FILL_AND_DRAIN
    assert counts.macs_by_dtype == {DType.I8: 1000 * 32 * 32}
    assert counts.units["matrix"].busy == 1000
    assert counts.units["matrix"].stalled["pipeline"] == FILL_AND_DRAIN
    assert counts.units["vector"].idle == counts.cycles


def test_the_next_instruction_overlaps_the_latency():
    code = repeat(10, matmul(1000, 32, 32))
    assert total(code).cycles == 10 * 1000 + FILL_AND_DRAIN
    assert total(code, paper_chip({"queue_depth": 1})).cycles == 10 * (1000 + FILL_AND_DRAIN)


def test_only_flagged_macs_count():
    counts = total([matmul(8, 8, 8, DType.BF16), matmul(9, 9, 9, counts_macs=False)])
    assert counts.macs_by_dtype == {DType.BF16: 512}


def test_a_vector_takes_a_cycle_for_each_set_of_lanes():
    counts = total([negate(6401)])
    assert (counts.cycles, counts.vector_operations, counts.macs) == (101 + 4, 6401, 0)


def test_the_scratchpad_can_limit_compute():
    assert total([negate(6400)], paper_chip({"scratchpad.bytes_per_cycle": 16})).cycles == 800 + 4


def test_empty_commands_take_no_time():
    assert total([load(0, 5), matmul(0, 4, 4), negate(0), store(0)]).cycles == 0


def test_launch_is_paid_once_from_the_start_cycle():
    counts = total([negate(64), negate(64)], paper_chip({"launch_cycles": 500}), start_cycle=70)
    assert (counts.start_cycle, counts.cycles, counts.end_cycle) == (70, 506, 576)


def test_queues_run_side_by_side_until_told_to_wait():
    steps = [load(32000), matmul(1000, 32, 32), negate(6400), store(3200)]
    assert total(steps[:3]).cycles == 1100
    waits = [Wait(LOAD, LOAD), Wait(MATRIX, LOAD), Wait(VECTOR, MATRIX), Wait(STORE, VECTOR)]
    counts = total([each for pair in zip(waits, steps, strict=True) for each in pair])
    assert counts.cycles == 1100 + 1094 + 104 + 200
    assert counts.units["matrix"].stalled["load"] == 1100
    assert counts.units["vector"].stalled["matrix"] == 1100 + 1094
    assert counts.units["store"].busy == 200


def test_double_buffering_hides_the_loads():
    def cycles(lag):
        body = [Wait(LOAD, MATRIX, lag), load(9600), Wait(MATRIX, LOAD), matmul(1000, 32, 32)]
        return total(repeat(20, *body)).cycles

    assert cycles(0) == 20 * (400 + 1000 + FILL_AND_DRAIN)
    assert cycles(1) == 400 + 20 * 1000 + FILL_AND_DRAIN


def test_a_full_queue_holds_back_the_others():
    code = [*repeat(3, negate(6400)), load(32000)]
    assert total(code).cycles == 1100
    assert total(code, paper_chip({"queue_depth": 2})).cycles == 104 + 1100


def test_a_barrier_waits_for_the_slowest_core():
    code = [Layer(0), negate(CORE * 6400 + 6400), Barrier(), Layer(1), negate(640)]
    first, second = time_job(code, paper_chip({"cores": 2}), layers=2).layers
    assert (first.start_cycle, first.end_cycle) == (0, 204 + 20)
    assert (second.start_cycle, second.cycles) == (224, 14)
    assert first.units["vector"].stalled["barrier"] == 100 + 2 * 20


def test_work_stays_with_its_layer_when_layers_overlap():
    job = time_job([Layer(0), negate(6400), Layer(1), Layer(2), load(32000)], layers=4)
    assert [layer.cycles for layer in job.layers] == [104, 0, 996, 0]
    assert [layer.start_cycle for layer in job.layers] == [0, 104, 104, 1100]
    assert [layer.read_bytes for layer in job.layers] == [0, 0, 32000, 0]


def test_a_core_that_skips_a_barrier_is_named():
    config = paper_chip({"cores": 2})
    with pytest.raises(Error, match=r"core 1 waits at the BARRIER at instruction 1.*core 0 has"):
        total(repeat(CORE, Barrier()), config)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ([negate(1), Set("r1", Arithmetic.DIV, Affine(1), CORE)], "Instruction 1 divides by zero"),
        ([Call(0)], "nests"),
        ([Layer(1)], "names layer 1"),
        ([matmul(1, 1, 1, DType.F64)], "cannot multiply fp64"),
    ],
)
def test_faults_are_errors(code, message):
    with pytest.raises(Error, match=message):
        total(code)


def test_a_long_spell_of_control_instructions_takes_no_time():
    assert total([negate(64), *repeat(3_000_000), negate(64)]).cycles == 6


def _streams(config, *cores, write_on=None):
    """One DRAM-bound job on each of the cores."""
    one_core = load_config(config, {"cores": 1})
    jobs = []
    for core in cores:
        kind = store if core == write_on else load
        code = repeat(16, kind(MIB // 4, address=STEP * (MIB // 4)))
        jobs.append(Job(Launch(binary(code, one_core, dram_bytes=4 * MIB)), [core]))
    return [job.total for job in simulate(jobs, config).jobs]


@pytest.mark.parametrize("config", [paper_chip(), load_config("edge"), load_config()])
def test_two_dram_bound_jobs_each_take_twice_as_long(config):
    config = load_config(config, {"cores": 2, "launch_cycles": 0})
    (alone,) = _streams(config, 0)
    shared = _streams(config, 0, 1)
    assert [job.cycles / alone.cycles for job in shared] == pytest.approx([2, 2], rel=0.07)
    assert [job.read_bytes for job in shared] == [4 * MIB] * 2
    assert _streams(config, 1, 0) == shared[::-1]


@pytest.mark.parametrize(("few", "many"), [(store, load), (load, store)])
def test_neither_direction_starves(few, many):
    config = load_config("edge", {"cores": 2})
    one_core = load_config("edge")
    small = Job(Launch(binary([few(64)], one_core, dram_bytes=64)), [0], start_cycle=5000)
    large = Job(Launch(binary([many(16 * MIB)], one_core)), [1])
    timing = simulate([small, large], config)
    assert timing.jobs[0].total.cycles < 3000
    assert timing.cycles > 300_000


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"cores": [0]}, "Core 0 is given to job 0 and to job 'b'"),
        ({"cores": [2]}, "no core 2 for job 'b'"),
        ({"cores": [0, 1]}, "compiled for 1 core"),
        ({"cores": [1], "channels": [4]}, "no channel 4 for job 'b'"),
        ({"cores": [1], "channels": [0, 1, 2, 3]}, "No DRAM channel is left for job 0"),
        ({"cores": [1], "channels": [0]}, "job 'b' would take 3,221,225,472 bytes of DRAM"),
        ({"cores": [1], "dram_weight": 0}, "above 0"),
        ({"cores": [1], "start_cycle": -1}, "start cycle"),
        ({"cores": [1], "indices": []}, "one index stream"),
    ],
)
def test_jobs_that_do_not_fit_are_refused(second, message):
    program = binary([], paper_chip(), dram_bytes=3 * 2**30)
    launch = Launch(program, indices=second.get("indices"))
    other = Job(launch, name="b", **{key: second[key] for key in second.keys() - {"indices"}})
    with pytest.raises(Error, match=message):
        simulate([Job(Launch(program)), other], paper_chip({"cores": 2}))


def test_another_architecture_is_refused_and_other_costs_are_used():
    job = Job(Launch(binary([negate(6400)], paper_chip())))
    with pytest.raises(Error, match=r"array\.rows is 8"):
        simulate([job], paper_chip({"array.rows": 8}))
    costs = [simulate([job], paper_chip({"vector.costs.simple": n})).cycles for n in (1, 3)]
    assert costs == [104, 304]


def test_memory_does_not_grow_with_the_program():
    config = load_config("edge")

    def peak_bytes(steps):
        job = Job(
            Launch(binary(repeat(steps, load(1024, address=STEP * 1024), negate(64)), config))
        )
        tracemalloc.start()
        simulate([job], config)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peak_bytes(1000)
    assert peak_bytes(200_000) < 1.2 * peak_bytes(1000)


def test_a_long_run_can_be_interrupted():
    def interrupt(_amount):
        raise KeyboardInterrupt

    @contextmanager
    def reporter(_description, _total):
        yield interrupt

    with progress.reporting(reporter), pytest.raises(KeyboardInterrupt):
        total(repeat(10**10, negate(64)))
