"""What a verifier reports, and the checks that both levels share."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from npucc.ir.dtypes import DType
from npucc.ir.graph import Port
from npucc.ir.isa import MAX_MAGNITUDE
from npucc.ir.scalar import Body, body_faults
from npucc.ir.space import Space
from npucc.ir.view import Value, memory_order

_NAME = re.compile(r"[\w.$]+", re.ASCII)


class Fault(NamedTuple):
    """Something that is wrong with a piece of IR.

    Verifiers yield these lazily, and a later check may assume that no earlier one failed.
    """

    subject: object  # the piece of IR to mark
    cause: str


def faults_of(subject: object, causes: Iterable[str]) -> Iterator[Fault]:
    return (Fault(subject, cause) for cause in causes)


def repeated(names: Iterable[str]) -> str | None:
    """Return the first name that comes twice."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def value_faults(value: Value) -> Iterator[str]:
    if not _NAME.fullmatch(value.name):
        yield f"the name '{value.name}' may have only letters, digits, _, . and $"
    if any(not 0 <= size < MAX_MAGNITUDE for size in (*value.shape, value.size_bytes)):
        yield f"%{value.name} is too large"


def port_faults(ports: Sequence[Port], kind: str) -> Iterator[Fault]:
    names = set()
    for port in ports:
        view = port.view
        if not port.name or port.name in names:
            yield Fault(port, f"each {kind} needs a name of its own")
        names.add(port.name)
        if view.value.space is not Space.DRAM:
            yield Fault(port, f"an {kind} must lie in DRAM")
        if len(view.shape) != len(view.strides) or min((0, *view.shape, *view.strides)) < 0:
            yield Fault(port, "a view needs a stride for each size, and here none may be negative")
        if view.size != view.value.size or (
            view.size and not view.is_dense(memory_order(view.strides))
        ):
            yield Fault(port, f"an {kind} must be all of %{view.value.name}, each element once")


def update_faults(inputs: Sequence[Port], outputs: Sequence[Port]) -> Iterator[Fault]:
    for earlier, port in pairwise(inputs):
        if earlier.is_state > port.is_state:
            yield Fault(port, "state must come after the other inputs")
    yield from (Fault(port, "only an output can update") for port in inputs if port.updates)
    yield from (Fault(port, "only an input can be state") for port in outputs if port.is_state)
    left = {port.name: port.view for port in inputs}
    for port in (port for port in outputs if port.updates):
        old, new = left.pop(port.updates, None), port.view
        if old is None:
            yield Fault(port, f"there is no input '{port.updates}', or another output updates it")
        elif (old.shape, old.dtype) != (new.shape, new.dtype) or not new.is_dense(
            memory_order(old.strides)
        ):
            yield Fault(port, f"this must have the type and the strides of '{port.updates}'")


def step_faults(body: Body, input_dtypes: Sequence[DType], index_count: int) -> Iterator[Fault]:
    """Yield the first faulty step of `body`, if it has one."""

    def cause(length: int) -> str:
        return next(body_faults(Body(body.steps[:length], ()), input_dtypes, index_count), "")

    if cause(len(body.steps)):
        length = bisect_left(range(len(body.steps)), True, key=lambda n: bool(cause(n)))
        yield Fault(body.steps[length - 1], cause(length))
