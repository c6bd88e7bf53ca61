"""What writing and reading both know about the IR's records."""

import dataclasses
import struct
from collections.abc import Mapping
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.graph import Lookup, Port
from npucc.ir.manifest import Layer
from npucc.ir.schedule import Nest, Schedule
from npucc.ir.tile import For
from npucc.ir.view import View

OWN_RESULT = "out"  # how an op names the value that it defines
NAMED_NUMBERS = tuple[tuple[str, int], ...]  # spelled (m = 8, n = 4)
REQUIRED = object()

# The fields that are written first, without their names.
POSITIONAL: dict[type, tuple[str, ...]] = {
    Port: ("name",),
    Lookup: ("indices",),
    Nest: ("loops",),
    Layer: ("name",),
    For: ("start", "stop"),
    isa.Axis: ("extent",),
    isa.Gather: ("indices",),
    isa.Ramp: ("start",),
    isa.Load: ("tile", "tensor"),
    isa.Store: ("tensor", "tile"),
    isa.Matmul: ("result", "lhs", "rhs"),
    isa.Set: ("left", "right"),
    isa.Signal: ("queue",),
    isa.Wait: ("queue",),
}

# What the text may leave out, beyond the defaults of the classes.
_IMPLIED: dict[tuple[type, str], Any] = {
    (View, "offset"): 0,
    (Schedule, "tiles"): (),
    (Schedule, "nests"): (),
    (For, "step"): 1,
    (isa.Axis, "start"): Affine(),
    (isa.Axis, "step"): 1,
    (isa.Load, "gather"): None,
    (isa.Store, "gather"): None,
    (isa.Matmul, "accumulate"): Affine(),
    (isa.Vector, "accumulate"): Affine(),
}


class Field(NamedTuple):
    hint: Any
    default: Any


def is_record(kind: Any) -> bool:
    is_class = isinstance(kind, type)
    return is_class and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel))


@cache
def record_fields(kind: Any) -> Mapping[str, Field]:
    hints = get_type_hints(kind)  # without pydantic's constraints
    if issubclass(kind, BaseModel):
        return {
            name: Field(hints[name], REQUIRED if field.is_required() else field.default)
            for name, field in kind.model_fields.items()
        }
    return {
        field.name: Field(hints[field.name], _IMPLIED.get((kind, field.name), _default(field)))
        for field in dataclasses.fields(kind)
        if field.compare  # the others hold data, which the text does not
    }


def _default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def without_none(hint: Any) -> Any:
    """Return X for the hint `X | None`."""
    if get_origin(hint) not in (UnionType, Union):
        return hint
    return next(each for each in get_args(hint) if each is not NoneType)


def keyword(member: Enum) -> str:
    return member.value if isinstance(member.value, str) else member.name.lower()


def float_of(literal: int) -> float:
    return struct.unpack("<d", struct.pack("<q", literal))[0]
