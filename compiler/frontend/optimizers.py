"""The update that ends a training step: `torch.optim`'s arithmetic, as graph ops on state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial, reduce
from math import inf, log
from operator import add, and_

import numpy as np

from npucc.compiler.frontend.builder import Builder, Operand
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.ir.graph import Graph, Kernel, Location, Port
from npucc.ir.scalar import Combiner
from npucc.ir.view import View, memory_order

LEARNING_RATE = "optimizer.lr"
STEPS_TAKEN = "optimizer.step"
LOSS_SCALE = "scaler.scale"
FINITE_STEPS = "scaler.growth_tracker"
MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq")

# As torch.amp.GradScaler has them.
FIRST_LOSS_SCALE = 2.0**16
GROWTH_INTERVAL_STEPS = 2000


@dataclass(frozen=True)
class Group:
    """The parameters whose names match, with their own settings."""

    pattern: str
    lr_factor: float  # on the step's learning rate, so that a schedule moves all groups
    weight_decay: float


@dataclass(frozen=True)
class Optimizer:
    name: str  # sgd, adam or adamw
    lr: float
    momentum: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    adapts_loss_scale: bool = False
    most_norm: float | None = None  # of all gradients together, as in `clip_grad_norm_`
    groups: tuple[Group, ...] = ()

    def group_of(self, parameter: str) -> Group:
        """Give the first group that matches."""
        found = (each for each in self.groups if fnmatchcase(parameter, each.pattern))
        return next(found, Group("*", 1, self.weight_decay))


def moment_name(moment: str, parameter: str) -> str:
    """Name the state that `torch.optim` keeps for a parameter under the key `moment`."""
    return f"optimizer.{moment}.{parameter}"


def with_update(graph: Graph, gradients: Mapping[str, View], optimizer: Optimizer) -> Graph:
    """Append an update of the state that `gradients` names.

    If it has the state `LOSS_SCALE`, the gradients are that many times too large, and a step in
    which any overflowed changes nothing.
    """
    return _Update(graph, optimizer).run(gradients)


class _Update:
    def __init__(self, graph: Graph, optimizer: Optimizer) -> None:
        self._graph, self._optimizer = graph, optimizer
        self._b = Builder.after(graph)
        self._inputs = {port.name: port for port in graph.inputs}
        self._outputs = {port.name: port for port in graph.outputs}
        self._is_finite: View | None = None
        self._unscale: View | None = None

    def run(self, gradients: Mapping[str, View]) -> Graph:
        self._groups = list(dict.fromkeys(map(self._optimizer.group_of, gradients)))
        for group in (each for each in self._optimizer.groups if each not in self._groups):
            raise Error(
                f"--param-group {group.pattern} gets no parameter. Give a pattern that no earlier "
                f"one covers, for names such as {', '.join(list(gradients)[:3])}."
            )
        self._begin("optimizer")
        lr = self._state(LEARNING_RATE, DType.F32, self._optimizer.lr)
        if LOSS_SCALE in self._inputs:
            self._check_overflow(gradients)
        if self._optimizer.most_norm is not None:
            self._clip(gradients, self._optimizer.most_norm)
        rule = self._sgd(lr) if self._optimizer.name == "sgd" else self._adam(lr)
        # The gradients that come last are needed last, which gives a collective time.
        positions = {op.result: n for n, op in enumerate(self._graph.ops())}
        for name in sorted(gradients, key=lambda name: positions[gradients[name].value]):
            self._begin(name)
            rule(name, self._latest(name), gradients[name])
        return replace(
            self._graph,
            inputs=tuple(self._inputs.values()),
            outputs=tuple(self._outputs.values()),
            constants={**self._graph.constants, **self._b.constants},
            kernels=(*self._graph.kernels, *map(Kernel.of, self._b.ops)),
        )

    def _begin(self, name: str) -> None:
        self._b.location = Location(name, self._optimizer.name, phase="update")
        self._b.name_stem = f"{name}.new"

    def _state(self, name: str, dtype: DType, start: float = 0, like: View | None = None) -> View:
        shape, order = (like.shape, memory_order(like.strides)) if like else ((), ())
        view = self._b.new(shape, dtype, order, name)
        initial = partial(np.full, shape, start, dtype.numpy)
        self._inputs[name] = Port(name, view, is_state=True, initial=initial)
        return view

    def _set(self, name: str, function: Callable[..., Scalar], *operands: Operand) -> View:
        """Replace the state `name` by `function(state, *operands)`."""
        old = self._latest(name)
        order = memory_order(old.strides)
        new = self._b.pointwise(function, old, *operands, dtype=old.dtype, order=order)
        self._outputs[f"{name}.new"] = Port(f"{name}.new", new, updates=name)
        return new

    def _latest(self, name: str) -> View:
        """Return the state's present content: the model itself may have changed a parameter."""
        return self._outputs.get(f"{name}.new", self._inputs[name]).view

    def _set_if_finite(self, name: str, function: Callable[..., Scalar], *rest: Operand) -> View:
        def guarded(old: Scalar, is_finite: Scalar | None, *rest: Scalar) -> Scalar:
            new = function(old, *rest)
            return new if is_finite is None else select(is_finite, new, old)

        return self._set(name, guarded, self._is_finite, *rest)

    def _over_all(
        self,
        gradients: Mapping[str, View],
        combiner: Combiner,
        function: Callable[..., Scalar],
        merge: Callable[[Scalar, Scalar], Scalar],
        dtype: DType,
    ) -> View:
        """Reduce each gradient where its parameter lies, and then merge the results."""
        b, parts = self._b, []
        for name, gradient in gradients.items():
            self._begin(name)
            axes = range(gradient.rank)
            parts.append(
                b.reshape(
                    b.reduce(combiner, function, gradient, axes=axes, dtype=dtype),
                    (),
                )
            )
        self._begin("optimizer")
        return reduce(lambda total, own: b.pointwise(merge, total, own, dtype=dtype), parts)

    def _clip(self, gradients: Mapping[str, View], most_norm: float) -> None:
        def square(gradient: Scalar) -> Scalar:
            return gradient.to(DType.F32) * gradient

        def factor(squares: Scalar, unscale: Scalar | None) -> Scalar:
            by = 1.0 if unscale is None else unscale
            return apply("min", most_norm / (apply("sqrt", squares) * by + 1e-6), 1.0) * by

        squares = self._over_all(gradients, Combiner.ADD, square, add, DType.F32)
        self._unscale = self._b.pointwise(factor, squares, self._unscale, dtype=DType.F32)

    def _check_overflow(self, gradients: Mapping[str, View]) -> None:
        b, scale = self._b, self._inputs[LOSS_SCALE].view
        self._is_finite = self._over_all(
            gradients, Combiner.MIN, lambda g: apply("abs", g) < inf, and_, DType.BOOL
        )
        self._unscale = b.pointwise(lambda scale: 1 / scale, scale, dtype=DType.F32)
        if self._optimizer.adapts_loss_scale:
            self._adapt_loss_scale()

    def _adapt_loss_scale(self) -> None:
        def scale(old: Scalar, is_finite: Scalar, steps: Scalar) -> Scalar:
            grows = steps.eq(GROWTH_INTERVAL_STEPS - 1) & (old * 2 < inf)
            return select(is_finite, select(grows, old * 2, old), old * 0.5)

        def count(steps: Scalar, is_finite: Scalar) -> Scalar:
            return select(is_finite & (steps < GROWTH_INTERVAL_STEPS - 1), steps + 1, 0)

        self._set(LOSS_SCALE, scale, self._is_finite, self._state(FINITE_STEPS, DType.I32))
        self._set(FINITE_STEPS, count, self._is_finite)

    def _effective(self, weight: View, gradient: View, decay: float) -> View:
        """Return the gradient without the loss scale, clipped, and with that of the L2 penalty."""

        def effective(weight: Scalar | None, gradient: Scalar, unscale: Scalar | None) -> Scalar:
            gradient = gradient if unscale is None else gradient * unscale
            return gradient if weight is None else gradient + weight * decay

        if not decay and self._unscale is None:
            return gradient
        operands = (weight if decay else None, gradient, self._unscale)
        return self._b.pointwise(effective, *operands, dtype=weight.dtype.compute)

    def _moment(
        self, moment: str, name: str, function: Callable[..., Scalar], gradient: View
    ) -> View:
        weight = self._inputs[name].view
        self._state(moment_name(moment, name), weight.dtype, like=weight)
        return self._set_if_finite(moment_name(moment, name), function, gradient)

    def _sgd(self, lr: View) -> Callable[[str, View, View], None]:
        momentum = self._optimizer.momentum
        rates = {group: self._times(lr, group.lr_factor) for group in self._groups}

        def rule(name: str, weight: View, gradient: View) -> None:
            group = self._optimizer.group_of(name)
            step = self._effective(weight, gradient, group.weight_decay)
            if momentum:
                step = self._moment("momentum_buffer", name, lambda m, g: m * momentum + g, step)
            self._set_if_finite(name, lambda w, step, lr: w - step * lr, step, rates[group])

        return rule

    def _times(self, lr: View, factor: float) -> View:
        return lr if factor == 1 else self._b.pointwise(lambda lr: lr * factor, lr, dtype=DType.F32)

    def _adam(self, lr: View) -> Callable[[str, View, View], None]:
        b, (first, second), eps = self._b, self._optimizer.betas, self._optimizer.eps
        is_decoupled = self._optimizer.name == "adamw"
        self._state(STEPS_TAKEN, DType.I32)
        steps = self._set_if_finite(STEPS_TAKEN, lambda steps: steps + 1)

        def correction(beta: float, steps: Scalar) -> Scalar:
            """Compute 1 - beta ** steps, without its cancellation."""
            return -apply("expm1", steps * (log(beta) if beta else -inf))

        rate = b.pointwise(lambda lr, t: lr / correction(first, t), lr, steps, dtype=DType.F32)
        gain = b.pointwise(lambda t: apply("rsqrt", correction(second, t)), steps, dtype=DType.F32)

        def shrinking(group: Group) -> View | None:
            if not (is_decoupled and (decay := group.weight_decay * group.lr_factor)):
                return None
            return b.pointwise(lambda lr: 1 - lr * decay, lr, dtype=DType.F32)

        factors = {x: (self._times(rate, x.lr_factor), gain, shrinking(x)) for x in self._groups}

        def stepped(weight: Scalar, mean: Scalar, square: Scalar, *factors: Scalar) -> Scalar:
            rate, gain, shrink = factors
            weight = weight if shrink is None else weight * shrink
            return weight - mean * rate / (apply("sqrt", square) * gain + eps)

        def rule(name: str, weight: View, gradient: View) -> None:
            group = self._optimizer.group_of(name)
            gradient = self._effective(weight, gradient, 0 if is_decoupled else group.weight_decay)
            mean = self._moment("exp_avg", name, lambda m, g: m + (g - m) * (1 - first), gradient)
            square = self._moment(
                "exp_avg_sq", name, lambda v, g: v * second + g * g * (1 - second), gradient
            )
            self._set_if_finite(name, stepped, mean, square, *factors[group])

        return rule
