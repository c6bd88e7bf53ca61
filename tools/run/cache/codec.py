"""Turns npucc's immutable values into JSON and back. Reading runs no code that the data names.

The data is a list of nodes, each a JSON scalar or a list of a kind and the positions of its parts.
Equal parts are one node, so equal values give equal data, and a model's equal layers cost little.
"""

import base64
import dataclasses
import json
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from pydantic import BaseModel

from npucc.ir.dtypes import DType

_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, frozenset)}
_SCALARS = frozenset((type(None), bool, int, float, str))


@dataclasses.dataclass(frozen=True, eq=False)
class KnownArray:
    """A lazy array whose elements are there already."""

    dtype: DType
    shape: tuple[int, ...]
    base64_text: str

    @staticmethod
    def of(array: np.ndarray, dtype: DType) -> "KnownArray":
        data = np.asarray(array, dtype.numpy).tobytes()
        return KnownArray(dtype, np.shape(array), base64.b64encode(data).decode())

    def __call__(self) -> np.ndarray:
        data = base64.b64decode(self.base64_text)
        return np.frombuffer(data, self.dtype.numpy).reshape(self.shape).copy()


def encode(value: object) -> bytes:
    encoder = _Encoder()
    encoder.position(value)
    return json.dumps(encoder.nodes, separators=(",", ":")).encode()


def decode(data: bytes) -> Any:
    values: list[Any] = []
    for node in json.loads(data):
        if type(node) is list:
            node = _maker(values[node[0]])([values[position] for position in node[1:]])
        values.append(node)
    return values[-1]


def decode_or_none(data: bytes | None) -> Any:
    """Decode what a cache held. Data that no `encode` wrote counts as missing."""
    try:
        return data and decode(data)
    except Exception:  # a record's own checks may raise anything
        return None


class _Encoder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self._by_content: dict[Any, int] = {}
        self._by_identity: dict[int, tuple[int, object]] = {}  # the value keeps its id taken

    def position(self, value: Any) -> int:
        if known := self._by_identity.get(id(value)):
            return known[0]
        kind: Any = type(value)
        if kind is not str and isinstance(value, str) and not isinstance(value, Enum):
            return self.position(str(value))  # such as a parser's token
        if kind in _SCALARS or isinstance(value, np.generic):
            node = value if kind in _SCALARS else value.item()
            key: Any = repr(node)  # which tells 1 from True, and 0.0 from -0.0
        else:
            name, parts = _taker(kind)
            node = key = (self.position(name), *map(self.position, parts(value)))
        if (position := self._by_content.setdefault(key, len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        self._by_identity[id(value)] = position, value
        return position


@cache
def _taker(kind: type) -> tuple[str, Callable[[Any], Iterable[Any]]]:
    """Return a kind's name, and what takes a value of it apart."""
    if issubclass(kind, Enum):
        return _name(kind), lambda value: (value.name,)
    if issubclass(kind, BaseModel):
        return _name(kind), lambda value: (value.model_dump_json(by_alias=True),)
    if issubclass(kind, dict):
        return _name(kind), lambda value: (part for item in value.items() for part in item)
    if issubclass(kind, frozenset):
        return _name(kind), lambda value: sorted(value, key=repr)
    if issubclass(kind, tuple | list):
        return _name(kind), iter
    names = _field_names(kind)
    return _name(kind), lambda value: [getattr(value, name) for name in names]


def _name(kind: type) -> str:
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}:{kind.__name__}"


def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)


@cache
def _maker(name: str) -> Callable[[list[Any]], Any]:
    """Find what builds a value from its parts: only containers and npucc's own records can."""
    if name == "dict":
        return lambda parts: dict(zip(parts[::2], parts[1::2], strict=True))
    if name in _CONTAINERS:
        return _CONTAINERS[name]
    module, _, kind_name = name.partition(":")
    if not module.startswith("npucc.") or "__main__" in module:
        raise ValueError(f"{name} is no record of npucc's")
    kind = getattr(import_module(module), kind_name)
    if kind.__module__ != module:
        raise ValueError(f"{name} is no record of npucc's")
    if issubclass(kind, Enum):
        return lambda parts: kind[parts[0]]
    if issubclass(kind, BaseModel):
        return lambda parts: kind.model_validate_json(parts[0])
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make
    names = _field_names(kind)
    if any(field.kw_only for field in dataclasses.fields(kind)):
        return lambda parts: kind(**dict(zip(names, parts, strict=True)))
    return lambda parts: kind(*parts)
