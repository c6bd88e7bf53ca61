"""The keys that a sweep or a search varies, and their values."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from npucc.configs.documents import Document, dotted
from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.configs.units import BANDWIDTH, DURATION, ENERGY, FREQUENCY, POWER, SIZE
from npucc.configs.validation import canonical_key, leaf_fields, normalise_keys
from npucc.errors import Error
from npucc.tools.run.options import Options, option_names
from npucc.tools.studies.serving.options import Deployment, Load, Scheduling, Serving

OPTION_KEYS = ("batch", "seq", "dtype", "weight_dtype", "kv_dtype", "sparsity")
SERVING_KEYS = option_names(Load, Scheduling, Deployment, without=("requests",))
_HINTS = get_type_hints(Options) | get_type_hints(Serving)
_FIELDS = {dotted(path): leaf for path, leaf in leaf_fields(Config)}
_OUT_OF_RANGE = ("greater_than", "less_than")

Position = tuple[int, ...]  # the number of a value on each axis


@dataclass(frozen=True)
class GridAxis:
    keys: tuple[str, ...]  # several are linked: they take the same value
    values: tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    axes: tuple[GridAxis, ...]

    @property
    def vary(self) -> dict[str, list[str]]:
        return {key: list(axis.values) for axis in self.axes for key in axis.keys}

    @property
    def linked(self) -> list[list[str]]:
        return [list(axis.keys) for axis in self.axes if len(axis.keys) > 1]

    @property
    def size(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes)

    def values_at(self, position: Position) -> dict[str, str]:
        pairs = zip(self.axes, position, strict=True)
        return {key: axis.values[number] for axis, number in pairs for key in axis.keys}

    def sample(self, count: int, seed: int) -> Iterator[Position]:
        """Draw `count` positions, and give them with the last axis changing fastest."""
        # They are drawn one by one, so that a larger sample holds a smaller one of the same seed.
        drawn, generator = set(range(count) if count == self.size else ()), random.Random(seed)
        while len(drawn) < count:
            drawn.add(generator.randrange(self.size))
        for number in sorted(drawn):
            position = []
            for axis in reversed(self.axes):
                number, choice = divmod(number, len(axis.values))
                position.append(choice)
            yield tuple(reversed(position))


def parse_vary(arguments: Iterable[str]) -> Grid:
    """Read repeated `--vary KEY=A,B,C` options, in which `KEY=KEY=A,B,C` links two keys."""
    listed = (argument.rpartition("=") for argument in arguments)
    return _grid((keys + sign + values, keys, values.split(",")) for keys, sign, values in listed)


def grid_of(vary: Mapping[str, Iterable[object]]) -> Grid:
    """Read the `vary` of a Python call, whose keys are spelt as on the command line."""
    if not isinstance(vary, Mapping) or not vary:
        raise Error('vary must give the values of a key, such as {"array.rows": [32, 64]}.')
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise Error(f"vary: the values of {key} must be a list, not {values!r}.")
    return _grid(
        (str(keys), str(keys), ["null" if value is None else str(value) for value in values])
        for keys, values in vary.items()
    )


def _grid(arguments: Iterable[tuple[str, str, Sequence[str]]]) -> Grid:
    axes, seen = [], set()
    for argument, typed, listed in arguments:
        keys = tuple(map(canonical_key, typed.split("=")))
        values = [value.strip() for value in listed if value.strip()]
        if not all(keys) or not values:
            raise Error(f"--vary {argument}: expected KEY=A,B,C, such as array.rows=32,64,128.")
        if canonical_key(values[0]) in _FIELDS and "." in values[0]:
            raise Error(
                f"--vary {argument}: to link two keys, give their values once, as in "
                f"--vary {values[0]}={typed}=A,B,C."
            )
        for key in keys:
            if key in seen:
                raise Error(f"--vary {key} is given twice. List all its values in one.")
            seen.add(key)
            try:
                values = list(dict.fromkeys(_checked(key, value) for value in values))
            except Error as error:
                cause = str(error).removeprefix("--vary: ")
                raise Error(f"--vary {argument}: {cause}") from None
        axes.append(GridAxis(keys, tuple(values)))
    return Grid(tuple(axes))


def _checked(key: str, value: str) -> str:
    """Refuse a value that cannot be read. One that is out of range makes an infeasible point."""
    if key == "config":
        load_config(value)
    elif key in SERVING_KEYS:
        option_value(key, value)
    elif key in OPTION_KEYS:
        Options(**{key: option_value(key, value := value.lower())})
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


def option_value(key: str, text: str) -> Any:
    """Read a varied value of an option."""
    try:
        return TypeAdapter(_HINTS[key]).validate_python(None if text in ("null", "none") else text)
    except ValidationError:
        raise Error(f"'{text}' does not suit it.") from None


def magnitude(value: object) -> float | None:
    """Give the size of a varied value that is a number or a quantity."""
    for dimension in (FREQUENCY, SIZE, BANDWIDTH, DURATION, ENERGY, POWER):
        with suppress(ValueError):
            return dimension.parse(value)
    return None
