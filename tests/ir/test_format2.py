"""What version 2 of the binary adds: named arguments, entries, sharding, and room to append."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import npucc
from npucc.ir import isa, sharding
from npucc.ir.assembly.assemble import assemble
from npucc.ir.assembly.disassemble import disassemble
from npucc.ir.container import save_binary
from npucc.ir.encoding import decode, encode
from npucc.ir.manifest import Mesh, MeshAxis, Shard, Tensor
from npucc.ir.text.source import Source

RELEASED = Path(__file__).parents[1] / "released"
TWO_ENTRIES = """
.version 2
.config edge
.argument rows, default=2, least=1, most=8
.argument first, most=7, register_number=254
.entry copy, some
.entry nothing, none
.input x, f32, [8, 64]
.output y, f32, [8, 64]
.tile row, 256
some:
    loop r1, r254, r254 + r255
      wait load, store
      load [(64)], x:f32[1] @ x + 256 * r1, row:f32[1] @ row
      wait store, load
      store [(64)], y:f32[1] @ y + 256 * r1, row:f32[1] @ row
    end
none:
    return
"""


def assembled(text=TWO_ENTRIES):
    return assemble(Source("test.s", text))


def test_arguments_and_entries_decide_what_is_executed_and_timed(cli):
    save_binary(assembled(), "a.npu")
    np.savez("in.npz", x=(x := np.arange(512, dtype=np.float32).reshape(8, 64)))

    def requested_bytes(*options):
        result = cli("sim", "a.npu", *options, "--json", "-")
        return json.loads(result.out)["dram"]["requested_bytes"]

    assert requested_bytes() == 2 * 512
    assert requested_bytes("--entry", "nothing") == 0
    chosen = ("--argument", "rows=3", "--argument", "first=4")
    assert requested_bytes(*chosen, "--inputs", "in.npz", "--outputs", "out.npz") == 3 * 512
    y = np.load("out.npz")["y"]
    assert (y[4:7] == x[4:7]).all() and np.isnan(y[:4]).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--argument 3", "Give NAME=VALUE"),
        ("--argument row=3", "Did you mean 'rows'"),
        ("--argument rows=0", "from 1 to 8"),
        ("--argument rows=many", "whole number"),
        ("--entry main", "Use copy or nothing"),
    ],
)
def test_a_wrong_launch_is_refused(cli, options, words):
    save_binary(assembled(), "a.npu")
    result = cli("sim", "a.npu", *options.split())
    assert result.status == 2 and words in result.err


def test_they_survive_assembly_text():
    binary = assembled()
    again = assembled(disassemble(binary))
    assert (again.manifest, again.code) == (binary.manifest, binary.code)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("register_number=254", "register_number=255", "same register"),
        ("default=2", "default=9", "outside its range"),
        (".argument first", ".argument x", "must be one integer"),
        ("    end\nnone:", "none:\n    end", "outside every loop"),
        ("[8, 64]\n.tile", "[8, 64], sharding=[{mesh_axis=dp}]\n.tile", "no axis 'dp'"),
    ],
)
def test_a_manifest_must_agree_with_itself(old, new, words):
    with pytest.raises(npucc.Error, match=words):
        assembled(TWO_ENTRIES.replace(old, new))


def test_an_appended_field_changes_no_program_that_does_not_use_it(monkeypatch):
    @dataclass(frozen=True)
    class LaterAwait:
        lag: int = 0
        appended: int = 0

    stored, opcode = encode([isa.Await(3)]), isa.OPCODES[isa.Await]
    with monkeypatch.context() as later:
        later.setattr(isa, "INSTRUCTIONS", (*isa.INSTRUCTIONS[:opcode], LaterAwait))
        later.setitem(isa.OPCODES, LaterAwait, opcode)
        assert decode(stored) == (LaterAwait(3),) and encode([LaterAwait(3)]) == stored
        newer = encode([LaterAwait(3, 1)])
    for data, words in ((newer, "Await with 2 fields"), (bytes([63]), "the opcode 63")):
        with pytest.raises(npucc.Error, match=f"{words}.*Upgrade"):
            decode(data)


def test_sharding_over_two_axes_cuts_and_joins():
    mesh = Mesh(axes=(MeshAxis(name="dp", size=2), MeshAxis(name="tp", size=4)))
    shards = (Shard(mesh_axis="tp", axis=1, parts=2), Shard(mesh_axis="dp"))
    tensor = Tensor(name="t", dtype="i32", shape=(3, 2), strides=(2, 1), address=0, sharding=shards)
    whole = np.arange(24, dtype=np.int32).reshape(sharding.whole(tensor, mesh).shape)
    parts = [(rank, sharding.part_of(whole, tensor, mesh, rank)) for rank in range(8)]
    assert whole.shape == (2, 3, 4)
    assert (parts[6][1] == whole[1, :, 2:]).all() and (parts[7][1] == parts[6][1]).all()
    assert (sharding.join(parts, tensor, mesh) == whole).all()


@pytest.mark.parametrize("name", ["step.npu", "model.npu", "split_decode.npu"])
def test_a_converted_binary_needs_none_of_its_options(tmp_path, name):
    old = npucc.load(RELEASED / "v1" / name)
    old.save(path := tmp_path / "new.npu")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    assert manifest["format_version"] == 2
    manifest["origin"]["options"] = {}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    reports = [npucc.simulate(each).to_dict() for each in (old, npucc.load(path))]
    assert reports[0] | {"host": None, "options": {}} == reports[1] | {"host": None}
