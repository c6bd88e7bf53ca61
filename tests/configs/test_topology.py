import pytest

from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.rings import find_rings
from npucc.configs.load import load_config
from npucc.configs.topology import chip_topology, load_topology, topology_names
from npucc.errors import Error

HEADER = "\tGPU0\tGPU1\tGPU2\tmlx5_0\tmlx5_1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID"
ROWS = """\
GPU0\t X \tNV4\tSYS\tPIX\tSYS\t0-11,24-35\t0\t\tN/A
GPU1\tNV4\t X \tSYS\tPHB\tSYS\t0-11,24-35\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\tPXB\t12-23\tN/A\t\tN/A
"""
NIC_ROWS = "mlx5_0\tPIX\tPHB\tSYS\t X \tSYS\t\t\nmlx5_1\tSYS\tSYS\tPXB\tSYS\t X \t\t\n"
PLAIN = f"{HEADER}\n{ROWS}{NIC_ROWS}"
PEERS = "\tGPU0\tGPU1\tGPU2\n GPU0\tX\tOK\tNS\n GPU1\tOK\tX\tCNS\n GPU2\tNS\tCNS\tX\n"


@pytest.fixture
def loaded(tmp_path):
    def load(text, overrides=None, encoding="utf-8"):
        (tmp_path / "box.txt").write_bytes(text.encode(encoding))
        return load_topology(tmp_path / "box.txt", overrides)

    return load


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.expandtabs(8),
        PLAIN.replace("\t", " ").replace("\n", "\r\n"),
        PLAIN.replace("\t", "\u00a0 "),
        PLAIN.replace("SYS", "SOC"),
        f"\x1b[4m{HEADER}\x1b[0m\n{ROWS}",
        f"[4m{HEADER.strip()}[0m\n{ROWS}",
        HEADER.replace("\t", "") + "\n" + ROWS,
        f"me@box:~$ nvidia-smi topo -m\n{PLAIN}\nLegend:\n\n  X    = Self\n  NV#  = NVLinks\n",
        "".join(f"> [12:00:01] rank0: {line}\n" for line in PLAIN.splitlines()),
        f"```\n{PLAIN}```\n{PEERS}",
        PLAIN + PLAIN,
        "name: box\nmatrix: |\n" + "".join(f"  {x.expandtabs()}\n" for x in PLAIN.splitlines()),
    ],
)
def test_a_matrix_is_read_however_it_was_pasted(loaded, text):
    topology = loaded(text)
    assert topology.paths.gpus == (("X", "NV4", "SYS"), ("NV4", "X", "SYS"), ("SYS", "SYS", "X"))
    assert topology.paths.nics == (("PIX", "SYS"), ("PHB", "SYS"), ("SYS", "PXB"))
    assert (topology.name, topology.all_chips, topology.nic_count) == ("box", 3, 2)


def test_sixteen_gpus_and_one(loaded):
    cells = (" ".join("X" if a == b else "NV6" for b in range(16)) for a in range(16))
    assert loaded("\n".join(f"GPU{n} {row}" for n, row in enumerate(cells))).all_chips == 16
    assert loaded("GPU0 CPU Affinity\nGPU0 X 0-7", encoding="utf-16").all_chips == 1


def test_the_speeds_of_a_matrix_can_be_changed(loaded):
    topology = loaded(PLAIN, {"link.bandwidth": "400Gb/s", "machines": 4})
    assert (topology.link.bandwidth_bytes_per_second, topology.all_chips) == (50e9, 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("GPU1\tNV4", "GPU1\tNV2"), "the way back is NV2"),
        (PLAIN.replace("PHB\tSYS\t0", "PHB\tQPI\t0"), "line 3 has 'QPI' in column 5"),
        (PLAIN.replace(ROWS.splitlines()[2], ""), "the rows end at GPU1"),
        (PLAIN.replace(ROWS.splitlines()[1], ""), "add that of GPU1"),
        (PLAIN + PLAIN.replace("NV4", "PHB"), "different matrices start in lines 2 and 8"),
        (PEERS, "paste what `nvidia-smi topo -m` prints"),
        ("", "expected lines of 'key: value'"),
        ("kind: ring", "a ring needs 'chips'"),
        ("kind: ring\nchps: 4", "line 2: unknown key 'chps'. Did you mean 'chips'"),
        ("kind: mesh\nshape: 2x2\nchips: 4", "'chips' has no effect on a mesh"),
        ("kind: torus\nshape: 256x256", "at most 16,384"),
        ("kind: ring\nchips: 4\nlink: {bandwidth: 0}", "line 3: 'link.bandwidth' cannot be"),
        (
            "kind: ring\nchips: 4\nexceptions: [{between: [0, 2], bandwidth: 1GB/s}]",
            "no link joins chips 0 and 2",
        ),
    ],
)
def test_a_fault_is_named(loaded, text, message):
    with pytest.raises(Error, match=message) as caught:
        loaded(text)
    assert "box.txt" in str(caught.value)


@pytest.mark.parametrize("name", topology_names())
def test_presets_load_again_from_their_data(name):
    topology = load_topology(name)
    assert load_topology(topology.to_dict()).to_dict() == topology.to_dict()
    with pytest.raises(Error, match=f"Did you mean '{name}'"):
        load_topology(name + "z")


@pytest.mark.parametrize(
    ("chip", "settings", "chips", "name", "gb_per_s"),
    [
        ("edge", {}, 8, "ring-8", 50),
        ("tpuv3-core", {}, 4, "ring-4", 50),
        ("tpuv2", {}, 4, "mesh-2x2", 62),
        ("tpuv3", {}, 2, "ring-2", 100),
        ("tpuv4", {}, 32, "mesh-2x4x4", 45),
        ("tpuv4", {}, 64, "torus-4x4x4", 45),
        ("tpuv5e", {}, 64, "mesh-8x8", 50),
        ("tpuv6e", {}, 8, "mesh-2x4", 100),
        ("tpuv6e", {}, 9, "ring-9", 100),
        ("tpuv6e", {"links.wraparound": 2}, 8, "torus-2x4", 100),
        ("tpuv6e", {"links.dimensions": 1, "links.bandwidth": "7GB/s"}, 8, "ring-8", 7),
    ],
)
def test_chips_are_joined_by_their_own_links(chip, settings, chips, name, gb_per_s):
    topology = chip_topology(load_config(chip, settings), chips)
    assert (topology.name, topology.all_chips) == (name, chips)
    rings = find_rings(Fabric(topology), range(chips))
    assert {ring.weight for ring in rings} == {gb_per_s * 1e9}
    assert len(rings) >= min(chips - 1, 2)  # both directions are used


def test_a_config_that_names_no_links_has_those_of_the_ring_preset():
    stored = load_config("tpuv6e").to_dict()
    del stored["links"]
    topology = chip_topology(load_config(stored), 8)
    assert (topology.kind, topology.link) == ("ring", load_topology("ring-8").link)


def test_settings_change_a_chips_own_topology():
    config = load_config("tpuv6e", {"links.latency": "3us"})
    assert chip_topology(config, 4).link.latency_seconds == 3e-6
    assert chip_topology(config, 4, {"link.latency": "5us"}).link.latency_seconds == 5e-6
    assert chip_topology(config, 4, {"kind": "switch"}).chips == 4
