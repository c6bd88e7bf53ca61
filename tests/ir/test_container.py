import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

import npucc
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.container import load_binary, save_binary
from npucc.ir.encoding import decode, encode
from tests.support import captured, tiny_chip


@pytest.fixture(scope="module")
def binary():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 20), torch.nn.Linear(20, 30), torch.nn.GELU())
    return captured(model, torch.arange(7)).compile(tiny_chip()).binary


def test_everything_comes_back_and_saving_is_repeatable(binary, tmp_path):
    save_binary(binary, tmp_path / "a.npu")
    loaded = load_binary(tmp_path / "a.npu")
    assert (loaded.manifest, loaded.code) == (binary.manifest, binary.code)
    assert np.array_equal(loaded.constants, binary.constants)
    assert [array.tolist() for array in loaded.example_inputs.values()] == [list(range(7))]
    save_binary(loaded, tmp_path / "b.npu")
    assert (tmp_path / "a.npu").read_bytes() == (tmp_path / "b.npu").read_bytes()


@pytest.mark.parametrize("number", [0, 63, 64, -64, -65, 2**63 - 1, -(2**63)])
def test_numbers_of_every_size(number):
    code = (isa.Set("r1", isa.Arithmetic.ADD, Affine(number, (("r255", number),)), Affine()),)
    assert decode(encode(code)) == code


def test_a_cut_or_altered_file_is_refused_or_unchanged(binary, tmp_path):
    path = tmp_path / "a.npu"
    save_binary(binary, path)
    whole = path.read_bytes()
    for position in range(0, len(whole), 37):
        path.write_bytes(whole[:position])
        with pytest.raises(npucc.Error, match=r"a\.npu"):
            load_binary(path)
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        try:
            loaded = load_binary(path)
        except npucc.Error:
            continue
        assert (loaded.manifest, loaded.code) == (binary.manifest, binary.code)
        assert np.array_equal(loaded.constants, binary.constants)


def test_a_newer_version_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.npu", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format_version": 99, "new_key": 1}))
    with pytest.raises(npucc.Error, match="format version 99"):
        load_binary(tmp_path / "new.npu")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ((), "must end with RETURN"),
        ((isa.End(), isa.Return()), "END has no LOOP"),
        ((isa.Call(7), isa.Return()), "7 is not an instruction"),
        ((isa.Layer(1000), isa.Return()), "no layer 1000"),
        ((isa.Wait(isa.Queue.LOAD, 500), isa.Return()), "WAIT takes a counter"),
        ((isa.Loop("r999", Affine(), Affine(1)), isa.End(), isa.Return()), "no register r999"),
    ],
)
def test_ill_formed_code_never_reaches_the_simulator(binary, tmp_path, code, cause):
    save_binary(replace(binary, code=code), tmp_path / "a.npu")
    with pytest.raises(npucc.Error, match=cause):
        load_binary(tmp_path / "a.npu")
