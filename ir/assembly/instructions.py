"""An instruction is its mnemonic and its fields, each spelt by its type.

A new instruction or field needs nothing here. The few fields that read better in another way than
their type gives are named in `_spell_field` and `InstructionReader._field`.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.assembly.bodies import BodyReader, spell_body
from npucc.ir.assembly.syntax import Node, kind, spell_name
from npucc.ir.assembly.values import ValueReader, spell_enum, spell_literal
from npucc.ir.dtypes import DType
from npucc.ir.encoding import field_types

MNEMONICS = {each.__name__.lower(): each for each in isa.INSTRUCTIONS}

_QUEUE_COUNTERS = {spell_enum(queue): queue.counter for queue in isa.Queue}
# Fields that can be left out, beside those with a default in the ISA table.
_IMPLIED: dict[type, dict[str, Any]] = {
    isa.Transfer: {"gather": None},
    isa.Matmul: {"accumulate": Affine()},
    isa.Vector: {"accumulate": Affine(), "combiners": (), "inputs": (), "ramps": ()},
    isa.Set: {"right": Affine()},
    isa.Axis: {"start": Affine(), "step": 1},
}


@cache
def defaults(record: type) -> dict[str, Any]:
    own = {field.name: field.default for field in fields(record) if field.default is not MISSING}
    return own | next((v for base, v in _IMPLIED.items() if issubclass(record, base)), {})


def spell_fields(instruction: isa.Instruction, labels: Mapping[int, str]) -> list[str]:
    """Spell a command's fields by name, and a control instruction's in order up to its options."""
    record: type = type(instruction)
    options = {field.name for field in fields(record) if field.default is not MISSING}
    is_keyed, spelt = isinstance(instruction, isa.Command), []
    for name, field_type in field_types(record):
        value = getattr(instruction, name)
        is_keyed |= name in options
        if value == defaults(record).get(name, MISSING) or (name == "combiners" and not any(value)):
            is_keyed = True
            continue
        text = _spell_field(instruction, name, labels) or spell_value(field_type, value)
        spelt.append(f"{name}={text}" if is_keyed else text)
    return spelt


def _spell_field(instruction: isa.Instruction, name: str, labels: Mapping[int, str]) -> str | None:
    match instruction, name:
        case isa.Call(target), "target":
            return labels[target]
        case isa.Wait(counter=counter), "counter" if counter in isa.QUEUES_BY_COUNTER:
            return spell_enum(isa.QUEUES_BY_COUNTER[counter])
        case isa.Load(fill=fill, tile=tile), "fill":
            return spell_literal(fill, tile.dtype)
        case isa.Vector(body=body, inputs=inputs), "body":
            return f"{{{', '.join(spell_body(body, [each.dtype for each in inputs]))}}}"
    return None


def spell_value(field_type: Any, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Enum):
        return spell_enum(value)
    if isinstance(value, int | str | Affine):
        return str(value)
    if isinstance(value, tuple):
        return f"[{', '.join(spell_value(get_args(field_type)[0], item) for item in value)}]"
    if isinstance(value, isa.Operand):
        return (
            f"{spell_name(value.buffer)}:{value.dtype.value}{list(value.strides)} @ {value.address}"
        )
    record: type = type(value)
    parts = (spell_value(each, getattr(value, name)) for name, each in field_types(record))
    return f"({', '.join(parts)})"


class InstructionReader:
    def __init__(
        self, reader: ValueReader, labels: Mapping[str, int], layers: Mapping[str, int]
    ) -> None:
        self._reader, self._labels, self._layers = reader, labels, layers

    def read(self, statement: Node) -> isa.Instruction:
        mnemonic = statement.children[0].lower()
        if mnemonic not in MNEMONICS:
            raise self._reader.unknown(statement, "instruction", mnemonic, list(MNEMONICS))
        return self._record(MNEMONICS[mnemonic], statement)

    def _record(self, record: type, node: Node) -> Any:
        types = dict(field_types(record))
        given = self._reader.arguments(node, list(types))
        values = dict(defaults(record))
        for name, field_type in types.items():
            if name in given:
                values[name] = self._field(record, name, field_type, given[name], values)
            elif name == "combiners":
                values[name] = (None,) * len(values["outputs"])
            elif (record, name) == (isa.Axis, "limit") and not (end := _end(values)).terms:
                values[name] = self._reader.in_range(node, end).constant
            elif name not in values:
                raise self._reader.error(node, f"this {record.__name__.lower()} needs '{name}'")
        return record(**values)

    def _field(
        self, record: type, name: str, field_type: Any, node: Node, earlier: Mapping[str, Any]
    ) -> Any:
        reader = self._reader
        match record, name:
            case isa.Call, "target" if kind(node) == "NAME":
                if node not in self._labels:
                    raise reader.unknown(node, "label", str(node), list(self._labels))
                return self._labels[node]
            case isa.Wait, "counter":
                return reader.integer(node, _QUEUE_COUNTERS)
            case isa.Unit, "name":
                return reader.name(node)
            case isa.Layer, "number":
                return reader.integer(node, self._layers)
            case isa.Load, "fill":
                return reader.literal(node, earlier["tile"].dtype)
            case isa.Vector, "body":
                inputs = [each.dtype for each in earlier["inputs"]]
                return BodyReader(reader, inputs, len(earlier["ramps"])).read(node)
        return self._value(field_type, node)

    def _value(self, field_type: Any, node: Node) -> Any:
        reader = self._reader
        plain = {int: reader.integer, Affine: reader.affine, str: reader.register}
        if field_type in plain:
            return plain[field_type](node)  # type: ignore[operator]
        if field_type is bool:
            if node not in ("true", "false"):
                raise reader.error(node, "expected true or false")
            return node == "true"
        if get_origin(field_type) is UnionType:
            return None if node == "none" else self._value(get_args(field_type)[0], node)
        if get_origin(field_type) is tuple:
            return tuple(self._value(get_args(field_type)[0], item) for item in reader.items(node))
        if field_type is isa.Operand:
            return self._operand(node)
        if issubclass(field_type, Enum):
            return reader.enum(node, field_type)
        if kind(node) != "record":
            names = ", ".join(name for name, _ in field_types(field_type))
            raise reader.error(node, f"expected ({names})")
        return self._record(field_type, node)

    def _operand(self, node: Node) -> isa.Operand:
        reader = self._reader
        if kind(node) != "typed" or node.children[2] is None:
            raise reader.error(node, "expected an operand, as in label:f32[strides] @ address")
        label, dtype, strides, address = node.children
        return isa.Operand(
            reader.name(label),
            reader.affine(label if address is None else address),
            reader.enum(dtype, DType),
            tuple(map(reader.integer, reader.items(strides))),
        )


def _end(axis: Mapping[str, Any]) -> Affine:
    """Return the limit at which an axis has no padding at its end."""
    return axis["start"] + (axis["extent"] - 1) * axis["step"] + 1
