"""Ball arithmetic: a scalar body's values, each with a bound on what rounding can make of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npucc.backend_sim.execution.halves import convert
from npucc.ir import scalar
from npucc.ir.dtypes import DType
from npucc.tools.checking.compare import epsilon

_LIBRARY_STEPS = 4  # the rounding steps by which a transcendental function may be off
_ROUNDS = {"add", "sub", "mul", "div", "cast", "floordiv", "mod"}
_STEEPEST_SLOPES = {"neg": 1, "abs": 1, "sin": 1, "cos": 1, "tanh": 1, "erf": 1.13, "erfc": 1.13}
_MONOTONIC = {"floor", "ceil", "round", "trunc", "round_e4m3", "round_e5m2", "round_e2m1", "binade"}


class Ball(NamedTuple):
    """Each element of a right result lies within `radius` of `center`.

    A radius of None is zero everywhere, and one that is NaN or infinite says that nothing is known.
    A boolean that a near-tie may flip has the radius 1.
    """

    center: np.ndarray
    radius: Any = None


def evaluate_body(
    body: scalar.Body, inputs: Sequence[Ball], indices: Sequence[np.ndarray], is_lenient: bool
) -> Ball:
    """Run a body over a block of iterations.

    Unless `is_lenient`, arithmetic on exact operands is taken to give the very bits that it gives
    here. That is quick, and true of most kernels, but not of one whose arithmetic was rearranged.
    """
    last_use = {argument: n for n, step in enumerate(body.steps) for argument in step.arguments}
    balls: dict[int, Ball] = {}
    for position, step in enumerate(body.steps):
        match step.operation:
            case "input":
                ball = inputs[step.literal]
            case "constant":
                number = scalar.from_literal(step.literal, step.dtype)
                ball = Ball(number.astype(step.dtype.compute.numpy))
            case "index":
                ball = Ball(indices[step.literal].astype(step.dtype.compute.numpy, copy=False))
            case _:
                ball = _apply(step, [balls[each] for each in step.arguments], is_lenient)
        balls[position] = ball
        for argument in step.arguments:
            if last_use[argument] == position and argument not in body.results:
                balls.pop(argument, None)
    return balls[body.results[0]]


def stored_as(ball: Ball, dtype: DType, is_lenient: bool) -> Ball:
    """Allow for a rounding to a 16-bit float, which a fused kernel may also leave out."""
    if dtype is dtype.compute:
        return ball
    center, radius = ball
    if dtype.is_fp8 and np.array_equal(center.astype(dtype.numpy), center, equal_nan=True):
        return ball  # its op has rounded it already
    if radius is None or is_lenient:
        rounded = convert(convert(center, dtype.numpy), center.dtype)
        if is_lenient:
            center = np.where(np.isinf(rounded), rounded, center)
        if radius is None:
            moved = _finite(np.abs(rounded - center))
            return Ball(center, moved if moved.any() else None)
    half_step = rounding_error(center, epsilon(dtype.numpy) / 2)
    if dtype is DType.F16:  # its subnormal numbers are common
        half_step += np.float32(2.0**-25) * (radius != 0)
    return Ball(center, radius + half_step)


def rounding_error(center: np.ndarray, share: float) -> np.ndarray:
    """Give a share of each element's magnitude. Infinities and NaNs are not rounded."""
    error = np.asarray(np.abs(center))
    error *= share
    return _finite(error)


def plus(*radii: Any) -> Any:
    """Add radii, any of which may be None."""
    present = [radius for radius in radii if radius is not None]
    return sum(present[1:], present[0]) if present else None


def _finite(error: np.ndarray) -> np.ndarray:
    return error if np.isfinite(error.max(initial=0)) else np.where(np.isfinite(error), error, 0)


def _apply(step: scalar.Step, arguments: Sequence[Ball], is_lenient: bool) -> Ball:
    name, dtype = step.operation, step.dtype.compute.numpy
    operation = scalar.OPERATIONS[name]
    centers = [each.center for each in arguments]
    center = np.asarray(operation.function(*centers) if operation.function else centers[0], dtype)
    is_exact = all(each.radius is None for each in arguments)
    radius = None if is_exact else _inherited_radius(name, arguments, center)
    if step.dtype.is_float:
        if operation.cost == "transcendental" and (name != "sqrt" or is_lenient or not is_exact):
            radius = plus(radius, rounding_error(center, _LIBRARY_STEPS * epsilon(dtype)))
        elif name in _ROUNDS and (is_lenient or not is_exact) and center is not centers[0]:
            radius = plus(radius, rounding_error(center, epsilon(dtype)))
    if radius is not None:
        is_sparse = dtype.kind != "f" or name in _MONOTONIC
        radius = None if is_sparse and not np.any(radius) else radius
    if radius is not None:
        radius = np.asarray(radius, np.float64 if dtype == np.float64 else np.float32)
        radius = np.broadcast_to(radius, center.shape)
    ball = Ball(center, radius)
    return stored_as(ball, step.dtype, is_lenient) if name == "cast" else ball


