import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.backend_sim.census import executed_counts
from npucc.backend_sim.launch import Launch
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.assembly import reference
from npucc.ir.assembly.assemble import assemble
from npucc.ir.assembly.disassemble import disassemble
from npucc.ir.container import load_binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Layer
from npucc.ir.scalar import Body, Step
from npucc.ir.text.source import Source
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.studies.single_run import time_program
from npucc.tools.workloads.catalogue import BUILT_INS, LANGUAGE_MODELS
from npucc.tools.workloads.named import capture_named
from tests.backend_sim.hazards.models import NAMES, small_model
from tests.support import chip, tiny_chip

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "linear_relu.s"


def from_text(text):
    return assemble(Source("test.s", text))


def assert_round_trips(binary):
    again = from_text(disassemble(binary))
    assert again.code == binary.code
    assert again.manifest == binary.manifest
    return again


@pytest.mark.parametrize("name", NAMES)
def test_small_models(name):
    assert_round_trips(small_model(name).compile(tiny_chip()).binary)


@pytest.mark.long
@pytest.mark.parametrize("name", BUILT_INS | LANGUAGE_MODELS)
def test_built_in_models_take_the_same_cycles(name):
    config = chip("tpuv3", {"dram.capacity": "2TB"})
    program = capture_named(name.replace("MxKxN", "300x500x700"), Options(weights=False)).compile(
        config
    )
    again = Program(assert_round_trips(program.binary))
    assert time_program(again, config).cycles == time_program(program, config).cycles


@st.composite
def bodies(draw):
    literals = st.integers(-(2**63), 2**63 - 1)
    steps = [
        Step("input", DType.BF16),
        Step("constant", draw(st.sampled_from(DType)), (), draw(literals)),
    ]
    steps += [Step("cast", DType.F32, (1,)), Step("constant", DType.F32, (), draw(literals))]
    for _ in range(draw(st.integers(0, 12))):
        earlier = st.sampled_from([n for n in range(len(steps)) if n != 1])
        operation, arity = draw(st.sampled_from([("exp", 1), ("sub", 2), ("input", 0)]))
        arguments = tuple(draw(earlier) for _ in range(arity))
        steps.append(Step(operation, DType.F32 if arity else DType.BF16, arguments))
    results = st.lists(st.integers(0, len(steps) - 1), min_size=1, max_size=3)
    return Body(tuple(steps), tuple(draw(results)))


@settings(max_examples=60)
@given(bodies(), st.text(), st.integers(-(2**63), 2**63 - 1))
def test_any_body_name_and_number(body, name, number):
    operand = isa.Operand(name, Affine(number, (("r7", number or 1),)), DType.BF16, (number,))
    count = len(body.results)
    vector = isa.Vector(
        (Affine(4),), (operand,) * count, (None,) * count, (operand,), (), body, Affine()
    )
    load = isa.Load((isa.Axis(Affine(1), Affine(), 1, 1),), operand, operand, None, number)
    empty = from_text(".config edge\nreturn")
    manifest = empty.manifest.model_copy(update={"layers": (Layer(name=name, operators=(name,)),)})
    code = (isa.Layer(0), isa.Call(3), isa.Return(), vector, load, isa.Return())
    assert_round_trips(replace(empty, manifest=manifest, code=code))


def test_a_dump_with_its_weights_gives_the_same_binary(cli, tmp_path):
    small_model("messages").compile(tiny_chip()).save("a.npu")
    assert cli("dump", "a.npu", "-o", "a.s").status == 0
    assert "no weights" in cli("as", "a.s", "-o", "b.npu").err
    assert cli("as", "a.s", "-o", "b.npu", "--weights", "a.npu").status == 0
    assert (tmp_path / "a.npu").read_bytes() == (tmp_path / "b.npu").read_bytes()
    cli("as", EXAMPLE, "-o", "other.npu")
    refused = cli("as", "a.s", "-o", "c.npu", "--weights", "other.npu")
    assert refused.status == 2 and "dumped from" in refused.err
    assert not (tmp_path / "c.npu").exists()


def test_the_example_kernel_runs(cli):
    x, w = (
        np.random.default_rng(0).normal(size=s).astype(np.float32) for s in [(256, 48), (48, 8)]
    )
    np.savez("in.npz", x=x, w=w)
    np.savez("want.npz", y=np.maximum(x @ w + np.arange(-4, 4, dtype=np.float32), 0))
    assert cli("as", EXAMPLE, "-o", "k.npu").status == 0
    arguments = "--check-hazards", "--inputs", "in.npz", "--expect", "want.npz", "--json", "-"
    report = json.loads(cli("sim", "k.npu", *arguments).out)
    assert report["check"]["passed"] and report["hazards"]["passed"]
    assert report["macs"] == 256 * 48 * 8
    assert cli("as", EXAMPLE, "-o", "k.npu", "--set", "array.rows=4").status == 0
    assert load_binary("k.npu").config.array.rows == 4


def test_dump_lists_what_is_in_a_binary(cli):
    binary = small_model("attention").compile(tiny_chip()).binary
    Program(binary).save("a.npu")
    assert (
        json.loads(cli("dump", "a.npu", "--manifest").out)["dram_bytes"]
        == binary.manifest.dram_bytes
    )
    memory_map = cli("dump", "a.npu", "--memory-map").out
    assert all(each.name in memory_map for each in binary.manifest.allocations)
    rows = {
        line.split()[0]: line.split()[1:]
        for line in cli("dump", "a.npu", "--histogram").out.splitlines()
    }
    barriers = binary.code.count(isa.Barrier())
    assert rows["barrier"][:2] == [str(barriers), str(3 * barriers)]
    one = cli("dump", "a.npu", "--layer", binary.manifest.layers[1].name).out
    assert " layer 1 " in one and " layer 0 " not in one and one.count(" call ") == 1
    assert cli("dump", "a.npu", "--layer", "nothing").status == 2


def test_executed_counts_follow_loops_and_calls():
    text = (
        ".config edge, cores=2\nloop r1, r0, 3\ncall f\nend\nreturn\nf: loop r2, 1, r1\nend\nreturn"
    )
    assert executed_counts(Launch(from_text(text))) == [2, 5, 5, 2, 5, 2, 5]


def test_assembling_needs_no_torch(tmp_path):
    script = (
        "import sys; from npucc.tools.cli import main;"
        "assert not main(['as', sys.argv[1], '-o', 'k.npu']) and not main(['dump', 'k.npu']);"
        "assert not {'torch', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, EXAMPLE], cwd=tmp_path, check=True)


def test_the_isa_page_is_current():
    page = (ROOT / "docs" / "internals/isa.md").read_text(encoding="utf-8")
    assert page == reference.page(), "Renew the page, as CONTRIBUTING.md says"


def test_the_manuals_kernel_doubles():
    page = (ROOT / "docs" / "internals/assembly.md").read_text(encoding="utf-8")
    program = Program(from_text(page.partition("```asm\n")[2].partition("```")[0]))
    x = np.arange(100, dtype=np.float32)
    assert (program.execute([x]).outputs[0] == 2 * x).all()
