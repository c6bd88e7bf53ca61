"""Files that releases wrote, which every later one must open whole. They are never written anew."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml

from mpnn.checkpoints import read_checkpoint
from mpnn.datasets import read_graphs
from npucc import Error

MODEL = "net.py:build -c edge"
CHECKED = "--inputs inputs.npz --expect outputs.npz"
DECODED = "--inputs decode_inputs.npz --expect decode_outputs.npz"
PAGES = ("run", "colocate", "sweep", "ddp", "bench", "serve", "search", "plan")

# For each file, a command that opens it and words of its output.
COMMANDS = {
    "model.npu": (f"sim model.npu {CHECKED} --check-hazards", "Values passed"),
    "step.npu": ("sim step.npu --check-hazards", "collective(s)"),
    "split_decode.npu": (f"sim split_decode.npu {DECODED}", "Values passed"),
    "split_decode.s": ("as split_decode.s --weights split_decode.npu -o split.npu", ""),
    "split_decode2.npu": (f"sim split_decode2.npu {DECODED}", "Values passed"),
    "split_decode2.s": ("as split_decode2.s --weights split_decode2.npu -o split.npu", ""),
    "graph.mlir": ("compile graph.mlir -c edge -o new.npu", ""),
    "tile.mlir": ("compile tile.mlir -c edge -o new.npu", ""),
    "model.s": ("as model.s --weights model.npu -o new.npu", ""),
    "chip.yaml": ("config chip.yaml", "cores: 2"),
    "unlike.yaml": ("config unlike.yaml", "name: little"),
    "unlike.npu": (f"sim unlike.npu {CHECKED} --check-hazards", "Values passed"),
    "formats.yaml": (f"run {MODEL} --formats formats.yaml", "Values passed"),
    "dram_standard.yaml": ("config edge --set dram.standard=dram_standard.yaml", "rfc: 420"),
    "mapping.yaml": (f"run {MODEL} --mapping mapping.yaml", "Values passed"),
    "topology.yaml": (f"run {MODEL} --train --no-weights --topology topology.yaml", "Chips 2"),
    "scenario.yaml": ("colocate scenario.yaml --no-weights", "second"),
    "suite.yml": ("bench suite.yml --log-dir logs", "2 passed"),
    "state.npz": (f"train {MODEL} --steps 1 --optimizer adam --resume state.npz", "loss: 0."),
    "dram.json": ("diff dram.json dram.json", "cycles"),
    "validation.json": ("diff validation.json validation.json", "ramulator"),
} | {f"{kind}.json": (f"report {kind}.json -o -", "</html>") for kind in PAGES}


@pytest.fixture(autouse=True)
def released(cli):
    for version in ("v1", "v2"):
        shutil.copytree(Path(__file__).with_name(version), ".", dirs_exist_ok=True)


def words(cli, command):
    result = cli(*command.split())
    assert result.status == 0, result.err
    return " ".join(result.out.split())


def raise_version(path):
    def raised(text):
        return re.sub(r'(format_version"?: ?|version = |\.version )[12]\b', r"\g<1>99", text)

    if path.suffix == ".npz":
        np.savez(path, **dict(np.load(path)) | {"format_version": 99})
    elif path.suffix == ".npu":
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        members["manifest.json"] = raised(members["manifest.json"].decode())
        with zipfile.ZipFile(path, "w") as new:
            for name, data in members.items():
                new.writestr(name, data)
    else:
        new_key = "a_later_key: 1\n" * (path.suffix == ".yaml")
        path.write_text(new_key + raised(path.read_text("utf-8")), "utf-8")


@pytest.mark.parametrize("name", COMMANDS)
def test_it_opens(cli, name):
    command, wanted = COMMANDS[name]
    assert wanted in words(cli, command)
    if "new.npu" in command:
        assert "Values passed" in words(cli, f"sim new.npu {CHECKED}")
    if "split.npu" in command:
        assert "Values passed" in words(cli, f"sim split.npu {DECODED}")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_newer_version_is_refused_by_name(cli, name):
    raise_version(Path(name))
    result = cli(*COMMANDS[name][0].split())
    assert result.status == 2
    assert name in result.err and "format version 99" in result.err and "Upgrade" in result.err


def leaves(data, path=()):
    if not isinstance(data, dict):
        return {(path, str(data))}
    return set().union(*(leaves(value, (*path, key)) for key, value in data.items()))


def test_a_config_keeps_every_value(cli):
    stored = leaves(yaml.safe_load(Path("chip.yaml").read_text("utf-8")))
    loaded = leaves(yaml.safe_load(cli("config", "chip.yaml").out))
    assert {path for path, _ in stored - loaded} <= {("format_version",)}


@pytest.mark.parametrize(
    ("name", "command"),
    [("run.json", f"run {MODEL}"), ("colocate.json", "colocate colocate.json")],
)
def test_a_new_report_has_every_field_of_the_old(cli, name, command):
    new = json.loads(cli(*command.split(), "--json", "-").out)
    old = json.loads(Path(name).read_text("utf-8"))
    assert {path for path, _ in leaves(old)} <= {path for path, _ in leaves(new)}


def test_a_dram_trace(cli):
    report = json.loads(cli("dram", "accesses.trace", "--device", "ddr4_3200", "--json", "-").out)
    assert (report["read_bytes"], report["write_bytes"]) == (4096, 64)


def test_graphs_and_their_checkpoint():
    graphs, checkpoint = Path("graphs.npz"), Path("checkpoints/epoch_00001.npz")
    assert list(read_graphs(graphs).node_counts) == [3, 2]
    assert read_checkpoint(checkpoint, {"n_graph_layers": 1}).epochs == 1
    for path, read in ((graphs, read_graphs), (checkpoint, lambda p: read_checkpoint(p, {}))):
        raise_version(path)
        with pytest.raises(Error, match="format version 99"):
            read(path)
