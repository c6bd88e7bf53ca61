"""Instructions to bytes and back, by the field types of the ISA table.

An instruction is its opcode and then a record of its fields. Everything is a signed LEB128 number:
an enum is its position, and a record's fields, a tuple, an optional field or a string's UTF-8 comes
after its length. A record leaves out its last fields where they have their defaults. So a new
instruction, or a new last field with a default, changes no program that does not use it.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from itertools import islice
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine

_MAX_NUMBER_BYTES = 10


def encode(code: Sequence[isa.Instruction]) -> bytes:
    data = bytearray()
    for instruction in code:
        _put_number(data, isa.OPCODES[type(instruction)])
        _put(data, type(instruction), instruction)
    return bytes(data)


def decode(
    data: bytes, field_counts: Mapping[type, int] | None = None
) -> tuple[isa.Instruction, ...]:
    """Read the instructions in `data`, which still have to be verified.

    `field_counts` gives the length of each kind of record, for data that does not state it.
    """
    stream = iter(data)
    code: list[isa.Instruction] = []
    try:
        for opcode in islice(stream, isa.MAX_INSTRUCTIONS + 1):  # the verifier refuses so many
            if opcode >= len(isa.INSTRUCTIONS):
                raise _Unknown(f"the opcode {opcode}")
            code.append(_take(stream, isa.INSTRUCTIONS[opcode], field_counts))
    except _Unknown as unknown:
        raise Error(
            f"Instruction {len(code)} has {unknown}, which this npucc does not know. Upgrade "
            "npucc, or compile the model again."
        ) from None
    except (StopIteration, LookupError, TypeError, ValueError) as error:
        raise Error(f"Instruction {len(code)} cannot be decoded.") from error
    return tuple(code)


class _Unknown(Exception):
    """The data uses something that was appended to the instruction set later."""


@cache
def field_types(kind: type) -> tuple[tuple[str, Any], ...]:
    hints = get_type_hints(kind)
    return tuple((field.name, hints[field.name]) for field in dataclasses.fields(kind))


def _put(data: bytearray, kind: Any, value: Any) -> None:
    if kind is int or kind is bool:
        _put_number(data, int(value))
    elif kind is Affine:
        _put_number(data, value.constant)
        _put_number(data, len(value.terms))
        for register, coefficient in value.terms:
            _put_number(data, isa.register_number(register))
            _put_number(data, coefficient)
    elif kind is str:
        _put_number(data, len(value.encode()))
        data += value.encode()
    elif get_origin(kind) in (tuple, UnionType):
        items = value if get_origin(kind) is tuple else () if value is None else (value,)
        _put_number(data, len(items))
        for item in items:
            _put(data, get_args(kind)[0], item)
    elif issubclass(kind, Enum):
        _put_number(data, list(kind).index(value))
    else:
        fields = dataclasses.fields(kind)
        count = len(fields)
        while count and getattr(value, fields[count - 1].name) == fields[count - 1].default:
            count -= 1
        _put_number(data, count)
        for name, field_kind in field_types(kind)[:count]:
            _put(data, field_kind, getattr(value, name))


def _take(stream: Iterator[int], kind: Any, field_counts: Mapping[type, int] | None) -> Any:
    if kind is int or kind is bool:
        return kind(_take_number(stream))
    if kind is Affine:
        constant, count = _take_number(stream), _take_number(stream)
        terms = [
            (isa.register_name(_take_number(stream)), _take_number(stream)) for _ in range(count)
        ]
        return Affine(constant, tuple(terms))
    if kind is str:
        return bytes([next(stream) for _ in range(_take_number(stream))]).decode()
    if get_origin(kind) in (tuple, UnionType):
        count = _take_number(stream)
        items = [_take(stream, get_args(kind)[0], field_counts) for _ in range(count)]
        return tuple(items) if get_origin(kind) is tuple else items[0] if items else None
    if issubclass(kind, Enum):
        return dict(enumerate(kind))[_take_number(stream)]
    count = field_counts[kind] if field_counts else _take_number(stream)
    if not 0 <= count <= len(fields := field_types(kind)):
        raise _Unknown(f"a {kind.__name__} with {count} fields")
    return kind(**{name: _take(stream, each, field_counts) for name, each in fields[:count]})


def _put_number(data: bytearray, number: int) -> None:
    while not -64 <= number < 64:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    data.append(number & 0x7F)


def _take_number(stream: Iterator[int]) -> int:
    number = 0
    for shift in range(0, 7 * _MAX_NUMBER_BYTES, 7):
        byte = next(stream)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            number -= (byte & 0x40) << shift + 1
            if -(2**63) <= number < 2**63:
                return number
            break
    raise ValueError("a number needs more than 64 bits")
