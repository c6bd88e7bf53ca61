"""Scalar bodies, as generic ops and vector instructions both have them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from npucc.ir.dtypes import DType
from npucc.ir.scalar import OPERATIONS, Body, Step
from npucc.ir.text.reading import Reader, Scalar, check_shape, finish, member, take
from npucc.ir.text.syntax import Atom, Group, Misread, Name, Op
from npucc.ir.text.writing import Writer, literal_term


@dataclass(frozen=True)
class Feed:
    """A list that the steps of one kind take from: inputs, or functions of the loops.

    If each item is taken once and in order, it is written in its step. Otherwise the op lists the
    items under `key`, and steps give their numbers.
    """

    operation: str
    spelled: str  # the op of a step that holds its item
    key: str
    hint: Any


def input_feed(hint: type) -> Feed:
    return Feed("input", "read", "inputs", hint)


def index_feed(key: str, hint: type) -> Feed:
    return Feed("index", "position", key, hint)


def write_body(
    op: Op, owner: Any, feeds: Sequence[Feed], writer: Writer, taken: Collection[str]
) -> None:
    """Give `op` the body of `owner`, naming its steps unlike everything in `taken`."""
    steps, prefix = owner.body.steps, ""
    while any(f"{prefix}{position}" in taken for position in range(len(steps))):
        prefix += "_"
    inline = {}
    for feed in feeds:
        items = getattr(owner, feed.key)
        if [s.literal for s in steps if s.operation == feed.operation] == list(range(len(items))):
            inline[feed.operation] = feed
        else:
            op.arguments.named[feed.key] = writer.term(items)

    def named(positions: Sequence[int]) -> Group:
        return Group("", [Atom.of(f"%{prefix}{position}") for position in positions])

    op.body = []
    for position, step in enumerate(steps):
        name, arguments = step.operation, named(step.arguments)
        if holder := inline.get(name):
            name = holder.spelled
            arguments.items.append(writer.term(getattr(owner, holder.key)[step.literal]))
        elif name == "constant":
            arguments.items.append(literal_term(step.literal, step.dtype))
        elif name in ("input", "index"):
            arguments.items.append(Atom.of(step.literal))
        elif step.literal:
            arguments.named["literal"] = Atom.of(step.literal)
        result = Name(f"%{prefix}{position}", step.dtype.value)
        op.body.append(Op(name, arguments, [result], subject=step))
    op.body.append(Op("yield", named(owner.body.results)))


def read_body(op: Op, feeds: Sequence[Feed], reader: Reader) -> dict[str, Any]:
    """Return the `body` field of the op's record, and the field of each feed."""
    *inner, last = op.body or [op]
    if last.name != "yield":
        raise Misread(last.offset, f"the body of npu.{op.name} must end with npu.yield")
    items = {
        feed.key: list(reader.option(op.arguments, feed.key, tuple[feed.hint, ...], ()))  # type: ignore[name-defined]
        for feed in feeds
    }
    holders = {feed.spelled: feed for feed in feeds}

    def scalars(group: Group) -> tuple[int, ...]:
        return tuple(int(reader.use(take(group, ""), Scalar)) for _ in list(group.items))

    def step(op: Op) -> Step:
        check_shape(op, results=1)
        name, arguments, result = op.name, op.arguments, op.results[0]
        if not result.type:
            raise Misread(op.offset, f"{result.text} needs a type, such as ': f32'")
        dtype = member(DType, result.type, result.type_offset)
        used: tuple[int, ...] = ()
        if feed := holders.get(name):
            name, literal = feed.operation, len(items[feed.key])
            items[feed.key].append(reader.read(take(arguments, "an argument"), feed.hint))
        elif name == "constant":
            literal = reader.literal(take(arguments, "a number"), dtype)
        elif name in ("input", "index"):
            literal = reader.read(take(arguments, "a number"), int)
        else:
            used, literal = scalars(arguments), reader.option(arguments, "literal", int, 0)
        finish(arguments)
        return reader.place(Step(name, dtype, used, literal), op)

    readers = dict.fromkeys([*OPERATIONS, *holders], step)
    steps = []
    with reader.scope():
        for position, each in enumerate(inner):
            steps.append(reader.dispatch(each, readers))
            reader.define(each.results[0], Scalar(position))
        check_shape(last, results=0)
        results = scalars(last.arguments)
        finish(last.arguments)
    return {"body": Body(tuple(steps), results)} | {key: tuple(each) for key, each in items.items()}
