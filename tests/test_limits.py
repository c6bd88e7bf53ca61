"""Damaged, forged and oversized input is refused with a cause. See docs/reference/limits.md."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

PORTS = ".config edge\n.input x, f32, [8]\n.output y, f32, [8]\n.tile t, 64\n"
LOAD = "load axes=[(8)], tensor=x:f32[1], tile=t:f32[1]\n"
STORE = "wait store, load\nstore axes=[(8)], tensor=y:f32[1], tile=t:f32[1]\n"
WAYS = {"time": (), "execute": ("--inputs", "in.npz"), "check": ("--check-hazards",)}


def vector(extents, strides):
    tile = f"t:f32{strides}"
    return f"vector extents={extents}, outputs=[{tile}], inputs=[{tile}], body={{exp(input(0))}}\n"


@pytest.fixture
def assembled(cli):
    def assemble(code=LOAD + STORE):
        np.savez("in.npz", x=np.zeros(8, np.float32))
        Path("p.s").write_text(f"{PORTS}{code}return\n")
        return cli("as", "p.s", "-o", "p.npu")

    return assemble


def refused(outcome):
    assert outcome.status == 2
    return outcome.err


CALL_TREE = "".join(f"call f{n}\n" * 20 + f"return\nf{n}:\n" for n in range(20))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (f"loop r1, 0, {10**12}\nend\n", "Instruction 0 would run more than"),
        (f"loop r1, {-(2**62)}, {2**62}\nend\n", "Instruction 0 would run more than"),
        ("loop r1, 0, 1000000\nloop r2, 0, 1000000\nend\nend\n", "Instruction 1 would run more"),
        (CALL_TREE, "would run more than"),
        ("again:\ncall again\n", "over 32 deep"),
        (vector([2**32, 2**32], [0, 0]), "covers more than"),
        (LOAD.replace("(8)", f"({2**40})"), "moves more than"),
        (LOAD.replace("(8)", f"(8, {-(2**63) + 1}, limit=8)"), "starts 2^56 or more"),
    ],
    ids=lambda text: text[:12],
)
def test_endless_and_overflowing_work(cli, assembled, code, cause, way):
    assert assembled(code).status == 0
    assert cause in refused(cli("sim", "p.npu", *WAYS[way]))


@pytest.mark.parametrize(
    ("way", "cause"),
    [("time", "reaches outside"), ("execute", "leaves"), ("check", "out of range")],
)
@pytest.mark.parametrize(
    "code",
    [
        LOAD.replace("[1],", "[1] @ -4,"),
        STORE.replace("[1],", "[1] @ y + 4,"),
        STORE.replace("[1],", f"[1] @ {2**63 - 8},"),
        # Its last element is 2^64 bytes on, which 64-bit arithmetic takes for its first.
        f"load axes=[(257)], tensor=x:f32[{2**54}], tile=t:f32[0]\n",
    ],
)
def test_transfers_stay_in_their_memory(cli, assembled, code, way, cause):
    assert assembled(code).status == 0
    outcome = cli("sim", "p.npu", *WAYS[way])
    assert outcome.status == (1 if way == "check" else 2)
    assert cause in outcome.out + outcome.err


def test_the_host_holds_no_more_than_its_limit_for_one_instruction(cli, assembled):
    assembled(vector([2**20, 2**20], [0, 0]))
    assert "values at once" in refused(cli("sim", "p.npu", *WAYS["execute"]))


def test_time_cannot_wrap_around(cli, assembled):
    assembled(f"loop r1, 0, {10**9}\n{vector([2**23, 2**23], [0, 0])}end\n")
    assert "beyond cycle 2^52" in refused(cli("sim", "p.npu"))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (f".input z, f32, [{2**59}]\n", "p.s:5:1: size_bytes"),
        (f".input z, f32, {[1] * 70}\n", "p.s:5:16: 'shape'"),
        (LOAD.replace("[1],", f"[{2**62}],"), "must be below 2^56"),
    ],
)
def test_numbers_too_large_to_assemble(assembled, code, cause):
    assert cause in refused(assembled(code))


def rewrite(change):
    """Alters p.npu, and gives it the right checksums."""
    with zipfile.ZipFile("p.npu") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("p.npu", "w") as archive:
        for name, data in (members | change(members)).items():
            archive.writestr(name, data)


def port(**changes):
    return [{"name": "x", "dtype": "f32", "shape": [8], "strides": [1], "address": 0} | changes]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layers": []}, "manifest.layers"),
        ({"dram_bytes": 2**64}, "manifest.dram_bytes"),
        ({"constant_bytes": 2**20}, "constant_bytes is above dram_bytes"),
        ({"shared_bytes": 2**40}, "the shared memory is too small"),
        ({"inputs": port(address=2**20)}, "lies outside"),
        ({"inputs": port(shape=[2**40], strides=[0])}, "lies outside"),
        ({"inputs": port(strides=[])}, "one stride for each axis"),
        ({"outputs": port(updates="z")}, "updates 'z'"),
        ({"output_nesting": {"tensor": 5}}, "output_nesting is no nesting"),
        ({"config": {"Extends": "p.s"}}, "cannot extend another file"),
    ],
)
def test_forged_manifests(cli, assembled, changes, cause):
    assembled()
    rewrite(lambda old: {"manifest.json": json.dumps(json.loads(old["manifest.json"]) | changes)})
    assert cause in refused(cli("sim", "p.npu"))


def test_an_altered_directory_cannot_drop_the_weights(cli, assembled):
    assembled()
    front, _, back = Path("p.npu").read_bytes().rpartition(b"constants.bin")
    Path("p.npu").write_bytes(front + b"constantz.bin" + back)
    assert "directory does not match" in refused(cli("sim", "p.npu"))


class Touches:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_file_runs_code(cli, assembled):
    assembled()
    np.savez("in.npz", x=np.array([Touches()], object))
    assert "plain arrays" in refused(cli("sim", "p.npu", "--inputs", "in.npz"))
    Path("c.yaml").write_text("cores: !!python/object/apply:builtins.open [ran, w]")
    assert "tags are not supported" in refused(cli("config", "c.yaml"))
    assert not Path("ran").exists()


def test_ir_reads_no_weights_outside_its_folder(cli):
    text = (Path(__file__).parents[1] / "examples/linear_relu.mlir").read_text()
    Path("a.mlir").write_text(text.replace("version = 1", 'version = 1, weights = "../w.npz"'))
    assert "in this one's folder" in refused(cli("opt", "a.mlir"))


UNDER_A_CAP = """
import json, resource, sys
from npucc.tools.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for arguments in json.loads(sys.argv[1]):
    assert main(arguments) == 2, arguments
    print("===", file=sys.stderr)
