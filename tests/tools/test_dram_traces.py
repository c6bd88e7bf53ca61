import json
from pathlib import Path

import pytest

from npucc.backend_sim.dram.replay import replay
from npucc.configs.dram import load_device
from npucc.ir.container import save_binary
from npucc.tools.studies.dram_traces import read_trace
from tests.backend_sim.timing.programs import binary, load, store
from tests.support import chip


def dram(cli, text, *more):
    Path("t.txt").write_text(text)
    return cli("dram", "t.txt", "--device", "ddr4_3200", "--json", "-", *more)


@pytest.mark.parametrize(
    "text",
    [
        "R 0 64\nW 4096 64\n",
        "# a trace\r\n\r\nr\t0x0\t64  # first\r\nwrite\t0X1000\t64B",
        "Run 7 of the trace\nop,address,bytes\nR,0,64\n,,\nW,4096,64.0\n",
        "size;addr;type\n64;0;R\n64;0x1000;W\n",
        "LD 0x0\nST 4096\n",
        "0x0 READ 10\n0x1000 WRITE 20\n",
        "0 P_MEM_RD 10\n1000 P_MEM_WR 20\n",
    ],
)
def test_traces_as_people_and_other_simulators_write_them(cli, text):
    report = json.loads(dram(cli, text).out)
    wanted = replay([(False, 0, 64), (True, 4096, 64)], load_device("ddr4_3200"))
    assert (report["cycles"], report["read_bytes"], report["write_bytes"]) == (
        wanted.cycles,
        64,
        64,
    )


@pytest.mark.parametrize("first", ["", "R 0 64"])
@pytest.mark.parametrize(
    "line",
    [
        "X 0 64",
        "R,,64",
        "R,#N/A,64",
        "R,about 0,64",
        "R 1a00 64",
        "R -8 64",
        "R 0 0",
        "R 0x200000000 1",
        "R 1,024 64",
        "R 0 1.024",
    ],
)
def test_a_bad_line_is_named(cli, first, line):
    outcome = dram(cli, f"{first}\n{line}\nR 0 64\n")
    assert (outcome.status, outcome.out) == (2, "")
    assert "t.txt, line 2" in outcome.err


def test_devices_and_their_settings(cli):
    one, two = (
        json.loads(dram(cli, "R 0 1MiB", "--set", f"dram.channels={n}").out)["cycles"] for n in "12"
    )
    assert one == pytest.approx(2 * two, rel=0.03)
    assert "no effect" in dram(cli, "R 0 64", "--set", "cores=2").err
    assert "holds no access" in dram(cli, "").err
    assert "Did you mean 'ddr4_3200'" in cli("dram", "t.txt", "--device", "ddr4-3200").err


@pytest.mark.parametrize("form", ["npucc", "ramulator", "dramsim3"])
def test_a_programs_trace_replays_to_its_bytes(cli, form):
    code = [load(20000, 3, shape=(20000, 50)), store(5000, address=7)]
    save_binary(binary(code, chip()), "a.npu")
    outcome = cli("sim", "a.npu", "--dram-trace", "t", "--dram-trace-format", form, "--json", "-")
    counted = json.loads(outcome.out)["dram"]
    replayed = json.loads(cli("dram", "t", "--device", "edge", "--json", "-").out)
    for key in ("read_bytes", "write_bytes", *(["requested_bytes"] if form == "npucc" else [])):
        assert replayed[key] == counted[key] > 0


@pytest.mark.filterwarnings("ignore:.*Times are not")
def test_dramsim3s_addresses_are_hexadecimal_without_a_prefix(tmp_path):
    (path := tmp_path / "t").write_text("1000 READ 1\nABC0 WRITE 2\n1E40 read 3\n0x80 READ 4\n")
    accesses = read_trace(path, load_device("ddr4_3200"))
    assert accesses[:, 1].tolist() == [0x1000, 0xABC0, 0x1E40, 0x80]


@pytest.mark.parametrize(
    ("standard", "request_bytes"),
    [("hbm2", 32), ("hbm2e", 32), ("hbm2-pc", 32), ("lpddr5", 32), ("ddr4", 64)],
)
def test_ramulator_replays_every_byte_at_its_own_request_size(cli, standard, request_bytes):
    config = chip("edge", {"dram.standard": standard})
    save_binary(binary([load(4096), store(1000, address=7)], config), "a.npu")
    trace = ("--dram-trace", "t", "--dram-trace-format", "ramulator", "--json", "-")
    counted = json.loads(cli("sim", "a.npu", *trace).out)["dram"]
    lines = Path("t").read_text().splitlines()
    assert len(set(lines)) * request_bytes == counted["read_bytes"] + counted["write_bytes"]
    accesses = read_trace("t", config.dram)
    assert accesses[:, 2].sum() == len(lines) * request_bytes
