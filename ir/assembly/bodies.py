"""A VECTOR's scalar program, as in `{sum=add(input(0), input(1)), mul(sum, sum)}`.

Steps are numbered in the order in which their text ends. A type is written only where it is not
the obvious one.
"""

from collections import Counter
from collections.abc import Sequence

from npucc.ir import scalar
from npucc.ir.assembly.syntax import Node, kind
from npucc.ir.assembly.values import ValueReader, spell_literal
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Body, Step

_INLINED_WIDTH = 48


def _obvious_dtype(
    operation: str,
    arguments: Sequence[int],
    literal: int,
    steps: Sequence[Step],
    inputs: Sequence[DType],
) -> DType | None:
    if operation == "input":
        return inputs[literal]
    if operation == "index":
        return DType.I64
    if operation in ("constant", "cast") or not arguments:
        return None
    return scalar.result_type(operation, steps[arguments[-1]].dtype)


def spell_body(body: Body, inputs: Sequence[DType]) -> list[str]:
    """Return the entries between the braces."""
    uses = Counter([*(a for step in body.steps for a in step.arguments), *body.results])
    entries: list[str] = []
    pending: dict[int, str] = {}  # steps that may still go inside their only user

    def name_pending() -> None:
        entries.extend(f"v{position}={text}" for position, text in pending.items())
        pending.clear()

    def spell_all(positions: Sequence[int]) -> list[str]:
        wanted = [position for position in positions if position in pending]
        if wanted != list(pending)[len(pending) - len(wanted) :]:
            name_pending()
        return [pending.pop(position, f"v{position}") for position in positions]

    for position, step in enumerate(body.steps):
        obvious = _obvious_dtype(step.operation, step.arguments, step.literal, body.steps, inputs)
        if step.operation == "constant":
            text = spell_literal(step.literal, step.dtype)
            obvious = None if "(" in text else DType.F32 if step.dtype.is_float else DType.I64
        else:
            text = f"{step.operation}({', '.join(spell_all(step.arguments)) or step.literal})"
        pending[position] = text if step.dtype is obvious else f"{text}:{step.dtype.value}"
        if uses[position] != 1 or len(text) > _INLINED_WIDTH:
            name_pending()
    results = spell_all(body.results)
    return entries + results


class BodyReader:
    def __init__(self, reader: ValueReader, inputs: Sequence[DType], ramp_count: int) -> None:
        self._reader, self._inputs, self._ramp_count = reader, inputs, ramp_count
        self._steps: list[Step] = []
        self._names: dict[str, int] = {}

    def read(self, node: Node) -> Body:
        results = []
        for entry in node.children[1:] if kind(node) == "braces" else [node]:
            if kind(entry) != "keyed":
                results.append(self._value(entry))
                continue
            name, value = entry.children
            if self._reader.name(name) in self._names:
                raise self._reader.error(name, f"'{name}' is defined twice")
            self._names[self._reader.name(name)] = self._value(value)
        return Body(tuple(self._steps), tuple(results))

    def _value(self, node: Node) -> int:
        reader, dtype = self._reader, None
        if kind(node) == "typed" and node.children[2:] == [None, None]:
            node, dtype = node.children[0], reader.enum(node.children[1], DType)
        if kind(node) == "NAME" and node in self._names:
            if dtype:
                raise reader.error(node, f"to change a type, write cast({node}):{dtype.value}")
            return self._names[node]
        if kind(node) == "call" and node.children[0] != "bits":
            step = self._operation(node, dtype)
        elif kind(node) == "NAME" and reader.number(node) is None and node not in reader.symbols:
            raise reader.unknown(node, "value", str(node), list(self._names))
        else:
            dtype = dtype or (DType.F32 if isinstance(reader.number(node), float) else DType.I64)
            step = Step("constant", dtype, literal=reader.literal(node, dtype))
        self._steps.append(step)
        return len(self._steps) - 1

    def _operation(self, node: Node, dtype: DType | None) -> Step:
        reader, (name, record) = self._reader, node.children
        name, literal, arguments = str(name), 0, ()
        if name not in scalar.OPERATIONS or name == "constant":
            choices = [each for each in scalar.OPERATIONS if each != "constant"]
            raise reader.unknown(node, "scalar operation", name, choices)
        if name in ("input", "index"):
            literal = reader.integer(reader.only_argument(node))
            if not 0 <= literal < (len(self._inputs) if name == "input" else self._ramp_count):
                raise reader.error(node, f"there is no {name} {literal}")
        elif len(record.children) - 1 != (arity := scalar.OPERATIONS[name].arity):
            raise reader.error(node, f"'{name}' takes {arity} argument{'s' * (arity > 1)}")
        else:
            arguments = tuple(map(self._value, record.children[1:]))  # type: ignore[assignment]
        dtype = dtype or _obvious_dtype(name, arguments, literal, self._steps, self._inputs)
        if dtype is None:
            raise reader.error(node, f"'{name}' needs a type, as in {name}(x):f32")
        step = Step(name, dtype, arguments, literal)
        self._check_alone(node, step)
        return step

    def _check_alone(self, node: Node, step: Step) -> None:
        """Verify one step, with constants for its arguments, so that the error can point at it."""
        stand_ins = [Step("constant", self._steps[each].dtype) for each in step.arguments]
        alone = Step(step.operation, step.dtype, tuple(range(len(stand_ins))), step.literal)
        body = Body((*stand_ins, alone), ())
        for cause in scalar.body_faults(body, self._inputs, self._ramp_count):
            raise self._reader.error(node, cause)
