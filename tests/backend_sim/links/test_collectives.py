from dataclasses import replace

import numpy as np
import pytest

from npucc.backend_sim.execution.cluster import execute_chips
from npucc.backend_sim.execution.executor import execute
from npucc.backend_sim.hazards.checker import check_hazards
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.plans import ALGORITHMS
from npucc.backend_sim.links.rings import find_rings
from npucc.backend_sim.timing.cluster import simulate_chips
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.configs.topology import load_topology
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.isa import Await, Pattern
from npucc.ir.manifest import Tensor
from npucc.ir.verify_code import verify_code
from tests.backend_sim.timing.programs import binary, paper_chip

FAST_DRAM = paper_chip({"dram.bandwidth": "4TB/s", "dram.latency": "0ns", "barrier_cycles": 0})
MB = 10**6


def topology(kind, bandwidth="50GB/s", latency="0s", **keys):
    return load_topology(
        {"kind": kind, "link": {"bandwidth": bandwidth, "latency": latency}} | keys
    )


def pasted(*rows, **keys):
    matrix = "\n".join(f"GPU{n} {row}" for n, row in enumerate(rows))
    return load_topology({"matrix": matrix} | keys)


def collective(elements, pattern=Pattern.ALL_REDUCE, pieces=1, **fields):
    """Over the first elements of DRAM, as so many tensors."""
    bounds = [n * elements // pieces for n in range(pieces + 1)]
    tensors = tuple(isa.Operand("x", Affine(4 * at), DType.F32, ()) for at in bounds[:-1])
    return isa.Collective(pattern, tensors, tuple(map(Affine, np.diff(bounds).tolist())), **fields)


def transfer(kind, size_bytes, address=0):
    axis = isa.Axis(Affine(size_bytes), Affine(), 1, size_bytes)
    tensor, tile = (isa.Operand("", Affine(at), DType.I8, (1,)) for at in (address, 0))
    return kind((axis,), tensor, tile, None)


def program(code, elements, config=FAST_DRAM):
    """Its one input is its output too."""
    made = binary(code, config, dram_bytes=4 * elements + 1024)
    ports = (Tensor(name="x", dtype=DType.F32, shape=(elements,), strides=(1,), address=0),)
    manifest = made.manifest.model_copy(update={"inputs": ports, "outputs": ports})
    verify_code(made.code, 1)
    return replace(made, manifest=manifest, constants=np.empty(0, np.uint8))


def rows(chips, elements):
    return np.random.default_rng(chips).integers(-99, 99, (chips, elements)).astype(np.float32)


def executed(code, data, links, algorithm="ring"):
    programs = [program(code, data.shape[1])] * len(data)
    results = execute_chips([*map(Launch, programs)], [[row] for row in data], links, algorithm)
    return np.array([result.outputs[0] for result in results])


def timed(code, links, chips=None, config=FAST_DRAM, **options):
    jobs = [Job(Launch(binary(code, config)))] * (chips or links.all_chips)
    return simulate_chips(jobs, config, links, **options)


TOPOLOGIES = {
    "ring": topology("ring", latency="1us", chips=5),
    "odd mesh": topology("mesh", latency="1us", shape="3x3"),
    "slow link": topology(
        "torus", shape="2x2x2", exceptions=[{"between": [0, 1], "bandwidth": "5GB/s"}]
    ),
    "machines": topology("switch", latency="1us", chips=2, machines=3, nics={"count": 2}),
    "dgx": load_topology("dgx-1v"),
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("elements", [3, 203])
def test_every_pattern_gives_its_values(name, algorithm, elements):
    links = TOPOLOGIES[name]
    data = rows(links.all_chips, elements)
    owners = np.repeat(range(len(data)), np.diff(np.arange(len(data) + 1) * elements // len(data)))
    results = {
        pattern: executed([collective(elements, pattern, pieces=4)], data, links, algorithm)
        for pattern in Pattern
        if pattern is not Pattern.ALL_TO_ALL and not pattern.is_with_host  # those need a layout
    }
    assert (results[Pattern.ALL_REDUCE] == data.sum(0)).all()
    assert (results[Pattern.REDUCE_SCATTER][owners, range(elements)] == data.sum(0)).all()
    assert (results[Pattern.ALL_GATHER] == data[owners, range(elements)]).all()
    assert (results[Pattern.BROADCAST] == data[0]).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_means_in_many_pieces_are_identical_on_all_chips(algorithm):
    data = np.random.default_rng(0).normal(size=(5, 700_001)).astype(np.float32)
    code = [collective(data.shape[1], averages=True, pieces=3)]
    means = executed(code, data, TOPOLOGIES["ring"], algorithm)
    assert (means == means[0]).all()
    np.testing.assert_allclose(means[0], data.mean(0), atol=1e-6)


@pytest.mark.parametrize("symmetry", [True, False])
@pytest.mark.parametrize("latency_us", [0, 3])
def test_ring_time_is_its_closed_form(latency_us, symmetry):
    links = topology("ring", latency=f"{latency_us}us", chips=8, one_way=True)
    timing = timed([collective(2 * MB)], links, symmetry=symmetry)
    assert timing.used_symmetry == symmetry
    assert list(timing.link_seconds.values()) == pytest.approx([280e-6] * 8)
    assert timing.seconds == pytest.approx(280e-6 + 14e-6 * latency_us, rel=1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_algorithm_beats_the_ports_of_a_switch(algorithm):
    seconds = timed([collective(25 * MB)], topology("switch", chips=8), algorithm=algorithm).seconds
    assert 3.5e-3 <= seconds < 3.5e-3 * (1.3 if algorithm == "tree" else 1.001)


def test_trees_win_on_small_messages_and_hierarchies_on_slow_networks():
    links = topology("switch", latency="2us", chips=8, machines=8, nics={"latency": "20us"})
    ring, tree, hierarchy = (timed([collective(1024)], links, algorithm=a) for a in ALGORITHMS)
    assert max(tree.seconds, hierarchy.seconds) < ring.seconds / 5


def test_hierarchical_time_is_its_closed_form():
    nics = {"count": 4, "bandwidth": "5GB/s", "latency": "5us"}
    links = topology("switch", latency="1us", chips=4, machines=3, nics=nics)
    within, across = 2 * 3 * (1e-6 + 24e6 / (4 * 50e9)), 2 * 2 * (5e-6 + 24e6 / (3 * 20e9))
    timing = timed([collective(6 * MB)], links, algorithm="hierarchical")
    assert timing.seconds == pytest.approx(within + across, rel=1e-3)
    assert "NIC" in timing.limiting_link
    with pytest.raises(Error, match="same chips of each machine"):
        timed([collective(8)], links, chips=6, algorithm="hierarchical")


def test_a_subgroup_and_then_everyone():
    code = [collective(16, ranks=(4, 5, 6, 7)), collective(16, Pattern.ALL_GATHER), Await()]
    links, data = topology("ring", chips=8), rows(8, 16)
    wanted = [data[n // 2, n] if n < 8 else data[4:, n].sum() for n in range(16)]
    assert (executed(code, data, links) == wanted).all()
    timing = timed(code, links)
    assert not timing.used_symmetry
    assert [len(each.ranks) for each in timing.collectives] == [4, 8]


def both_ways(programs, links):
    yield lambda: execute_chips(
        [*map(Launch, programs)], [[np.ones(16, np.float32)]] * len(programs), links
    )
    yield lambda: simulate_chips([Job(Launch(each)) for each in programs], FAST_DRAM, links)


@pytest.mark.parametrize(
    ("odd_code", "message"),
    [
        ([], r"ranks 0-1, 3 wait in the all_reduce of 16 f32 .* for rank 2 \(ended\)"),
        ([collective(16, ranks=(2, 3))], r"rank 2 waits .* for rank 3 \(in another collective\)"),
        ([collective(12)], "rank 2 the all_reduce of 12 f32"),
        ([collective(16, ranks=(2, 9))], "wait for ever for rank 9"),
        ([collective(10**6)], "Keep it in writable DRAM"),
    ],
)
def test_a_missing_or_different_rank_is_named(odd_code, message):
    programs = [program(odd_code if rank == 2 else [collective(16)], 16) for rank in range(4)]
    for run in both_ways(programs, topology("ring", chips=4)):
        with pytest.raises(Error, match=message):
            run()


def test_one_chip_alone_passes_its_collectives():
    config, data = paper_chip({"cores": 2}), rows(1, 16)
    alone = program([collective(16, averages=True), Await()], 16, config)
    assert (execute(Launch(alone), [data[0]]).outputs[0] == data[0]).all()
    assert simulate([Job(Launch(alone))], config).cycles == 2 * config.barrier_cycles
    paired = program([collective(16, ranks=(0, 1))], 16, config)
    for run in (
        lambda: execute(Launch(paired), [data[0]]),
        lambda: simulate([Job(Launch(paired))], config),
    ):
        with pytest.raises(Error, match="wait for ever for rank 1"):
            run()


def test_rings_avoid_a_slow_link():
    timing = timed([collective(2 * MB)], TOPOLOGIES["slow link"], symmetry=False)
    assert timing.seconds < 141e-6


@pytest.mark.parametrize(
    ("links", "ranks", "gb_per_s"),
    [
        (load_topology("dgx-1v", {"link.bandwidth": "25GB/s"}), 8, 150),
        (load_topology("dgx-1v", {"link.bandwidth": "25GB/s"}), 2, 25),
        (load_topology("dgx-1v"), 16, 48),
        (topology("ring", chips=8), 8, 100),
        (topology("mesh", shape="4x4"), 16, 100),
        (pasted("X NV18 NV18", "NV18 X NV18", "NV18 NV18 X"), 3, 450),
        (pasted("X NV4 NV4", "NV4 X NV4", "NV4 NV4 X"), 3, 200),
        (pasted("X NV12 NODE", "NV12 X NODE", "NODE NODE X"), 2, 300),
        (pasted("X NV12 NODE", "NV12 X NODE", "NODE NODE X"), 3, 25),
    ],
)
def test_bus_bandwidth_follows_the_wiring(links, ranks, gb_per_s):
    assert all(sorted(r.order) == [*range(ranks)] for r in find_rings(Fabric(links), range(ranks)))
    busiest_seconds = max(timed([collective(6 * MB)], links, ranks).link_seconds.values())
    assert 24e-3 * 2 * (ranks - 1) / ranks / busiest_seconds == pytest.approx(gb_per_s, rel=1e-3)


def test_bits_and_bytes_name_the_same_nic():
    one, other, slower = (
        timed([collective(MB)], topology("ring", chips=2, machines=2, nics={"bandwidth": speed}))
        for speed in ("100Gb/s", "12.5GB/s", "12.5Gb/s")
    )
    assert one.cycles == other.cycles < slower.cycles / 5


def streaming(size_bytes):
    """Loads of 64 KB, with a barrier after every eighth."""
    loads = [transfer(isa.Load, 64_000, 16 * MB + 64_000 * n) for n in range(8)]
    return [
        isa.Loop("r1", Affine(), Affine(size_bytes // 512_000)),
        *loads,
        isa.Barrier(),
        isa.End(),
    ]


def test_links_overlap_the_cores_and_share_their_dram():
    links, config = topology("ring", "4GB/s", chips=2), paper_chip()
    work, exchange = streaming(64 * MB), collective(MB)
    alone, links_alone, together, in_turn = (
        timed(code, links, config=config)
        for code in (work, [exchange], [exchange, *work, Await()], [exchange, Await(), *work])
    )
    # Half is read and sent, half added to; then half is read and sent, and half written.
    assert together.chips[0].link_dram_bytes == 10 * MB
    assert together.chips[0].exposed_cycles == 0
    assert together.cycles - alone.cycles == pytest.approx(10 * MB / 32, rel=0.15)
    assert in_turn.cycles == pytest.approx(alone.cycles + links_alone.cycles, rel=1e-3)
    assert in_turn.chips[0].exposed_cycles == pytest.approx(links_alone.cycles, rel=1e-3)


def test_await_leaves_its_lag_running_and_issuing_holds_the_cores():
    links = topology("ring", chips=2, issue_time="1us")
    chip = timed([collective(MB, pieces=3), collective(MB), Await(1)], links).chips[0]
    assert chip.issue_cycles == (4 + 2) * 1000
    assert (chip.cores_end_cycle, chip.end_cycle) == pytest.approx((84_000, 164_000), rel=1e-3)


def test_a_late_rank_holds_up_the_others():
    same = binary([collective(MB)], FAST_DRAM)
    jobs = [Job(Launch(same)), Job(Launch(same), start_cycle=50_000)]
    timing = simulate_chips(jobs, FAST_DRAM, topology("ring", chips=2))
    assert timing.chips[0].end_cycle == pytest.approx(130_000, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "algorithm", "tolerance"),
    [
        ("ring", "ring", 0.002),
        ("machines", "ring", 0.01),
        ("machines", "hierarchical", 0.01),
        ("dgx", "ring", 0.02),
        ("dgx", "hierarchical", 0.02),
        ("ring", "tree", 0.15),  # a tree's ranks are not equal: some run steps ahead of others
        ("machines", "tree", 0.15),
    ],
)
def test_one_chip_stands_for_equal_ranks(name, algorithm, tolerance):
    config = paper_chip({"cores": 2, "dram.bandwidth": "400GB/s"})
    code = [collective(MB, pieces=70), *streaming(8 * MB), collective(MB // 2), Await()]
    short, full = (
        timed(code, TOPOLOGIES[name], config=config, algorithm=algorithm, symmetry=symmetry)
        for symmetry in (True, False)
    )
    assert short.used_symmetry and not full.used_symmetry
    assert short.cycles == pytest.approx(full.cycles, rel=tolerance)
    assert short.link_seconds == pytest.approx(full.link_seconds)


@pytest.mark.parametrize("kind", [isa.Load, isa.Store])
def test_touching_what_is_being_exchanged_is_a_hazard(kind):
    fill, touch = [transfer(isa.Load, 8), isa.Barrier()], transfer(kind, 8)

    def hazards(*code):
        return str(check_hazards(Launch(program([*fill, *code], 16))))

    assert "no hazard" in hazards(collective(16), collective(16), Await(), touch)
    for code in ([isa.Barrier()], [collective(16), Await(1)]):
        assert "which a COLLECTIVE is exchanging" in hazards(collective(16), *code, touch)
    assert "sums 'x' at byte 64 of DRAM, which nothing has written" in hazards(collective(20))
