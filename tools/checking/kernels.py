"""Judging each tensor that a chip stored by the ops that make it from those stored before it.

Errors so never add up beyond one kernel, and a choice that the chip made at a near-tie is followed.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from npucc.backend_sim.execution.halves import convert
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import ARGUMENT_VALUE, LoopNest
from npucc.ir.graph import Generic, Graph
from npucc.ir.scalar import Body, Step
from npucc.ir.view import Value, View
from npucc.tools.checking import compare
from npucc.tools.checking.balls import Ball
from npucc.tools.checking.bounds import Undefined, bound_exchange, bound_op
from npucc.tools.checking.exchanges import exchanges_by_value
from npucc.tools.checking.recording import Recording
from npucc.tools.checking.verdicts import OutputCheck
from npucc.tools.checking.walk import Leaves, Walker

BASIS = "the rounding of its own ops, on the operands that the chip had"

_SECOND_ORDER = 1.0625  # for errors of errors, which the bounds leave out
_LEAST_UNJUDGED = 16  # fewer elements without a bound may well be near-ties


@dataclass(frozen=True)
class Finding:
    """A finding is the verdict on one tensor of one chip."""

    op: Generic  # that makes the tensor
    rank: int
    verdict: OutputCheck
    is_of_exchange: bool = False  # the tensor was right when it was sent


class KernelJudge:
    """Judges the recordings of chips that ran one graph, each on its own inputs and weights."""

    def __init__(
        self,
        walker: Walker,
        leaves: Sequence[Leaves],
        recordings: Sequence[Recording],
        roundings: Mapping[Value, DType],
    ) -> None:
        """`roundings` has the values in whose making the program narrows a step on purpose."""
        graph = walker.graph
        self._walker, self._leaves, self._recordings = walker, leaves, recordings
        self._roundings = roundings
        self._exchanges = exchanges_by_value(graph, len(recordings))
        self._views = {port.view.value: port.view for port in graph.outputs}
        self._stored = recordings[0].stored
        self._sent = recordings[0].sent.keys() & self._exchanges.keys()
        self._may_overflow = False  # in the ops that were last evaluated
        # A kernel may compute ranges and masks again, without the rounding of their stored form.
        self._followed = self._stored.keys() - _made_from_indices(graph)

    def findings(self, names: Container[str] | None = None) -> Iterator[Finding]:
        """Judge every recorded tensor, or those of these names, in the graph's order."""
        wanted = [v for v in (*self._stored, *self._sent) if names is None or v.name in names]
        ops = self._walker.ops_for(wanted, self._followed)
        for op, balls, is_sent in self._bounds(ops, is_lenient=False):
            for rank, ball in enumerate(balls):
                got = self._recorded(op.result, rank, is_sent, ball)
                errors, tolerances = _measured(got, ball)
                verdict = self._verdict(op, got, ball.center, errors, tolerances)
                if verdict.passed is False:
                    verdict = self._second_opinion(op, rank, is_sent, errors <= tolerances)
                is_of_exchange = not is_sent and op.result in self._sent
                yield Finding(op, rank, verdict, is_of_exchange)

    def accepts(self, op: Generic) -> bool:
        """Say whether the first chip stored what this op gives."""
        return self._second_opinion(op, 0, False, False).passed is not False

    def _second_opinion(
        self, op: Generic, rank: int, is_sent: bool, is_right: np.ndarray | bool
    ) -> OutputCheck:
        """Judge the elements that are not known to be right by the lenient bounds."""
        value = op.result
        ops = self._walker.ops_for([value], self._followed)
        bounds = self._bounds(ops, is_lenient=True)
        ball = next(b[rank] for each, b, sent in bounds if (each.result, sent) == (value, is_sent))
        got = self._recorded(value, rank, is_sent, ball)
        errors, tolerances = _measured(got, ball)
        errors = np.where(is_right, np.minimum(errors, tolerances), errors)
        if self._may_overflow:
            tolerances = np.where(np.isinf(errors), np.inf, tolerances)
        return self._verdict(op, got, ball.center, errors, tolerances)

    def _bounds(
        self, ops: Sequence[Generic], is_lenient: bool
    ) -> Iterator[tuple[Generic, list[Ball], bool]]:
        """Yield each recorded tensor's op, its ball on each chip, and whether it is as sent."""
        tables: list[dict[Value, Ball]] = [
            {ARGUMENT_VALUE: Ball(leaves(ARGUMENT_VALUE))} for leaves in self._leaves
        ]
        self._may_overflow = False
        for nest in self._walker.walk(ops, tables):
            op, value, balls = nest.op, nest.op.result, []
            if value in self._roundings:
                nest = LoopNest(_rounding_every_step(op, self._roundings[value]))
            for table, leaves, recording in zip(
                tables, self._leaves, self._recordings, strict=True
            ):
                for read in op.reads():
                    if read not in table:
                        stored = recording.stored.get(read)
                        table[read] = Ball(leaves(read) if stored is None else stored)
                balls.append(bound_op(nest, table, is_lenient))
            if value in self._exchanges:
                if value in self._sent:
                    yield op, balls, True
                    balls = [Ball(recording.sent[value]) for recording in self._recordings]
                balls = bound_exchange(self._exchanges[value], value, balls, self._walker.mesh)
            if value in self._stored:
                yield op, balls, False
            elif is_lenient:
                self._may_overflow |= any(_is_at_overflow(ball, value.dtype) for ball in balls)
            if value not in self._followed:
                for table, ball in zip(tables, balls, strict=True):
                    table[value] = ball

    def _recorded(self, value: Value, rank: int, is_sent: bool, ball: Ball) -> np.ndarray:
        recording = self._recordings[rank]
        got = (recording.sent if is_sent else recording.stored)[value]
        if isinstance(ball, Undefined):
            return np.where(ball.is_undefined, np.zeros((), got.dtype), got)
        return got

    def _verdict(
        self,
        op: Generic,
        got: np.ndarray,
        want: np.ndarray,
        errors: np.ndarray,
        tolerances: np.ndarray,
    ) -> OutputCheck:
        value = op.result
        verdict = compare.verdict_on(value.name, got, want, errors, tolerances, BASIS)
        if verdict.index is not None:
            view = self._views.get(value, op.output.view)
            if view.size == value.size and all(each >= 0 for each in view.strides):
                verdict = replace(verdict, index=_index_in(view, verdict.index))
        if verdict.passed and np.isinf(tolerances.max(initial=0)):
            unjudged = np.count_nonzero(np.isinf(tolerances) & (errors > 0) & np.isfinite(got))
            if unjudged >= max(_LEAST_UNJUDGED, value.size / 2):
                return verdict.unjudged("rounding can make anything of most of its elements")
        return verdict


