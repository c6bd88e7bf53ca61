"""The Python calls that run whole studies. Their keywords are the commands' options."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from npucc.configs.load import DEFAULT_PRESET, ConfigSource
from npucc.errors import Error
from npucc.files import PathLike, check_writable
from npucc.tools.api.keywords import takes_options
from npucc.tools.reports.report import Report
from npucc.tools.run.options import (
    LAYOUT_OPTIONS,
    NOT_PLANNED,
    Concern,
    Options,
    Training,
    option_names,
)
from npucc.tools.run.simulation_options import SimulationOptions, TimingOptions
from npucc.tools.run.system import load_chip
from npucc.tools.studies.serving.options import NOT_SERVED, Serving, ServingStudy

Kind = TypeVar("Kind", bound=Concern)
Overrides = Mapping[str, Any] | None
Vary = Mapping[str, Iterable[object]]
_OF_SWEEPS = option_names(Options, Serving, TimingOptions)


def _part(kind: type[Kind], settings: Mapping[str, Any]) -> Kind:
    return kind(**{name: settings[name] for name in option_names(kind) if name in settings})


def _names(models: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(models) if isinstance(models, list | tuple) else (models,)
    if not names or not all(isinstance(name, str) for name in names):
        raise Error("Name the model as on the command line, such as resnet18 or net.py:build.")
    return tuple(dict.fromkeys(map(str, names)))


@takes_options(option_names(Options, SimulationOptions))
def run(
    model: str,
    config: ConfigSource = DEFAULT_PRESET,
    overrides: Overrides = None,
    *,
    what_if: bool = False,
    check_hazards: bool = False,
    **settings: Any,
) -> Report:
    """Compile a model by its name, check its values and time it, as `npucc run` does."""
    from npucc.tools.studies.single_run import run_workload
    from npucc.tools.workloads.named import capture_named

    chip, options = load_chip(config, overrides, _part(Options, settings))
    workload = capture_named(_names([model])[0], options, chip)
    return run_workload(workload, chip, _part(SimulationOptions, settings), what_if, check_hazards)


@takes_options(
    option_names(
        *(Options, Serving, ServingStudy, TimingOptions),
        without=(*NOT_SERVED, *option_names(Training)),
    )
)
def serve(
    model: str, config: ConfigSource = DEFAULT_PRESET, overrides: Overrides = None, **settings: Any
) -> Report:
    """Serve a language model to a stream of requests, as `npucc serve` does."""
    from npucc.tools.studies.serving import study

    serving, options = _part(Serving, settings), _part(Options, settings)
    options = study.served_options(options, serving, options.weights)
    chip, options = load_chip(config, overrides, options)
    wanted, exact = _part(ServingStudy, settings), _part(TimingOptions, settings).exact
    return study.serve(_names([model])[0], chip, options, serving, wanted, exact)


def _sweep(models: Any, vary: Vary, config: Any, overrides: Overrides, settings: Any) -> Any:
    from npucc.tools.studies.sweep.grid import grid_of
    from npucc.tools.studies.sweep.plan import Sweep

    parts: Any = (_part(kind, settings) for kind in (Options, SimulationOptions, Serving))
    return Sweep.of(_names(models), grid_of(vary), config, overrides or {}, *parts)


def _pool_and_files(jobs: Any, scheduler: Any, json: Any, csv: Any, fresh: bool) -> Any:
    from npucc.tools.studies.sweep.pools import pool_of
    from npucc.tools.studies.sweep.saving import RowFiles

    for path in filter(None, (json, csv)):
        check_writable(path)
    # Further processes would import the caller's script again, so they must be asked for.
    pool = pool_of(1 if jobs is None and scheduler is None else jobs, scheduler)
    return pool, RowFiles(json and str(json), csv and str(csv), fresh)


@takes_options(_OF_SWEEPS)
def sweep(
    models: str | Sequence[str],
    vary: Vary,
    config: ConfigSource | None = None,
    overrides: Overrides = None,
    *,
    sample: int | None = None,
    reuse_binaries: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    json: PathLike | None = None,
    csv: PathLike | None = None,
    fresh: bool = False,
    **settings: Any,
) -> Report:
    """Time models on every combination of `vary`, such as {"array.rows=array.cols": [32, 64]}."""
    from npucc.tools.studies.sweep.running import run_sweep

    asked = _sweep(models, vary, config, overrides, settings).sampled(sample, reuse_binaries, False)
    pool, row_files = _pool_and_files(jobs, scheduler, json, csv, fresh)
    row_files.save(report := run_sweep(asked, pool, row_files))
    return report


@takes_options(_OF_SWEEPS)
def search(
    models: str | Sequence[str],
    vary: Vary,
    config: ConfigSource | None = None,
    overrides: Overrides = None,
    *,
    limit: Mapping[str, object] | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    weight: Mapping[str, float] | None = None,
    trials: int = 50,
    jobs: int | None = None,
    scheduler: str | None = None,
    json: PathLike | None = None,
    csv: PathLike | None = None,
    fresh: bool = False,
    **settings: Any,
) -> Report:
    """Find the best chip within a `limit`, such as {"area": 12, "power": "2.5W"}."""
    from npucc.tools.studies.search.goal import Goal
    from npucc.tools.studies.search.running import run_search

    asked = _sweep(models, vary, config, overrides, settings)
    goal = Goal.of(minimize, maximize, limit or {}, weight or {}, asked)
    pool, row_files = _pool_and_files(jobs, scheduler, json, csv, fresh)
    row_files.save(report := run_search(asked, goal, trials, pool, row_files))
    return report


@takes_options(
    option_names(Options, TimingOptions, without=("train", "weights", *LAYOUT_OPTIONS, "offload"))
)
def ddp(
    models: str | Sequence[str],
    config: ConfigSource = DEFAULT_PRESET,
    overrides: Overrides = None,
    *,
    machines: int | None = None,
    iterations: int = 10,
    jitter: float = 0,
    stragglers: float = 0,
    straggler_slowdown: float | None = None,
    spread: float = 0,
    **settings: Any,
) -> Report:
    """Time data-parallel training on more and more chips. The variations are in per cent."""
    from npucc.tools.studies.scaling.running import scaling_report
    from npucc.tools.studies.scaling.variation import DEFAULT_TOPOLOGY, Variation

    if settings.get("topology") is None and (settings.get("chips") is None or machines):
        settings["topology"] = DEFAULT_TOPOLOGY
    overrides = {**(overrides or {}), **({"topology.machines": machines} if machines else {})}
    options = _part(Options, settings | {"train": True, "weights": False})
    chip, options = load_chip(config, overrides, options)
    variation = Variation.of(jitter, stragglers, spread, straggler_slowdown)
    simulation = _part(SimulationOptions, settings)
    return scaling_report(_names(models), chip, options, variation, iterations, simulation)


@takes_options(option_names(Options, without=NOT_PLANNED))
def plan(
    model: str,
    config: ConfigSource = DEFAULT_PRESET,
    overrides: Overrides = None,
    *,
    global_batch: int | None = None,
    trials: int = 4,
    jobs: int | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> Report:
    """Rank the layouts of a model on `chips`, by simulating the most promising."""
    from npucc.tools.studies.planning import running

    (name,), (pool, _) = _names([model]), _pool_and_files(jobs, scheduler, None, None, False)
    chip, options = load_chip(config, overrides, _part(Options, settings))
    return running.plan(name, chip, options, global_batch, trials, pool)
