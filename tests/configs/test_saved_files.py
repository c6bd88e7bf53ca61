"""Every format that people type, as their editors, terminals and spreadsheets leave it."""

import pytest

from npucc import Error
from npucc.compiler.mapping import read_mapping
from npucc.configs.load import load_config
from npucc.configs.topology import load_topology
from npucc.tools.studies.bench.suite import load_variants
from npucc.tools.studies.colocation.arrivals import read_times
from npucc.tools.studies.colocation.scenario import load_scenario
from npucc.tools.studies.dram_traces import read_trace
from npucc.tools.workloads.models.layer_tables import read_topology

CFG = "ArrayHeight: 8\nArrayWidth: 4\nDataflow: os\n" + "".join(
    f"{buffer}SramSzkB: 64\n" for buffer in ("Ifmap", "Filter", "Ofmap")
)


def trace(path):
    return read_trace(path, load_config().dram).tolist()


# The file's name and text, what to read from it, and the right value.
FORMATS = [
    (
        "c.yaml",
        "extends: edge\nenergy:\n  mac:\n    int8: 2 pJ\n",
        lambda path: load_config(path).energy.mac.int8,
        2e-12,
    ),
    ("c.cfg", CFG, lambda path: load_config(path).array.cols, 4),
    ("t.yaml", "kind: ring\nchips: 1e1\n", lambda path: load_topology(path).chips, 10),
    (
        "smi.txt",
        "  GPU0 GPU1\nGPU0 X NV2\nGPU1 NV2 X\n",
        lambda path: load_topology(path).paths.nvlinks(0, 1),
        2,
    ),
    (
        "s.yaml",
        "tenants:\n  - name: a\n    model: resnet18\n    deadline: 2 ms\n",
        lambda path: load_scenario(path).file.tenants[0].deadline,
        0.002,
    ),
    (
        "m.yaml",
        "layers:\n  - name: a\n    tiles: {m: 8}\n",
        lambda path: read_mapping(path).layers[0].tiles,
        {"m": 8},
    ),
    ("b.yml", "a:\n  cmd: x y\n", lambda path: load_variants([path])[0].command, "x y"),
    ("a.csv", "id, time\n1, 0.5\n2, 2\n", read_times, (0.5, 2)),
    ("l.csv", "name, M, N, K\na, 2, 3, 4\n", lambda p: read_topology(p)[0].input_shape, (2, 4)),
    ("d.txt", "R 0x40 64\nW 128 1e3\n", trace, [[0, 64, 64], [1, 128, 1000]]),
]
SAVED = {
    "plain": str.encode,
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: text.replace("\n    ", "\n\t\t").replace("\n  ", "\n\t").encode(),
    "web page": lambda text: ("\u200b" + text.replace(" ", "\u00a0")).encode(),
    "chat": lambda text: f"```text\n{text}```\n".encode(),
    "terminal": lambda text: f"\x1b[1;32m{text}\x1b[0m".encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text", "read", "value"), FORMATS, ids=[f[0] for f in FORMATS])
def test_every_format_reads_the_same(tmp_path, saved, name, text, read, value):
    if saved == "tabs" and "  - " in text:
        text = text.replace("\n  - ", "\n  -\n    ")
    (tmp_path / name).write_bytes(SAVED[saved](text))
    assert read(str(tmp_path / name)) == value


@pytest.mark.parametrize(
    ("text", "read", "value"),
    [
        ("id;time (ms)\n1;0,5\n2;1.200,5\n", read_times, (0.0005, 1.2005)),
        ("M,N,K\n2,3,4\n", lambda path: read_topology(path)[0].filter_shape, (3, 4)),
        ("層,M,N,K\n畳込,2,3,4\n", lambda path: read_topology(path)[0].name, "畳込"),
        ('"gpu0";"x";"nv2"\n"gpu1";"nv2";"x"\n', lambda p: load_topology(p).machine_chips, 2),
    ],
)
def test_spreadsheets(tmp_path, text, read, value):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    assert read(tmp_path / "t.csv") == value


@pytest.mark.parametrize(
    ("text", "read", "message"),
    [
        ("time\n#N/A\n2\n", read_times, "line 2: the arrival time cannot be '#N/A'"),
        ("#N/A\n2\n", read_times, "line 1: the arrival time cannot be '#N/A'"),
        ("id;time\n1;1,200\n", read_times, "a comma in a number is ambiguous"),
        ("R 0 64\nR 64 #REF!\n", trace, "line 2: the size '#ref!'"),
        ("R 1.04858E+06 64\n", trace, "line 1: the address"),
        ('{"config": "edge", "config": "tpuv3"}', load_scenario, "'config' is given twice"),
    ],
)
def test_what_is_ambiguous_or_missing_is_named(tmp_path, text, read, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(Error, match=message):
        read(tmp_path / "t.csv")