def _measured(got: np.ndarray, ball: Ball) -> tuple[np.ndarray, np.ndarray]:
    """Give each element's error, and its tolerance, which is infinite where there is no bound."""
    center, radius = ball
    errors = compare.distances(convert(got, center.dtype), center)
    if radius is None:
        tolerances = np.zeros((), np.float32)
    elif center.dtype.kind == "f":
        tolerances = np.asarray(radius * _SECOND_ORDER + np.finfo(center.dtype).smallest_normal)
    else:
        tolerances = radius
    if np.isnan(tolerances.max(initial=0)):
        tolerances = np.where(np.isnan(tolerances), np.inf, tolerances)
    if center.dtype.kind == "f" and np.isinf(errors.max(initial=0)):
        with np.errstate(all="ignore"):
            outermost = (center + np.copysign(tolerances, center)).astype(got.dtype)
        errors = np.where(np.isinf(got) & (got == outermost), 0, errors)  # a right overflow
    return errors, tolerances


def _is_at_overflow(ball: Ball, dtype: DType) -> bool:
    """Say whether rounding decides if some element of a 16-bit tensor becomes infinite."""
    if dtype is dtype.compute or ball.radius is None:
        return False
    magnitudes, largest = np.abs(ball.center), float(ml_dtypes.finfo(dtype.numpy).max)
    return bool(np.any((largest - magnitudes < ball.radius) & np.isfinite(magnitudes)))


def _rounding_every_step(op: Generic, dtype: DType) -> Generic:
    steps: list[Step] = []
    moved: list[int] = []
    for step in op.body.steps:
        steps.append(replace(step, arguments=tuple(moved[each] for each in step.arguments)))
        is_result = len(moved) in op.body.results
        if step.dtype is DType.F32 and (step.arguments or is_result):
            steps.append(Step("cast", dtype, (len(steps) - 1,)))
        moved.append(len(steps) - 1)
    return replace(op, body=Body(tuple(steps), (moved[op.body.results[0]],)))


def _made_from_indices(graph: Graph) -> set[Value]:
    """Find the 16-bit values that pointwise ops make from loop indices and numbers alone."""
    found: set[Value] = set()
    for op in graph.ops():
        if not op.combiner and found.issuperset(op.reads()):
            found.add(op.result)
    return {value for value in found if value.dtype is not value.dtype.compute}


def _index_in(view: View, index: tuple[int, ...]) -> tuple[int, ...]:
    """Give the coordinates, in a view of a whole value, of the value's element at `index`."""
    position = int(np.ravel_multi_index(index, view.value.shape)) if index else 0
    pairs = zip(view.shape, view.strides, strict=True)
    return tuple(position // stride % size if stride else 0 for size, stride in pairs)