"""


def test_oversized_files_are_refused_under_a_memory_cap(assembled):
    assembled()
    with open("huge", "wb") as file:
        file.truncate(2**33)
    with (
        zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        member.write(bytes(2**27 + 2**10))
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    texts = {
        "aliases.yaml": f"a0: &a0 x\n{aliases}",
        "cycle.yaml": "a: &a [*a]",
        "deep.yaml": "a: " + "[" * 10**5,
        "cores.yaml": "extends: edge\ncores: 1e9",
        "digits.yaml": "extends: edge\nclock: " + "1" * 10**5 + "x1",
        "deep.json": "[" * 10**6,
        "deep.mlir": "npu.graph version = 1 " + "{" * 10**5,
        "deep.s": ".config edge\nset r1, add, " + "(" * 10**5,
        "long.csv": "1\n" * (2 * 10**6 + 1),
        "long.yaml": "tenants: [{name: a, model: p.npu, arrivals: {file: long.csv}}]",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    cases = {
        "config huge": "is over 1,048,576 bytes",
        "config /dev/zero": "is over 1,048,576 bytes",
        "opt huge": "is over 67,108,864 bytes",
        "dram huge --device hbm2_1pc": "is over 268,435,456 bytes",
        "report huge -o a.html": "is over 268,435,456 bytes",
        "colocate huge": "is over 268,435,456 bytes",
        "sim huge": "not a sound .npu binary",
        "sim p.npu --inputs bomb.npz": "unpacks to 134,218,752 bytes",
        "config aliases.yaml": "more than 100,000 values",
        "bench aliases.yaml": "more than 100,000 values",
        "config cycle.yaml": "more than 32 levels",
        "config deep.yaml": "more than 32 levels",
        "config cores.yaml": "at most 1024",
        "config digits.yaml": "expected a frequency",
        "report deep.json -o a.html": "nested too deeply",
        "opt deep.mlir": "64",
        "as deep.s -o a.npu": "64",
        "colocate long.yaml": "more than 2,000,000 lines",
    }
    lines = json.dumps([line.split() for line in cases])
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, lines], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for cause, message in zip(cases.values(), done.stderr.split("==="), strict=False):
        assert cause in message
