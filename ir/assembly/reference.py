"""The ISA page, made from the ISA table: `python -m npucc.ir.assembly.reference docs/isa.md`."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from enum import Enum
from types import UnionType
from typing import Any, get_args, get_origin

from npucc import files
from npucc.ir import encoding, isa, scalar
from npucc.ir.affine import Affine
from npucc.ir.assembly.instructions import defaults, spell_value
from npucc.ir.assembly.values import spell_enum
from npucc.ir.encoding import field_types

_PLAIN_TYPES = {int: "integer", bool: "boolean", str: "name", Affine: "Affine", scalar.Body: "Body"}


def page() -> str:
    parts = _parts(isa.INSTRUCTIONS)
    blocks = [
        "# The instruction set",
        "<!-- Made by `python -m npucc.ir.assembly.reference docs/isa.md`. Edit ir/isa.py. -->",
        _doc(isa).partition("\n\n")[2],
        "[assembly.md](assembly.md) gives the syntax, and [timing.md](timing.md) the costs.",
        "## Limits",
        _table(("Limit", "Value"), _limits()),
        "## Instructions",
        _table(("Opcode", "Instruction", "Queue"), map(_summary, isa.INSTRUCTIONS)),
        _doc(isa.Transfer),
        *(block for each in isa.INSTRUCTIONS for block in _record(each, each.__name__.upper())),
        "## Field types",
        *(block for each in parts if is_dataclass(each) for block in _record(each, each.__name__)),
        "### Enumerations",
        _table(
            ("Type", "Values, in order", "Meaning"),
            (_enumeration(each) for each in parts if issubclass(each, Enum)),
        ),
        "## Scalar operations",
        "A Body is straight-line code over these. The cost is a key of the chip's `vector.costs`.",
        _table(("Operation", "Arguments", "Cost", "Note"), _operations()),
        "## Encoding",
        _doc(encoding).partition("\n\n")[2],
        "An Affine is its constant, its number of terms, and each term's register and coefficient. "
        "A Body is its steps (operation, type, arguments, literal) and its results. A literal of a "
        "float type is the number's float64 bits.",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _doc(subject: Any) -> str:
    return inspect.cleandoc(subject.__doc__ or "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _comment(source: str, start: str) -> str:
    """Return the remark at the end of the line that starts so."""
    found = re.search(rf"^ *{re.escape(start)}.*  # (.*)$", source, re.MULTILINE)
    return found[1] if found else ""


def _limits() -> Iterator[tuple[str, int]]:
    yield "Registers, of 64 bits, all 0 at the start but r0 and the arguments", isa.REGISTER_COUNT
    yield "Counters", isa.COUNTER_COUNT
    yield "Lag of a WAIT", isa.MAX_LAG
    yield "Axes of a transfer, loops of a MATMUL or VECTOR, ramps", isa.MAX_LOOPS
    yield "Operands of one instruction", isa.MAX_OPERANDS
    yield "Loops and calls open at once", isa.MAX_NESTING


def _summary(instruction: Any) -> tuple[object, ...]:
    name, queue = instruction.__name__, getattr(instruction, "queue", None)
    queue = isa.Queue.VECTOR if instruction is isa.Vector else queue
    unit = spell_enum(queue) if isinstance(queue, isa.Queue) else "none: the sequencer runs it"
    return isa.OPCODES[instruction], f"[{name.upper()}](#{name.lower()})", unit


def _record(record: Any, title: str) -> list[str]:
    bases: list[Any] = [base for base in record.__mro__ if is_dataclass(base)]
    source = "".join(map(inspect.getsource, bases))
    optional = defaults(record)
    rows = [
        (
            f"`{name}`",
            _type_name(each),
            f"`{spell_value(each, optional[name])}`" if name in optional else "",
            _comment(source, f"{name}:"),
        )
        for name, each in field_types(record)
    ]
    fields = _table(("Field", "Type", "If left out", "Note"), rows) if rows else ""
    return [f"### {title}", _doc(record), fields]


def _type_name(field_type: Any) -> str:
    if get_origin(field_type) is tuple:
        return f"list of {_type_name(get_args(field_type)[0])}"
    if get_origin(field_type) is UnionType:
        return f"{_type_name(get_args(field_type)[0])} or none"
    return _PLAIN_TYPES.get(field_type) or field_type.__name__


def _parts(records: Iterable[type]) -> list[type]:
    """Return the records and enumerations that these are made of."""
    found: dict[type, None] = {}
    for record in records:
        for _, each in field_types(record):
            while get_args(each):
                each = get_args(each)[0]
            if each not in _PLAIN_TYPES:
                records_inside: list[Any] = [each] if is_dataclass(each) else []
                found |= dict.fromkeys([each, *_parts(records_inside)])
    return list(found)


def _enumeration(choices: Any) -> tuple[str, ...]:
    meaning = re.sub(r" Binaries store.*| Only append\.", "", " ".join(_doc(choices).split()))
    return choices.__name__, ", ".join(f"`{spell_enum(member)}`" for member in choices), meaning


def _operations() -> Iterator[tuple[object, ...]]:
    source = inspect.getsource(scalar)
    for name, operation in scalar.OPERATIONS.items():
        yield f"`{name}`", operation.arity, operation.cost, _comment(source, f'"{name}":')


if __name__ == "__main__":
    files.write_text(sys.argv[1], page())
