"""The Python calls."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from npucc.compiler.optimizations import MAX_LEVEL
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.files import PathLike
from npucc.ir.container import load_binary
from npucc.tools.reports.run import Report
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.run.replicas import program_of
from npucc.tools.run.tracing.settings import Tracing
from npucc.tools.studies.single_run import time_program

if TYPE_CHECKING:
    import torch

    from npucc.tools.studies.colocation.report import ColocationReport
    from npucc.tools.workloads.request import Model

ConfigSource = PathLike | Mapping[str, Any]


def compile(
    module: "torch.nn.Module",
    example_inputs: tuple[Any, ...],
    config: ConfigSource = "tpuv3-core",
    overrides: Mapping[str, Any] | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    weights: bool = True,
    dtype: str | None = None,
    optimize: int = MAX_LEVEL,
    enable: Sequence[str] = (),
    disable: Sequence[str] = (),
    gather_scatter: Sequence[str] = (),
    autotune: bool = False,
    mapping: PathLike | None = None,
    mimic: str | None = None,
) -> Program:
    """Compile `module(*example_inputs, **example_kwargs)` for a chip.

    `config` is a preset, a file or a dict, and `overrides` sets its dotted keys. With
    `weights=False`, or a module on the meta device, the program can be timed but not executed.
    `dtype` casts a copy of the module, and its floating inputs; "int8" quantises its contractions.
    The other arguments are the command line's `-O`, `--enable`, `--disable`,
    `--gather-scatter`, `--autotune`, `--mapping` and `--mimic`.
    """
    from npucc.tools.workloads.capture import capture

    model = example_model(module, example_inputs, example_kwargs)
    chip = load_config(config, overrides)
    options = Options(
        dtype=dtype,
        weights=weights,
        optimize=optimize,
        enable=as_tuple(enable),
        disable=as_tuple(disable),
        gather_scatter=as_tuple(gather_scatter),
        autotune=autotune,
        mapping=None if mapping is None else str(mapping),
        mimic=mimic,
    )
    return capture(model, type(module).__name__, options).compile(chip)


def as_tuple(texts: Sequence[str]) -> tuple[str, ...]:
    """A repeatable option, of which Python callers may give one alone."""
    return (texts,) if isinstance(texts, str) else tuple(texts)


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


def compile_llm(
    model: str,
    config: ConfigSource = "tpuv3-core",
    overrides: Mapping[str, Any] | None = None,
    *,
    phase: str,
    context: int | None = None,
    seq: int | None = None,
    batch: int | None = None,
    dtype: str | None = None,
    weight_dtype: str | None = None,
    weights: bool = True,
    chips: int | None = None,
    topology: Any = None,
    algorithm: str | None = None,
) -> Program:
    """Compile one step of a language model, named as `hf:ID` or by a built-in name.

    A "prefill" runs as `run(tokens)` and a "decode" as `run(token, position)`. Both give the next
    token's logits, and their state is the KV cache. The options are the command line's.
    """
    from npucc.tools.workloads.capture import capture_named

    if not isinstance(model, str):
        raise Error(f"Name the model, as hf:ID or hf:FOLDER; this is a {type(model).__name__}.")
    chip = load_config(config, overrides)
    options = Options(
        batch=batch,
        seq=seq,
        dtype=dtype,
        phase=phase,
        context=context,
        weight_dtype=weight_dtype,
        chips=chips,
        topology=topology,
        algorithm=algorithm,
        weights=weights,
    )
    return capture_named(model, options, chip).compile(chip)


def simulate(
    program: Program,
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    what_if: bool = False,
    trace: PathLike | None = None,
    timeline: bool = False,
) -> Report:
    """Time a program, on the chip it was compiled for or on another of the same architecture.

    `what_if` and `trace` are the command line's. With `timeline`, the report's page shows what
    happens within layers too.
    """
    if not isinstance(program, Program):
        raise Error(
            f"simulate takes a program, not {type(program).__name__}. Get one from npucc.compile "
            "or npucc.load."
        )
    chip = load_config(program.binary.config if config is None else config, overrides)
    return time_program(
        program, chip, tracing=Tracing(trace, timeline=timeline), doubles_resources=what_if
    )


def colocate(
    scenario: PathLike | Mapping[str, Any],
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    weights: bool = True,
    trace: PathLike | None = None,
    timeline: bool = False,
) -> "ColocationReport":
    """Time several models on one chip, together and each alone.

    `scenario` is a file, an earlier report, or a dict, in which a tenant's `model` may be a
    `Program`. `config` and `overrides` change its chip. `weights=False` checks no values.
    `trace` and `timeline` are as in `simulate`, and show the shared run.
    """
    from npucc.tools.studies.colocation import running
    from npucc.tools.studies.colocation.scenario import load_scenario

    return running.colocate(
        load_scenario(scenario, config, overrides), weights, Tracing(trace, timeline=timeline)
    )


def load(path: PathLike) -> Program:
    """Open a `.npu` file."""
    return program_of(load_binary(path))
