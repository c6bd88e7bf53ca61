"""Judging a captured graph against PyTorch, with both in float64, where rounding hides nothing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.compiler.frontend.tensors import to_array, to_torch
from npucc.compiler.frontend.user_code import user_code
from npucc.ir import scalar, sharding
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import Arrays, LoopNest, view_array
from npucc.ir.graph import Generic, Port
from npucc.ir.manifest import Manifest, Pipeline
from npucc.tools.checking import compare
from npucc.tools.checking.exact import Visitor, evaluate_exactly, widen
from npucc.tools.checking.exchanges import UnjudgedError
from npucc.tools.checking.lowerings import BASIS, LOWERING, compare_exact, first_wrong_lowering
from npucc.tools.checking.reference import Reference
from npucc.tools.checking.shadow import Float64Shadow
from npucc.tools.checking.verdicts import Check, Fault, OutputCheck, mismatch, unlike
from npucc.tools.checking.walk import Leaves, Walker

_SUM_NOISE = 2.0**-44  # more than the order of a float64 sum changes it by
_NOISE_TRIALS = 2
_AGREEING_STEPS = 64  # in fp32; about twice what the order of its sums does to a deep model
_SUSPECT_STEPS = 64  # an end-to-end error from which on PyTorch's own is measured
_SUSPECT_MULTIPLE = 32
_FEW_VALUES = 64  # with fewer, PyTorch's own error can be small by luck
_STEPWISE = {"round_e4m3", "floor", "ceil", "round", "trunc", "floordiv", "mod", "fmod"}


class FrontendJudge:
    """Judges a graph by its reference. The chip's outputs only settle what float64 cannot."""

    def __init__(
        self, walker: Walker, leaves: Sequence[Leaves], manifest: Manifest, reference: Reference
    ) -> None:
        # The sums over micro-batches come last, and PyTorch has nothing like them.
        ports = (
            each for each in walker.graph.outputs if not each.updates.startswith(Pipeline.SUMS)
        )
        self._walker, self._graph, self._leaves = (
            walker,
            replace(walker.graph, outputs=tuple(ports)),
            leaves,
        )
        self._manifest, self._reference = manifest, reference
        self._ops = walker.ops_for(port.view.value for port in self._graph.outputs)
        sizes = [v.dtype for op in self._ops for v in (op.result, *op.reads()) if v.dtype.is_float]
        self._coarsest = max(sizes, key=lambda d: compare.epsilon(d.numpy), default=DType.F32)

    def exact_outputs(self) -> list[np.ndarray]:
        """Give the graph's outputs, with nothing rounded until they are given their types."""
        ports = zip(self._graph.outputs, self._exact, strict=True)
        return [array.astype(port.view.dtype.numpy) for port, array in ports]

    @cached_property
    def _exact(self) -> list[np.ndarray]:
        return self._evaluate()

    def judge(self, outputs: Sequence[np.ndarray]) -> Check:
        """Give a verdict on each output of the graph, with the fault if one has failed."""
        outputs = outputs[: len(self._graph.outputs)]
        if settled := self._settled_in_fp32(outputs):
            return Check(settled)
        shadow = Float64Shadow()
        tensors = self._run(shadow)
        if len(tensors) != len(outputs):
            problem = f"there are {len(outputs)}, but PyTorch returns {len(tensors)}"
            return Check((mismatch("outputs", problem),))
        exact, verdicts = self._exact, []
        for position, name in enumerate(list(tensors)):
            tensor = tensors.pop(name)
            rounded, want = to_array(tensor), to_array(shadow.shadow_of(tensor))
            verdict = unlike(name, outputs[position], rounded.shape, rounded.dtype)
            verdicts.append(
                verdict or self._verdict(position, name, exact[position], want, rounded, outputs)
            )
        if fault := self._needless_rounding(shadow.float_types):
            return Check((*verdicts, fault.element), fault)
        wrong = [n for n, each in enumerate(verdicts) if each.passed is False]
        return Check(tuple(verdicts), self._locate(wrong[0], verdicts[wrong[0]]) if wrong else None)

    def _settled_in_fp32(self, outputs: Sequence[np.ndarray]) -> tuple[OutputCheck, ...]:
        """Pass an fp32 forward pass that is as close to PyTorch's as float64 would hold it."""
        trains = any(op.location.phase for op in self._ops)
        if self._coarsest is not DType.F32 or trains or len(self._eager) != len(outputs):
            return ()
        verdicts = []
        for position, (got, (name, eager)) in enumerate(zip(outputs, self._eager, strict=True)):
            if unlike(name, got, eager.shape, eager.dtype):
                return ()
            if not self._agrees_with_eager(position, got, self._before(position)):
                return ()
            error = _largest(compare.distances(got, eager))
            verdicts.append(OutputCheck(name, True, error, end_to_end_error=error))
        return tuple(verdicts)

    def _run(self, mode: AbstractContextManager) -> dict[str, torch.Tensor]:
        with (
            user_code("Running the model in PyTorch"),
            torch.random.fork_rng(devices=[]),
            torch.compiler.set_stance("force_eager"),  # as `torch.cond` would compile its branches
            traceable_grouped_mm(),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # it has no float64
            if isinstance(mode, Float64Shadow)
            else nullcontext(),
        ):
            state = torch.get_rng_state()
            tensors = self._reference.run(mode)
            if not torch.equal(state, torch.get_rng_state()):
                raise UnjudgedError(
                    "the model draws random numbers. If that is dropout, call .eval() on the module"
                )
            if self._manifest.mesh.data_ranks > 1:  # of what all batches share, the first will do
                pairs = zip(list(tensors), self._manifest.outputs, strict=False)
                with mode:
                    tensors |= {
                        name: tensors[name][0] for name, x in pairs if not sharding.is_stacked(x)
                    }
        return tensors

    @cached_property
    def _eager(self) -> list[tuple[str, np.ndarray]]:
        """PyTorch's named outputs in the model's own types."""
        return [(name, to_array(tensor)) for name, tensor in self._run(nullcontext()).items()]

    def _evaluate(self, visit: Visitor | None = None) -> list[np.ndarray]:
        ports = self._graph.outputs
        tables = evaluate_exactly(self._walker, self._leaves, {p.view.value for p in ports}, visit)
        return [
            self._joined(n, [view_array(port.view, table) for table in tables])
            for n, port in enumerate(ports)
        ]

    def _joined(self, position: int, parts: Sequence[np.ndarray]) -> np.ndarray:
        tensor = self._manifest.outputs[position]
        if self._graph.outputs[position].view.dtype.is_float:
            tensor = tensor.model_copy(update={"dtype": DType.F64})
        return sharding.join(list(enumerate(parts)), tensor, self._manifest.mesh)

    def _before(self, position: int) -> np.ndarray | None:
        """Give the old content of a floating tensor that this output updates."""
        port = self._graph.outputs[position]
        if not port.updates or not port.view.dtype.is_float:
            return None
        old = next(each.view for each in self._graph.inputs if each.name == port.updates)
        parts = [view_array(old, {old.value: leaves(old.value)}) for leaves in self._leaves]
        return widen(self._joined(position, parts), DType.F64.numpy)

    def _verdict(
        self,
        position: int,
        name: str,
        exact: np.ndarray,
        want: np.ndarray,
        rounded: np.ndarray,
        outputs: Sequence[np.ndarray],
    ) -> OutputCheck:
        got, before = outputs[position], self._before(position)
        verdict = compare_exact(name, exact, want, self._coarsest, before, rounded)
        if not verdict.passed:
            if self._agrees_with_eager(position, got, before):
                return replace(verdict, passed=True)
            spread = max(_largest(compare.distances(t[position], exact)) for t in self._noisy)
            if not verdict.max_abs_error <= 4 * spread:
                return verdict
            verdict = replace(verdict, passed=True)  # a tie that the order of a sum decides
        if not compare.is_floating(got):
            return verdict
        errors = compare.distances(widen(got, want.dtype), want)
        verdict = replace(verdict, end_to_end_error=_largest(errors))
        is_result = not self._graph.outputs[position].updates
        return self._accuracy(position, verdict, got, want, errors) if is_result else verdict

    def _agrees_with_eager(self, position: int, got: np.ndarray, before: np.ndarray | None) -> bool:
        """Say whether the chip gives what PyTorch does, which is right even if float64 differs."""
        _, eager = self._eager[position]
        if not compare.is_floating(got):
            return np.array_equal(got, eager)
        step = compare.epsilon(got.dtype)
        own, typical = (step, step / 4) if got.itemsize == 2 else [step * _AGREEING_STEPS] * 2
        got, eager = got.astype(np.float64), eager.astype(np.float64)
        change = np.nan_to_num(eager if before is None else eager - before, posinf=0, neginf=0)
        tolerances = own * np.abs(change) + typical * compare.typical_magnitude(change)
        return bool(change.any() and (compare.distances(got, eager) <= tolerances).all())

    @cached_property
    def _noisy(self) -> list[list[np.ndarray]]:
        """The graph's outputs in some runs whose sums differ in their last bits."""
        random = np.random.default_rng(0)

        def disturb(op: Generic, _: Arrays, result: np.ndarray) -> np.ndarray:
            if op.combiner is not scalar.Combiner.ADD or not op.result.dtype.is_float:
                return result
            noise = random.uniform(-_SUM_NOISE, _SUM_NOISE, result.shape)
            return np.where(result == np.round(result), result, result * (1 + noise))

        return [self._evaluate(disturb) for _ in range(_NOISE_TRIALS)]

    def _accuracy(
        self,
        position: int,
        verdict: OutputCheck,
        got: np.ndarray,
        want: np.ndarray,
        errors: np.ndarray,
    ) -> OutputCheck:
        """Fail a formula that is right in float64, but cancels or overflows unlike PyTorch's."""
        step = compare.epsilon(self._coarsest.numpy)
        if _largest(errors) <= _SUSPECT_STEPS * step * compare.typical_magnitude(want):
            return verdict
        if np.isfinite(errors).all() and any(map(_rounds_to_integers, self._ops)):
            return verdict
        tolerance = _SUSPECT_STEPS * step * compare.scale(want)
        if compare.compare_within("", got, want, tolerance, "").passed:
            return verdict
        eager = self._eager[position][1].astype(np.float64)
        own = compare.distances(eager, want)
        is_ordinary = np.isfinite(own) & (np.abs(want) <= compare.scale(want))
        own_error = _largest(own[is_ordinary])
        verdict = replace(verdict, reference_error=own_error)
        is_lost = np.isinf(errors) & np.isfinite(own) & np.isfinite(want)
        if not is_lost.any() and (len(np.unique(want)) < _FEW_VALUES or self._has_near_ties):
            return verdict
        tolerance = max(tolerance, _SUSPECT_MULTIPLE * own_error)
        basis = f"{_SUSPECT_MULTIPLE} × PyTorch's own error against float64"
        judged = np.where(np.isfinite(own), want, got)
        failure = compare.compare_within(verdict.name, got, judged, tolerance, basis)
        return verdict if failure.passed else replace(failure, reference_error=own_error)

    @cached_property
    def _has_near_ties(self) -> bool:
        """Say whether rounding may have changed a choice, and with it anything that follows."""
        reach, found = _SUSPECT_STEPS * compare.epsilon(self._coarsest.numpy), []

        def look(op: Generic, arrays: Arrays, result: np.ndarray) -> np.ndarray:
            found.append(any(margin <= reach for margin in _margins(op, arrays)))
            return result

        self._evaluate(look)
        return any(found)

    def _needless_rounding(self, float_types: set[torch.dtype]) -> Fault | None:
        """Find a 16-bit type that the model never uses, which float64 would hide."""
        for op in self._ops:
            for dtype in (op.result.dtype, *(step.dtype for step in op.body.steps)):
                if dtype is not dtype.compute and to_torch(dtype) not in float_types:
                    problem = f"it is rounded to {dtype.label}, which the model never uses"
                    return Fault.at(LOWERING, op.location, mismatch(op.result.name, problem))
        return None

    def _locate(self, position: int, verdict: OutputCheck) -> Fault:
        port: Port = self._graph.outputs[position]
        if verdict.basis == BASIS:
            lowered = self._reference.lowered
            if fault := first_wrong_lowering(self._walker, self._leaves, *lowered, self._coarsest):
                return fault
        location = next(op.location for op in self._ops if op.result == port.view.value)
        is_traced = location.phase != "update" and verdict.basis == BASIS
        return Fault.at("export" if is_traced else LOWERING, location, verdict)