def _inherited_radius(name: str, arguments: Sequence[Ball], center: np.ndarray) -> Any:
    """Bound how far the result moves as the arguments move within their balls."""
    if name == "select":
        return _select_radius(*arguments)
    a, b = arguments[0], arguments[-1]
    zero = np.float32(0)
    a_radius, b_radius = (zero if each.radius is None else each.radius for each in (a, b))
    match name:
        case "cast" if center.dtype == np.bool_:
            return ~(np.abs(a.center) > a_radius) & (a_radius != 0)
        case "cast" if center.dtype.kind != "f" and a.center.dtype.kind == "f":
            return _spread(np.trunc, arguments, np.trunc(a.center))
        case "cast" | "not":
            return a.radius
        case "add" | "sub":
            return plus(a.radius, b.radius)
        case "mul":
            first = None if a.radius is None else a.radius * plus(np.abs(b.center), b.radius)
            return plus(first, None if b.radius is None else b.radius * np.abs(a.center))
        case "div" if b.radius is None:
            return a.radius / np.abs(b.center)
        case "div":
            least_divisor = np.maximum(np.abs(b.center) - b.radius, 0)
            return plus(a.radius, np.abs(center) * b.radius) / least_divisor
        case "max" | "min":
            lead = (
                _difference(a.center, b.center)
                if name == "max"
                else _difference(b.center, a.center)
            )
            reach = plus(a.radius, b.radius)
            first = zero if a.radius is None else np.where(lead < -reach, zero, a.radius)
            return (
                first
                if b.radius is None
                else np.maximum(first, np.where(lead > reach, zero, b.radius))
            )
        case "eq" | "ne" | "lt" | "le":
            return _may_flip(a, b, a_radius, b_radius)
        case "and" | "or" if center.dtype == np.bool_:
            a_open, b_open = a_radius != 0, b_radius != 0
            a_yields, b_yields = (each.center == (name == "and") for each in (a, b))
            return (a_open & (b_open | b_yields)) | (b_open & a_yields)
        case "e2m1_code" | "e2m1_value":
            return np.where(a.radius < 0.25, zero, np.float32(16))  # their arguments are discrete
        case "exp":
            return np.where(a.radius == 0, zero, np.exp(a.center + a.radius) - center)
        case _ if a.center.dtype.kind != "f":
            return np.where(plus(a.radius, b.radius) == 0, zero, np.inf)
        case _ if name in _STEEPEST_SLOPES:
            return a.radius * _STEEPEST_SLOPES[name]
    spread = _spread(scalar.OPERATIONS[name].function, arguments, center)
    return spread if name in _MONOTONIC else 2 * spread


def _difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a - b if a.dtype.kind == "f" else a.astype(np.float64) - b


def _spread(function: Any, arguments: Sequence[Ball], center: np.ndarray) -> np.ndarray:
    """Move each argument in turn to the ends of its ball, and add up what that does."""
    total: Any = None
    for position, (own, radius) in enumerate(arguments):
        if radius is not None:
            given = [each.center for each in arguments]
            moves = []
            for end in (own - radius, own + radius):
                given[position] = end
                moves.append(np.abs(function(*given) - center))
            total = plus(total, np.where(radius == 0, 0, np.maximum(*moves)))
    return total


def _may_flip(a: Ball, b: Ball, a_radius: Any, b_radius: Any) -> np.ndarray:
    """Find the comparisons that are near-ties."""
    reach, gap = a_radius + b_radius, np.abs(_difference(a.center, b.center))
    is_near = ~(gap > reach) & (reach != 0)
    if a.radius is None or b.radius is None:
        return is_near
    # Equal inexact operands are one value, as an element and the maximum that it set. However it
    # was rounded it equals itself, and it stays the maximum unless another element comes near.
    is_itself = (gap == 0) & (a_radius > 0) & (b_radius > 0)
    is_rival = np.asarray(is_near & ~is_itself)
    smaller = min(b.center, a.center, key=np.size)
    shape = smaller.shape or (1,) * is_rival.ndim
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return is_rival | (is_itself & is_rival.any(axes, keepdims=True))


def _select_radius(condition: Ball, then: Ball, otherwise: Ball) -> np.ndarray:
    radii = [np.float32(0) if each.radius is None else each.radius for each in (then, otherwise)]
    radius = np.where(condition.center, *radii)
    if condition.radius is None:
        return radius
    either = np.abs(_difference(then.center, otherwise.center)) + np.maximum(radii[0], radii[1])
    return np.where(condition.radius == 0, radius, either)
