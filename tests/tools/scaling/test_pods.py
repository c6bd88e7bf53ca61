"""What layouts cost, against closed forms and against the simulation of every chip; and `plan`."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import npucc
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing import cluster
from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.pipeline import end_cycle
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.assembly.assemble import assemble
from npucc.ir.assembly.disassemble import disassemble
from npucc.ir.manifest import Step
from npucc.ir.pipelines import Timetable
from npucc.ir.text.source import Source
from npucc.tools.run.program import Program
from tests.tools.llm.families import saved

WIDTH = 1024
PARAMETER_BYTES = 4 * 2 * WIDTH * WIDTH  # of a block
NO_LATENCY = {"links.latency": 0}

NET = """
import torch
from torch import nn
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()
def build(batch=8):
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)) for _ in range(4))
    return Net(*blocks), (torch.randn(batch, 64),)
"""


class Blocks(nn.Sequential):
    def __init__(self, count):
        layers = (
            (nn.Linear(WIDTH, WIDTH, False), nn.Tanh(), nn.Linear(WIDTH, WIDTH, False))
            for _ in range(count)
        )
        super().__init__(*(nn.Sequential(*each) for each in layers))
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        x = x + self.shift
        for block in self.children():
            x = block(x)
        return x.sum()


def step(blocks=2, rows=512, config="tpuv5e", overrides=None, **layout):
    with torch.device("meta"):
        return npucc.Trainer(
            Blocks(blocks), (torch.empty(rows, WIDTH),), config, overrides, **layout
        ).program


def report(*arguments, **keywords):
    return npucc.simulate(step(*arguments, **keywords)).to_dict()


@pytest.mark.parametrize(
    ("parallel", "sent_bytes"),
    [
        ("dp=8", 2 * 2 * PARAMETER_BYTES),
        ("fsdp=8", 3 * 2 * PARAMETER_BYTES),
        ("tp=8", 2 * 2 * 2 * 512 * WIDTH * 4),  # an all-reduce for each block and pass
    ],
)
def test_the_bytes_on_the_links_are_those_of_the_closed_forms(parallel, sent_bytes):
    links = report(parallel=parallel, topology="ring-8")["cluster"]
    assert links["link_bytes"] == pytest.approx(8 * sent_bytes * 7 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("stages", "count", "interleave"), [(4, 4, 1), (4, 16, 1), (4, 8, 2), (2, 8, 4)]
)
def test_the_bubble_and_the_traffic_of_a_pipeline(stages, count, interleave):
    options = {"parallel": f"pp={stages}", "micro_batches": count, "interleave": interleave}
    program = step(8, 2048 * count, **options)
    table, layout = Timetable(program.binary.manifest), npucc.simulate(program).to_dict()["layout"]
    costs = {Step.FORWARD: 100, Step.BACKWARD: 200}  # the closed form is for equal chunks
    cycles = {task: costs.get(table.pipeline.step_of(task), 0) for task in table.tasks}
    assert end_cycle(table, cycles, None) == 300 * (count * interleave + stages - 1)
    assert layout["bubble_seconds"] > 0
    crossings = 2 * count * (stages * interleave - 1)
    assert layout["sent_bytes"] == pytest.approx(crossings * 2048 * WIDTH * 4, rel=0.01)


def test_a_stage_holds_the_activations_of_the_micro_batches_in_flight():
    stages = report(8, 2048 * 8, parallel="pp=4", micro_batches=8)["layout"]["stages"]
    held = [stage["memory_bytes"]["activations"] for stage in stages]
    assert [round(each / (held[1] - held[2])) for each in held[1:]] == [3, 2, 1]


def collective(pattern, topology, chips, size_bytes=2**26):
    """A program with that one collective."""
    binary = step(
        1, parallel=f"fsdp={chips}", topology=topology | {"link": {"bandwidth": 1e9, "latency": 0}}
    ).binary
    first = next(each for each in binary.code if hasattr(each, "pattern"))
    tensor = replace(first.tensors[0], address=Affine(binary.manifest.constant_bytes))
    own = replace(
        first,
        pattern=isa.Pattern(pattern),
        tensors=(tensor,),
        sizes=(Affine(size_bytes // 4),),
    )
    manifest = binary.manifest.model_copy(update={"dram_bytes": 2 * size_bytes})
    return Program(
        replace(binary, manifest=manifest, code=(isa.Layer(0), own, isa.Await(), isa.Return()))
    )


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("pattern", "topology", "chips", "share"),
    [
        ("all_to_all", {"kind": "switch", "chips": 8}, 8, 7 / 8),
        ("all_to_all", {"kind": "ring", "chips": 8, "one_way": True}, 8, 7 / 2),
        ("all_to_all", {"kind": "ring", "chips": 8}, 8, 8 / 8),
        ("all_to_all", {"kind": "torus", "shape": [4, 8]}, 32, 8 / 8),
        ("all_to_all", {"kind": "mesh", "shape": [4, 4]}, 16, 4 / 4),
        ("all_gather", {"kind": "ring", "chips": 8}, 8, 7 / 8 / 2),
        ("all_reduce", {"kind": "torus", "shape": [4, 4, 4]}, 64, 2 * 63 / 64 / 6),
    ],
)
def test_collectives_take_the_time_of_the_closed_forms(pattern, topology, chips, share, exact):
    seconds = npucc.simulate(collective(pattern, topology, chips, 2**23), exact=exact).seconds
    assert seconds == pytest.approx(share * 2**23 / 1e9, rel=0.01)


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel": "fsdp=8"},
        {"parallel": "dp=2,fsdp=2,tp=2", "sequence_parallel": True},
        {"parallel": "fsdp=4", "recompute": "full", "offload": "inputs"},
    ],
)
def test_one_chip_for_all_agrees_with_the_simulation_of_every_chip(layout):
    program = step(4, 4096, **layout)
    system, jobs = program.system, [Job(Launch(program.binary))] * program.system.chips
    every = cluster.simulate_chips(jobs, system.chip, system.topology, symmetry=False, exact=True)
    assert npucc.simulate(program).cycles == pytest.approx(every.cycles, rel=0.02)


def test_a_layout_survives_a_file_and_its_assembly(tmp_path):
    program = step(4, parallel="pp=2,fsdp=2,tp=2", micro_batches=2, offload="inputs")
    program.save(tmp_path / "step.npu")
    (tmp_path / "step.s").write_text(disassemble(program.binary))
    for again in (
        npucc.load(tmp_path / "step.npu"),
        Program(assemble(Source.read(tmp_path / "step.s"))),
    ):
        assert npucc.simulate(again).cycles == npucc.simulate(program).cycles


def test_a_layout_that_does_not_fit_is_refused_with_one_that_does():
    small = {"dram.capacity": "64MiB"}
    with pytest.raises(npucc.Error, match=r"needs [\d,]+ bytes") as error:
        step(8, overrides=small, parallel="dp=4")
    parallel = re.search(r"--parallel ([\w=,]+)", str(error.value))[1]
    assert report(8, overrides=small, parallel=parallel)["memory"]["dram_bytes"] <= 2**26


def test_groups_and_clipping_are_those_of_pytorch(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    options = {
        "param_group": "*.bias:lr=0.01,weight_decay=0",
        "clip_grad_norm": 0.01,
        "weight_decay": 0.1,
    }
    for optimizer in ("sgd", "adamw"):
        found = npucc.run(
            f"{tmp_path}/net.py:build", "edge", train=True, optimizer=optimizer, **options
        )
        assert found.to_dict()["check"]["verdict"] == "passed"


def test_plan_ranks_layouts_as_runs_do(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    model, options = f"{tmp_path}/net.py:build", {"train": True, "batch": 64}
    plan = npucc.plan(model, "edge", chips=4, trials=100, **options)
    rows = [row for row in plan.to_rows() if row["status"] == "simulated"]
    assert {row["status"] for row in plan.to_rows()} <= {"simulated", "pruned"} and len(rows) > 3
    assert rows == sorted(rows, key=lambda row: -row["samples_per_second"])
    assert all(row["bound_seconds"] <= row["seconds"] for row in rows)
    best = {
        key: rows[0][key] for key in ("parallel", "micro_batches", "recompute", "sequence_parallel")
    }
    assert npucc.run(model, "edge", weights=False, **options, **best).seconds == rows[0]["seconds"]
    assert rows[0]["flags"] in plan.to_html()


@pytest.mark.long
def test_plan_splits_a_language_model_and_its_experts(tmp_path):
    rows = npucc.plan(
        saved("mixtral", tmp_path)[1], "edge", chips=2, phase="decode", trials=9
    ).to_rows()
    assert {row["parallel"] for row in rows if row["seconds"]} == {"dp=2", "ep=2", "tp=2", "pp=2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallel": "fdsp=2"}, "Did you mean 'fsdp'"),
        ({"parallel": "dp=2", "chips": 4}, "takes 2 chips"),
        ({"parallel": "dp=32768"}, "at most 16,384"),
        ({"parallel": "ep=2"}, "mixture of experts"),
        ({"parallel": "pp=8"}, "too few"),
        ({"parallel": "tp=7"}, "No weight"),
        ({"parallel": "tp=2", "tp_plan": "nothing=colwise"}, "names no layer"),
        ({"parallel": "pp=2", "micro_batches": 3}, "does not divide"),
        ({"parallel": "fsdp=2", "algorithm": "tree"}, "plain replicas"),
        ({"sequence_parallel": True}, "tp above 1"),
        ({"offload": "nothing"}, "names no module"),
        ({"param_group": "nothing:lr=1"}, "gets no parameter"),
    ],
)
def test_what_cannot_take_effect_is_refused(options, message):
    with pytest.raises(npucc.Error, match=message):
        step(**options)