def _largest(errors: np.ndarray) -> float:
    return float(errors.max(initial=0))


def _rounds_to_integers(op: Generic) -> bool:
    """Say whether an op has a step at which any float may lie near a tie, as in quantising."""
    steps = op.body.steps
    return any(
        steps[step.arguments[0]].dtype.is_float
        for step in steps
        if step.operation in _STEPWISE or (step.operation == "cast" and not step.dtype.is_float)
    )


def _margins(op: Generic, arrays: Arrays) -> Iterator[float]:
    """For each comparison of floats in an op, give its closest call relative to their size."""
    steps, nest = op.body.steps, LoopNest(op)
    for step in steps:
        if step.operation not in scalar.COMPARISONS or not steps[step.arguments[0]].dtype.is_float:
            continue
        inputs = [
            nest.read(box, arrays[box.value], 0, arrays, box.value.dtype.compute.numpy)
            for box in nest.inputs
        ]
        body = replace(op.body, results=step.arguments)
        a, b = scalar.evaluate(body, inputs, nest.indices(arrays))
        with np.errstate(all="ignore"):
            gaps = np.abs(np.asarray(a - b))
        size = max(compare.typical_magnitude(a), compare.typical_magnitude(b))
        yield float(gaps[gaps > 0].min(initial=np.inf)) / size if size else np.inf
