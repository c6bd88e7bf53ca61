"""The Python calls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from npucc.configs.load import DEFAULT_PRESET, load_config
from npucc.errors import Error
from npucc.files import PathLike
from npucc.ir.container import load_binary
from npucc.tools.api.keywords import takes_options
from npucc.tools.reports.report import Report
from npucc.tools.run.options import (
    BUILD_OPTIONS,
    Caching,
    CompileOptions,
    Formats,
    Layout,
    ModelOptions,
    Options,
    Plugins,
    option_names,
)
from npucc.tools.run.plugins.compiling import with_units
from npucc.tools.run.program import Program
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import load_chip
from npucc.tools.studies.single_run import time_program
from npucc.tools.workloads.named import capture_named

if TYPE_CHECKING:
    import torch

    from npucc.tools.studies.colocation.report import ColocationReport
    from npucc.tools.workloads.request import Model

ConfigSource = PathLike | Mapping[str, Any]


@takes_options(
    option_names(
        ModelOptions, Formats, CompileOptions, Layout, Caching, without=(*BUILD_OPTIONS, "seed")
    )
)
def compile(
    module: "torch.nn.Module",
    example_inputs: tuple[Any, ...],
    config: ConfigSource = DEFAULT_PRESET,
    overrides: Mapping[str, Any] | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> Program:
    """Compile `module(*example_inputs, **example_kwargs)` for a chip.

    `config` is a preset, a file or a dict, and `overrides` sets its dotted keys. With
    `weights=False`, or a module on the meta device, the program can be timed but not executed.
    `dtype` casts a copy of the module, and its floating inputs; "int8" quantises its contractions.
    `dynamic_shapes` is `torch.export`'s: one program then serves every size up to each maximum.
    The other keywords are the command line's options, and `optimize` is its `-O`.
    """
    model = example_model(module, example_inputs, example_kwargs)
    model = replace(model, dynamic_shapes=dynamic_shapes)
    return compile_model(model, config, overrides, Options(**settings))


def compile_model(
    model: "Model", config: ConfigSource, overrides: Mapping[str, Any] | None, options: Options
) -> Program:
    from npucc.tools.workloads.capture import capture  # this imports torch

    chip, options = load_chip(config, overrides, options)
    return capture(model, type(model.module).__name__, options).compile(chip)


def example_model(module: Any, example_inputs: Any, example_kwargs: Any) -> "Model":
    import torch

    from npucc.tools.workloads.request import Model

    if not isinstance(module, torch.nn.Module):
        raise Error(f"The model must be a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(example_inputs, tuple | list):
        raise Error(
            f"example_inputs must be a tuple, not {type(example_inputs).__name__}. "
            "For one input, write (x,)."
        )
    return Model(module, tuple(example_inputs), example_kwargs or {})


@takes_options(option_names(ModelOptions, Formats, CompileOptions, Layout, Caching))
def compile_llm(
    model: str,
    config: ConfigSource = DEFAULT_PRESET,
    overrides: Mapping[str, Any] | None = None,
    *,
    phase: str,
    **settings: Any,
) -> Program:
    """Compile one step of a language model, named as `hf:ID` or by a built-in name.

    A "prefill" runs as `run(tokens)` and a "decode" as `run(token, position)`. Both give the next
    token's logits, and their state is the KV cache. The keywords are the command line's options.
    """

    if not isinstance(model, str):
        raise Error(f"Name the model, as hf:ID or hf:FOLDER; this is a {type(model).__name__}.")
    chip, options = load_chip(config, overrides, Options(phase=phase, **settings))
    return capture_named(model, options, chip).compile(chip)


@takes_options(option_names(SimulationOptions))
def simulate(
    program: Program,
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    what_if: bool = False,
    **settings: Any,
) -> Report:
    """Time a program, on the chip it was compiled for or on another of the same architecture.

    The keywords are the command line's options. With `timeline`, the report's page shows what
    happens within layers too.
    """
    if not isinstance(program, Program):
        raise Error(
            f"simulate takes a program, not {type(program).__name__}. Get one from npucc.compile "
            "or npucc.load."
        )
    chip = load_config(program.binary.config if config is None else config, overrides)
    return time_program(
        program, chip, options=SimulationOptions(**settings), doubles_resources=what_if
    )


@takes_options(option_names(SimulationOptions))
def colocate(
    scenario: PathLike | Mapping[str, Any],
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    weights: bool = True,
    cache: bool = True,
    plugin: Any = (),
    **settings: Any,
) -> "ColocationReport":
    """Time several models on one chip, together and each alone.

    `scenario` is a file, an earlier report, or a dict, in which a tenant's `model` may be a
    `Program`. `config` and `overrides` change its chip. `weights=False` checks no values.
    The other keywords are as in `simulate`; a trace or timeline shows the shared run.
    """
    from npucc.tools.studies.colocation import running
    from npucc.tools.studies.colocation.scenario import load_scenario

    loaded = load_scenario(scenario, config, overrides, Plugins(plugin=plugin).plugin)
    return running.colocate(loaded, weights, SimulationOptions(**settings), cache)


def load(path: PathLike, *, plugin: Any = ()) -> Program:
    """Open a `.npu` file. To execute one that uses a unit, give the `plugin` that defines it."""
    return Program(with_units(load_binary(path), Plugins(plugin=plugin).plugin))
