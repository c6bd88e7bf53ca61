"""Each pair of options agrees with the plain command that means the same, or is refused.

An option either only *shows* more, and then changes no figure, or it *changes* the run. What a
change should give is had by another way in: `run` against `compile` and `sim`, and `sim` against
the Python calls.
"""

import json
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import transformers

import npucc
from npucc.tools.cli import main
from npucc.tools.cli import npucc as commands

NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(300, 48), torch.nn.Linear(48, 40)
    def forward(self, ids):
        return self.linear(self.table(ids)).tanh().mean()
def build(batch=3, seq=20):
    return Net(), (torch.randint(300, (batch, seq)),)
"""
PLUGIN = (Path(__file__).parents[2] / "examples/plugins/reciprocal_pass.py").read_text()
CHIP = "-c edge --set scratchpad.size=16KiB"
SHOWING = [
    "--what-if",
    "--check-hazards",
    "--csv o.csv",
    "--html o.html",
    "--trace t.json",
    "--trace t.json --trace-window 0:900",
    "--trace t.json --trace-layers *",
    "--trace t.json --trace-limit 5",
]
RUN_SHOWING = [*SHOWING, "--save-mapping saved.yaml", "--no-cache"]
RUN_CHANGING = [
    "--set dram.channels=1",
    "--config gemmini",
    "--batch 2",
    "--seq 7",
    "--dtype bf16",
    "--dtype int8",
    "--seed 1",
    "--no-weights",
    "--exact",
    "-O 1",
    "--disable fuse",
    "--enable per-tap",
    "--gather-scatter one-hot",
    "--autotune",
    "--mapping mapping.yaml",
    "--mimic xla",
    "--phase decode",
    "--context 32",
    "--cached 4",
    "--positions 3,9",
    "--routing-skew 1",
    "--dynamic seq=2:32",
    "--weight-dtype int8",
    "--kv-dtype fp8",
    "--sparsity 2:4",
    "--formats formats.yaml",
    "--plugin plugin.py",
    "--chips 2",
    "--train",
    "--train --chips 2 --algorithm tree",
    "--train --chips 2 --bucket-size 0.001",
    "--train --topology ring-8 --chips 3",
    "--train --optimizer adam --betas 0.5 0.6 --eps 0.1",
    "--train --lr 0.1 --momentum 0 --weight-decay 0.1",
    "--train --accumulate 2",
    "--train --loss-scale 8",
    "--train --clip-grad-norm 0.1 --param-group *.bias:lr=0.1",
    "--train --recompute full --keep linear",
    "--train --offload table",
    "--parallel tp=2 --sequence-parallel --tp-plan linear=rowwise",
    "--train --micro-batches 3",
    "--parallel pp=2 --interleave 2",
    "--parallel ep=2 --expert-capacity 2",
]
SIM_SHOWING = [
    *SHOWING,
    "--dram-trace d.txt",
    "--dram-trace d.txt --dram-trace-format ramulator",
    "--entry main",
]
SIM_CHANGING = [
    "--argument 900",
    "--inputs in.npz",
    "--inputs in.npz --outputs out.npz",
    "--inputs in.npz --expect want.npz",
    "--set dram.channels=1",
    "--config slow.yaml",
    "--plugin plugin.py",
    "--exact",
]
FIGURES = ("cycles", "macs", "dram", "energy", "units", "layers", "llm", "training", "cluster")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("pairs")):
        Path("net.py").write_text(NET)
        Path("formats.yaml").write_text("layers: {'*': {weight_dtype: fp8}}")
        Path("plugin.py").write_text(PLUGIN)
        Path("slow.yaml").write_text("extends: edge\nclock: 500MHz\nscratchpad: {size: 16KiB}")
        shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **shape)
        transformers.LlamaForCausalLM(config).save_pretrained("llama")
        step = "hf:llama --phase decode --context 1024 --seq 16"
        assert command(f"compile {step} {CHIP} -o step.npu")[0] == 0
        assert command(f"compile net.py:build {CHIP} -o n.npu --save-mapping mapping.yaml")[0] == 0
        np.savez("in.npz", np.array([[7]]), np.array(900))
        assert command("sim step.npu --inputs in.npz --outputs want.npz")[0] == 0
        yield


def command(line):
    out, err = StringIO(), StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main(line.split())
    return status, out.getvalue(), err.getvalue()


@cache
def report_of(line):
    """The report; or None if the command is refused, as it must be with one clear message."""
    status, out, err = command(f"{line} --json -")
    if status == 2:
        assert "npucc: error: " in err and not out
        return None
    assert status == 0, err
    return json.loads(out)


@cache
def binary_of(arguments):
    path = f"plain{binary_of.cache_info().misses}.npu"
    return None if command(f"compile {arguments} -o {path}")[0] == 2 else path


def figures(report):
    return report and {name: report[name] for name in FIGURES}


def test_every_option_is_tried():
    for name, tried in (("run", RUN_SHOWING + RUN_CHANGING), ("sim", SIM_SHOWING + SIM_CHANGING)):
        words = {"--json", *" ".join(tried).split()}
        options = (each for each in commands.commands[name].params if each.opts[0][0] == "-")
        assert [each.opts for each in options if words.isdisjoint(each.opts)] == []


def pairs(options, one_in):
    """The default suite takes a sample, and the long suite the rest."""
    return [
        pytest.param(pair, id=" + ".join(pair), marks=[pytest.mark.long] * (number % one_in > 0))
        for number, pair in enumerate(combinations(options, 2))
    ]


@pytest.mark.parametrize("pair", pairs(RUN_SHOWING + RUN_CHANGING, one_in=61))
def test_run_agrees_with_compile_and_sim(folder, pair):
    model = f"net.py:build {CHIP}"
    report = report_of(f"run {model} {' '.join(pair)}")
    changes = [each for each in pair if each in RUN_CHANGING]
    exact = "--exact" * ("--exact" in changes)
    compiled = " ".join(each for each in changes if each != "--exact")
    if (binary := binary_of(f"{model} {compiled}")) is None:
        assert report is None
        return
    plain = report_of(f"sim {binary} {exact}")
    if (report["cluster"] or {}).get("chips", 1) > 1 and report["check"]:
        # A run gives each chip a batch of its own, and the binary holds only the first one's.
        assert (report["macs"], report["options"]) == (plain["macs"], plain["options"])
        plain = report_of(f"run {model} {' '.join(changes)}")
    assert figures(report) == figures(plain)
    assert (report["check"] or {"passed": True})["passed"]
    for row in report["what_if"] or ():
        if row["resource"] == "dram":
            ((key, value),) = row["set"].items()
            if (report["cluster"] or {}).get("chips", 1) == 1:
                faster = report_of(f"sim {binary} {exact} --set {key}={value}")
                assert row["cycles"] == faster["cycles"]


@pytest.mark.parametrize("pair", pairs(SIM_SHOWING + SIM_CHANGING, one_in=4))
def test_sim_agrees_with_the_python_calls(folder, pair):
    line = " ".join(pair)
    report = report_of(f"sim step.npu {line}")
    if "--argument" in line and "--inputs" in line:
        assert report is None
        return
    program = npucc.load("step.npu")
    if "900" in line.replace("0:900", "") or "--inputs" in line:
        program = program.with_argument(900)
    config = "slow.yaml" if "--config" in line else None
    overrides = {"dram.channels": 1} if "--set" in line else None
    settings = {"exact": "--exact" in line, "what_if": "--what-if" in line}
    plain = npucc.simulate(program, config, overrides, **settings).to_dict()
    if "--inputs" in line:  # its token is not the example's, and lies in another row of DRAM
        assert report["cycles"] == pytest.approx(plain["cycles"], rel=0.01)
        assert report["dram"]["requested_bytes"] == plain["dram"]["requested_bytes"]
        gains = [
            {row["resource"]: row["speedup"] or 0 for row in r["what_if"] or ()}
            for r in (report, plain)
        ]
        assert gains[0] == pytest.approx(gains[1], rel=0.02)
    else:
        assert (figures(report), report["what_if"]) == (figures(plain), plain["what_if"])
    assert report["llm"]["live_tokens"] == plain["llm"]["live_tokens"]


def test_what_if_times_the_launch_of_the_inputs(folder):
    given, named, compiled = (
        report_of(f"sim step.npu --what-if {launch}")
        for launch in ("--inputs in.npz", "--argument 900", "")
    )
    assert given["cycles"] > 2 * compiled["cycles"]
    for ours, theirs in zip(
        *(sorted(r["what_if"], key=lambda row: row["resource"]) for r in (given, named)),
        strict=True,
    ):
        assert (ours["speedup"] or 0) == pytest.approx(theirs["speedup"] or 0, rel=0.02)
