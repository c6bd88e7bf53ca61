import json
import warnings
from pathlib import Path

import pytest

from npucc import Error
from npucc.configs.load import load_config
from npucc.tools.workloads.models.layer_tables import TableLayer, read_topology

HEADER = "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, Strides,\n"  # noqa: E501
CFG = """[general]
run_name = "small"

[architecture_presets]
ArrayHeight:    12
arraywidth = 20   # columns
IfmapSramSzkB:    16
FilterSramSz:   8
OfmapSramSzkB:    4
IfmapOffset:    0
Dataflow : OS
Bandwidth : 10,10

[run_presets]
InterfaceBandwidth: USER
"""


@pytest.fixture
def layers(tmp_path):
    def read(text, **options):
        (tmp_path / "net.csv").write_text(text)
        return read_topology(tmp_path / "net.csv", **options)

    return read


@pytest.fixture
def cfg(tmp_path):
    def load(text, **overrides):
        (tmp_path / "chip.cfg").write_text(text)
        with warnings.catch_warnings(action="ignore"):
            return load_config(tmp_path / "chip.cfg", overrides)

    return load


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_topology_runs_on_a_cfg_with_scalesims_mac_counts(cli, dtype):
    rows = "Net,\nstem.0, 12,12, 3,3, 2, 5, 2,\nstem.0,4,4,1,1,5,6,1,\n"
    rows += "DP1,6,6,3,3,4,1,1,\ntrain,1,1,1,1,8,3,1"
    Path("net.csv").write_text(HEADER + rows)
    Path("chip.cfg").write_text(CFG)
    outcome = cli("run", "net.csv", "-c", "chip.cfg", "--dtype", dtype, "--batch", 2, "--json", "-")
    assert outcome.status == 0
    assert "npucc: warning: chip.cfg: ignored IfmapOffset.\n" in outcome.err
    report = json.loads(outcome.out)
    assert report["check"]["passed"] and list(report["accumulators"]) == [dtype]
    assert {layer["name"]: layer["macs"] // 2 for layer in report["layers"] if layer["macs"]} == {
        "stem_0": 6 * 6 * 9 * 2 * 5,  # PyTorch's rule would give 5×5 outputs
        "stem_0_2": 16 * 5 * 6,
        "DP1": 16 * 9 * 4,
        "train_": 24,
    }


def test_gemm_tables_are_told_from_convolutions(layers):
    want = [TableLayer("up", (2, 5), (3, 5))]
    assert layers("Layer,M,N,K,\nup,2,3,5,\n") == want
    assert layers("Layer,M,K,N\nup,2,5,3\n") == want
    assert layers("up,2,3,5\n") == want


def test_a_spreadsheets_total_is_no_layer(layers):
    with pytest.warns(match="line 3: ignored the row 'Total'"):
        assert len(layers("Layer,M,N,K\nup,2,3,5\nTotal,2,3,5\n")) == 1


def test_a_header_with_a_wrong_heading_goes_by_position(layers):
    text = HEADER.replace("IFMAP Height", "IFMAP Width") + "c,8,6,3,1,2,4,1,\n"
    assert layers(text) == [TableLayer("c", (1, 8, 6, 2), (4, 3, 1, 2))]


def test_a_batch_column_counts_and_others_are_named_as_ignored(layers):
    with pytest.warns(match=r"ignored column 'Eh'\.$"):
        found = layers(
            HEADER[:-1] + "Batch Size,Eh\na,4,4,1,1,2,2,1,3,4,2:4\nb,4,4,1,1,2,2,1\n", batch=2
        )
    assert [layer.input_shape[0] for layer in found] == [6, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a, 1, B, 1, 1, H, H, 1,", "line 2: the input width is 'B'"),
        ("a, B, B, B, B, H, H, S,", "line 2: the input height is 'B'"),
        ("\na,4,4,1,1,2,2,1\nb,4,4,1", "line 4: the filter width is missing"),
        ("a,4,4,1,1,2,2,0", "line 2: the stride is '0'"),
        ("a,2,2,3,3,2,2,1", "line 2: the 3×3 filter is larger than the 2×2 input"),
        ("", "line 1: the file ends without a layer"),
    ],
)
def test_bad_rows_are_refused_with_their_line(layers, rows, message):
    with pytest.raises(Error, match=message):
        layers(HEADER + rows)


def test_a_cfg_becomes_a_chip(cfg):
    config = cfg(CFG, cores=2)
    array = config.array
    assert (config.name, config.cores) == ("small", 2)
    assert (array.rows, array.cols, array.dataflow, array.overlap_loads) == (12, 20, "os", False)
    assert config.scratchpad.size_bytes == 28 * 1024
    assert config.dram.peak_bytes_per_second == 10 * config.clock_hz


def test_version_3_gives_reads_bandwidths_of_their_own(cfg, tmp_path):
    layout = "[layout]\nIfmapSRAMBankBandwidth: 300\nFilterSRAMBankBandwidth: 200\n"
    config = cfg(CFG + layout)
    assert config.dram.peak_bytes_per_second == 510 * config.clock_hz
    assert config.network.link_bytes_per_cycle is None
    with pytest.warns() as warned:
        load_config(tmp_path / "chip.cfg")
    assert ["share 510 bytes" in str(each.message) for each in warned] == [True, False]
    assert str(warned[1].message).endswith("ignored IfmapOffset.")
    with pytest.raises(Error, match="needs the key FilterSRAMBankBandwidth"):
        cfg(CFG + layout.partition("Filter")[0])


def test_calc_and_version_1_leave_the_bandwidth_unlimited(cfg):
    for text in (CFG.replace("USER", "CALC"), CFG.partition("[run_presets]")[0]):
        assert cfg(text).dram.peak_bytes_per_second > 1e15


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("OS", "rs", "line 11: Dataflow is 'rs'"),
        (
            "ArrayHeight",
            "ArrayHieght",
            "needs the key ArrayHeight. Is it misspelt as 'ArrayHieght'",
        ),
        ("12", "twelve", "line 5: ArrayHeight is 'twelve'"),
        ("12", "9000", "line 5"),
        ("10,10", "10,20", "line 12: Bandwidth is '10,20'"),
        ("IfmapOffset:    0", "Dataflow: ws", "line 11: Dataflow was already given"),
        ("IfmapOffset:    0", "nonsense", "line 10: expected"),
    ],
)
def test_bad_cfgs_are_refused(cfg, old, new, message):
    with pytest.raises(Error, match=message):
        cfg(CFG.replace(old, new))
