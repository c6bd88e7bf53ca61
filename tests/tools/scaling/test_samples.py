"""Matrices that people have really pasted."""

from pathlib import Path

import pytest

from npucc.configs.topology import load_topology
from npucc.tools.studies.scaling.text import topology_lines
from tests.backend_sim.links.test_collectives import MB, collective, timed

SAMPLES = Path(__file__).parents[4] / "shared" / "samples" / "topology"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples")


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.txt")), ids=lambda path: path.stem)
def test_two_such_machines_exchange_through_their_nics(path):
    topology = load_topology(path, {"machines": 2, "nics.bandwidth": "1Gb/s"})
    assert f"GPU{topology.machine_chips - 1} " in "\n".join(topology_lines(topology))
    assert "NIC" in timed([collective(MB)], topology).limiting_link


def test_the_preset_is_the_benchmarks_machine():
    assert (
        load_topology(SAMPLES / "ddp_readme.txt").paths.gpus == load_topology("dgx-1v").paths.gpus
    )


def test_a_third_rank_leaves_the_nvlink_pair():
    speeds = {"link.bandwidth": "25GB/s", "pcie.bandwidth": "25GB/s"}
    topology = load_topology(SAMPLES / "a100_nv12_pairs.txt", speeds)
    two, three = (
        2 * (n - 1) / n / timed([collective(25 * MB)], topology, n).seconds for n in (2, 3)
    )
    assert 8 < two / three < 13
