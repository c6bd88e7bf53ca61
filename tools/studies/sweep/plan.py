"""The points of a sweep."""

import hashlib
import json
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from npucc import files
from npucc.configs.documents import Document, dotted
from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.configs.validation import canonical_key, leaf_fields, normalise_keys
from npucc.errors import Error
from npucc.tools.run.cache import store
from npucc.tools.run.options import Options
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System, load_chip
from npucc.tools.workloads.spec import ModelKind, hub_source, kind_of_model

MAX_POINTS = 100_000
OPTION_KEYS = ("batch", "seq", "dtype")
_LARGEST_DRAM = {"dram.capacity": 2**48}  # each point's own is checked when it is timed
_FIELDS = {dotted(path): leaf for path, leaf in leaf_fields(Config)}
_OUT_OF_RANGE = ("greater_than", "less_than")


@dataclass(frozen=True)
class Sweep:
    """What was asked for."""

    models: tuple[str, ...]
    vary: Mapping[str, Sequence[str]]
    config: str
    overrides: Mapping[str, str]
    options: Options
    sample: int | None = None  # so many points of the grid, drawn by `options.seed`
    reuses_binaries: bool = False  # one for each architecture, and not one for each point
    simulation: SimulationOptions = field(default_factory=SimulationOptions)


@dataclass(frozen=True)
class Point:
    model: str
    values: Mapping[str, str]
    options: Options
    chip: Config | Error  # or why there is no such chip
    compiled_for: Config | Error
    id: str  # equal for points whose results are equal


def parse_vary(arguments: Iterable[str]) -> dict[str, list[str]]:
    """Return the values of repeated `--vary KEY=A,B,C` options."""
    vary: dict[str, list[str]] = {}
    for argument in arguments:
        typed, _, listed = argument.partition("=")
        key = canonical_key(typed)
        values = [value.strip() for value in listed.split(",") if value.strip()]
        if not key or not values:
            raise Error(f"--vary {argument}: expected KEY=A,B,C, such as array.rows=32,64,128.")
        if key in vary:
            raise Error(f"--vary {key} is given twice. List all its values in one.")
        try:
            vary[key] = list(dict.fromkeys(_checked(key, value) for value in values))
        except Error as error:
            raise Error(f"--vary {argument}: {str(error).removeprefix('--vary: ')}") from None
    return vary


def _checked(key: str, value: str) -> str:
    """Refuse a value that cannot be read. One that is out of range makes an infeasible point."""
    if key == "config":
        load_config(value)
    elif key == "dtype":
        Options(dtype=(value := value.lower()))
    elif key in OPTION_KEYS:
        if not (value.isascii() and value.isdigit() and int(value)):
            raise Error(f"'{value}' is not a whole number from 1 on.")
    else:
        normalise_keys(Config, Document({key: value}, "--vary"))
        if key not in _FIELDS and not key.startswith("array.rates."):
            raise Error(f"'{key}' is a section. Vary one of its keys.")
        leaf = _FIELDS.get(key)
        kind: Any = Annotated[leaf.annotation, None, *leaf.metadata] if leaf else float
        try:
            TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            if value.lower() != "null" and not problem["type"].startswith(_OUT_OF_RANGE):
                cause = problem["msg"].removeprefix("Value error, ")
                raise Error(f"'{value}' does not suit it: {cause[0].lower()}{cause[1:]}.") from None
    return value


def points_of(sweep: Sweep) -> list[Point]:
    """List the points model by model, with the last key changing fastest."""
    given = {*sweep.overrides, *(k for k in OPTION_KEYS if getattr(sweep.options, k) is not None)}
    if clashes := sorted(given & set(sweep.vary)):
        raise Error(f"{clashes[0]} is both set and varied. Leave one out.")

    @cache
    def load(
        name: str, overrides: tuple[tuple[str, object], ...]
    ) -> tuple[Config | Error, Options]:
        try:
            return load_chip(name, {**sweep.overrides, **dict(overrides)}, sweep.options)
        except Error as error:
            return error, sweep.options

    stamps = {model: _model_digest(model) for model in sweep.models}
    common = [
        store.code_digest(),
        _file_digest(sweep.options.mapping or ""),
        sweep.simulation.exact,
    ]
    points = []
    for values in _combinations(sweep):
        name = values.get("config", sweep.config)
        keys = {k: v for k, v in values.items() if k not in (*OPTION_KEYS, "config")}
        timed, options = load(name, tuple(keys.items()))
        target, options = timed, _options(options, values)
        if isinstance(timed, Config) and sweep.reuses_binaries:
            # The same binary whichever point comes first, so that no row depends on the others.
            shaping = {k: v for k, v in keys.items() if _shapes_code(k, timed)}
            plain, _ = load(name, tuple((shaping | _LARGEST_DRAM).items()))
            target = plain if isinstance(plain, Config) else timed
        chips = [c.to_dict() if isinstance(c, Config) else values for c in (timed, target)]
        for model in sweep.models:
            links = System.of(timed, options).to_options() if isinstance(timed, Config) else None
            identity = [
                *common,
                model,
                stamps[model],
                options.to_dict(),
                options.seed,
                chips,
                links,
            ]
            digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
            points.append(Point(model, values, options, timed, target, f"p{digest[:16]}"))
    if all(isinstance(point.chip, Error) for point in points):
        raise Error(f"No point of the sweep is a valid chip. The first: {points[0].chip}")
    return sorted(points, key=lambda point: sweep.models.index(point.model))


def _shapes_code(key: str, chip: Config) -> bool:
    """Say whether a binary is only for this key's value. It may hold a topology of the links."""
    return key in chip.architecture() or key.startswith(("array.rates", "links."))


def _options(base: Options, values: Mapping[str, str]) -> Options:
    numbers: dict[str, Any] = {key: int(values[key]) for key in ("batch", "seq") if key in values}
    return replace(base, weights=False, dtype=values.get("dtype", base.dtype), **numbers)


def _combinations(sweep: Sweep) -> Iterator[dict[str, str]]:
    total = math.prod(map(len, sweep.vary.values()))
    count = min(sweep.sample or total, total)
    if count * len(sweep.models) > MAX_POINTS:
        raise Error(
            f"The sweep has {count * len(sweep.models):,} points, and {MAX_POINTS:,} is the most. "
            "Vary fewer values, or draw some with --sample N."
        )
    # Drawn one by one, so that a larger sample holds a smaller one of the same seed.
    drawn, generator = (
        set(range(total) if count == total else ()),
        random.Random(sweep.options.seed),
    )
    while len(drawn) < count:
        drawn.add(generator.randrange(total))
    for number in sorted(drawn):
        values = {}
        for key, choices in reversed(list(sweep.vary.items())):
            number, choice = divmod(number, len(choices))
            values[key] = choices[choice]
        yield {key: values[key] for key in sweep.vary}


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
