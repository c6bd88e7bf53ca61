"""The points of a sweep."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from npucc import files
from npucc.configs.load import DEFAULT_PRESET, ConfigSource
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.run.cache import store
from npucc.tools.run.options import Options, flag_of
from npucc.tools.run.plugins.loading import Source
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System, load_chip
from npucc.tools.studies.serving.options import NOT_SERVED, Serving
from npucc.tools.studies.serving.study import served_options
from npucc.tools.studies.sweep.grid import OPTION_KEYS, SERVING_KEYS, Grid, Position, option_value
from npucc.tools.workloads.spec import ModelKind, hub_source, kind_of_model

MAX_POINTS = 100_000
_NOT_OF_THE_CHIP = frozenset((*OPTION_KEYS, *SERVING_KEYS, "config"))
_LARGEST_DRAM = {"dram.capacity": 2**48}  # each point's own is checked when it is timed


@dataclass(frozen=True)
class Sweep:
    """What was asked for."""

    models: tuple[str, ...]
    grid: Grid
    config: ConfigSource
    overrides: Mapping[str, Any]
    options: Options
    sample: int | None = None  # so many points of the grid, drawn by `options.seed`
    reuses_binaries: bool = False  # one for each architecture, and not one for each point
    simulation: SimulationOptions = field(default_factory=SimulationOptions)
    serving: Serving | None = None  # if each point serves a load, and is not one launch

    @staticmethod
    def of(
        models: Sequence[str],
        grid: Grid,
        config: ConfigSource | None,
        overrides: Mapping[str, Any],
        options: Options,
        simulation: SimulationOptions,
        serving: Serving,
    ) -> "Sweep":
        if config is not None and "config" in grid.vary:
            raise Error("The config is both given and varied. Leave one out.")
        if not all(isinstance(each, Source) for each in options.plugin):
            raise Error("A sweep hands its plugins to other processes. Give each as a file.")
        chip, names = DEFAULT_PRESET if config is None else config, tuple(dict.fromkeys(models))
        sweep = Sweep(names, grid, chip, overrides, options, simulation=simulation)
        if serving == Serving() and grid.vary.keys().isdisjoint(SERVING_KEYS):
            return sweep
        for name in (*NOT_SERVED, "train"):
            if getattr(options, name) or name in grid.vary:
                raise Error(f"The scheduler of serving decides {flag_of(name)}. Leave it out.")
        return replace(sweep, serving=serving)

    def sampled(self, sample: int | None, reuse_binaries: bool, recompile: bool) -> "Sweep":
        if recompile and reuse_binaries:
            raise Error("--recompile and --reuse-binaries are opposites. Leave one out.")
        if reuse_binaries and self.serving:
            raise Error("Serving fits its cache to each chip. Leave --reuse-binaries out.")
        if sample is not None and (type(sample) is not int or sample < 1):
            raise Error(f"--sample must be a whole number from 1 on, not {sample!r}.")
        return replace(self, sample=sample, reuses_binaries=reuse_binaries)


@dataclass(frozen=True)
class Point:
    model: str
    values: Mapping[str, str]
    options: Options
    chip: Config | Error  # or why there is no such chip
    compiled_for: Config | Error
    id: str  # equal for points whose results are equal
    serving: Serving | None = None


class Planner:
    """Makes the points at positions of a sweep's grid."""

    def __init__(self, sweep: Sweep) -> None:
        options = sweep.options
        given = {*sweep.overrides, *(k for k in OPTION_KEYS if getattr(options, k) is not None)}
        if serving := sweep.serving:
            given |= {k for k in SERVING_KEYS if getattr(serving, k) != getattr(Serving, k)}
        if clashes := sorted(given & set(sweep.grid.vary)):
            raise Error(f"{clashes[0]} is both set and varied. Leave one out.")
        self._sweep, self._load = sweep, cache(self._load_chip)
        self._stamps = {model: _model_digest(model) for model in sweep.models}
        self._common = [
            store.code_digest(),
            _file_digest(options.mapping or ""),
            _file_digest(options.formats or ""),
            sweep.simulation.exact,
            serving and _file_digest(serving.requests or ""),
        ]

    def chip_at(self, position: Position) -> Config | Error:
        values = self._sweep.grid.values_at(position)
        return self._load(values.get("config"), tuple(_config_keys(values).items()))[0]

    def points_at(self, position: Position) -> list[Point]:
        """Give a point for each model."""
        values = self._sweep.grid.values_at(position)
        name, keys = values.get("config"), _config_keys(values)
        timed, options = self._load(name, tuple(keys.items()))
        target, options = timed, replace(options, weights=False, **_typed(values, OPTION_KEYS))
        if serving := self._sweep.serving:
            serving = replace(serving, **_typed(values, SERVING_KEYS))
            options = served_options(options, serving)
        if isinstance(timed, Config) and self._sweep.reuses_binaries:
            # The same binary whichever point comes first, so that no row depends on the others.
            shaping = {k: v for k, v in keys.items() if _shapes_code(k, timed)}
            plain, _ = self._load(name, tuple((shaping | _LARGEST_DRAM).items()))
            target = plain if isinstance(plain, Config) else timed
        chips = [c.to_dict() if isinstance(c, Config) else values for c in (timed, target)]
        links = System.of(timed, options).to_options() if isinstance(timed, Config) else None
        points = []
        for model, stamp in self._stamps.items():
            identity = [*self._common, model, stamp, options.to_dict(), options.seed, chips, links]
            identity += [serving.to_dict()] if serving else []
            digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
            points.append(Point(model, values, options, timed, target, f"p{digest[:16]}", serving))
        return points

    def _load_chip(
        self, name: str | None, overrides: tuple[tuple[str, object], ...]
    ) -> tuple[Config | Error, Options]:
        sweep = self._sweep
        try:
            return load_chip(
                name or sweep.config, {**sweep.overrides, **dict(overrides)}, sweep.options
            )
        except Error as error:
            return error, sweep.options


def points_of(sweep: Sweep) -> list[Point]:
    """List the points model by model, with the last key changing fastest."""
    planner, count = Planner(sweep), min(sweep.sample or sweep.grid.size, sweep.grid.size)
    if count * len(sweep.models) > MAX_POINTS:
        raise Error(
            f"The sweep has {count * len(sweep.models):,} points, and {MAX_POINTS:,} is the most. "
            "Vary fewer values, or draw some with --sample N."
        )
    positions = sweep.grid.sample(count, sweep.options.seed)
    points = [point for position in positions for point in planner.points_at(position)]
    if all(isinstance(point.chip, Error) for point in points):
        raise Error(f"No point of the sweep is a valid chip. The first: {points[0].chip}")
    return sorted(points, key=lambda point: sweep.models.index(point.model))


def _config_keys(values: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if key not in _NOT_OF_THE_CHIP}


def _shapes_code(key: str, chip: Config) -> bool:
    """Say whether a binary is only for this key's value. It may hold a topology of the links."""
    return key in chip.architecture() or key.startswith(("array.rates", "links."))


def _typed(values: Mapping[str, str], keys: Sequence[str]) -> dict[str, Any]:
    return {key: option_value(key, values[key]) for key in keys if key in values}


def _model_digest(model: str) -> str:
    """Hash the model's own file, so that its rows are not kept once that has changed."""
    if kind_of_model(model) is ModelKind.HUB:
        return _file_digest(os.path.join(hub_source(model), "config.json"))
    return _file_digest(model.rpartition(":")[0] or model)


def _file_digest(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with files.os_errors("read", path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
