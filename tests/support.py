"""What many tests need: small chips, modules from functions, and the full check of a program."""

import torch
from hypothesis import strategies as st

from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.studies.single_run import time_program
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.request import Model

# Non-square, odd and cramped, so that every loop is tiled and every edge is ragged.
TINY = {
    "cores": 3,
    "array.rows": 5,
    "array.cols": 3,
    "vector.lanes": 7,
    "scratchpad.size": "6KiB",
}


def chip(base="edge", overrides=None):
    return load_config(base, overrides)


def tiny_chip(**overrides):
    return load_config("edge", TINY | {key.replace("__", "."): v for key, v in overrides.items()})


chips = st.fixed_dictionaries(
    {
        "cores": st.sampled_from([1, 2, 3, 5, 16]),
        "array.rows": st.integers(1, 12),
        "array.cols": st.integers(1, 12),
        "array.count": st.integers(1, 3),
        "array.dataflow": st.sampled_from(["ws", "os", "is"]),
        "array.overlap_loads": st.booleans(),
        "vector.lanes": st.sampled_from([1, 3, 7, 16, 33]),
        "scratchpad.size": st.sampled_from([1500, 2048, 5000, 16384, 2**20]),
        "queue_depth": st.sampled_from([1, 2, 8]),
        "dram.model": st.sampled_from(["banked", "ideal"]),
    }
).map(lambda overrides: load_config("edge", overrides))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def captured(model, *inputs, **options):
    """A module or plain function, exported once."""
    module = model if isinstance(model, torch.nn.Module) else Function(model)
    return capture(Model(module, inputs), "test", Options(**options))


def check_of(source, program, alter=None):
    """Execute a program on its example inputs and judge it, after `alter` has had its outputs."""
    check = source.value_check(program)
    outputs = program.execute(source.example_inputs, check.observe).outputs
    program.reset_state()
    return check.judge(alter(outputs) if alter else outputs)


def checked_report(source, config):
    """Compile, execute and time a capture; its values must match PyTorch."""
    program = source.compile(config)
    inputs, check = source.example_inputs, source.value_check(program)
    report = time_program(program, config, inputs, check).to_dict()
    assert report["check"]["passed"], report["check"]["fault"] or report["check"]
    return report


def run_checked(model, *inputs, config=None, **options):
    return checked_report(captured(model, *inputs, **options), config or tiny_chip())
