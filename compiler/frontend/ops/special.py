"""Special functions, from the few that the vector unit evaluates as it does `exp`."""

from functools import partial
from math import factorial, inf, nan

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.pointwise import arithmetic, elementwise
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.view import View


def _unscaled(name: str, x: Scalar) -> Scalar:
    """Undo the factor by which a modified Bessel function is kept in range."""
    growth = apply("exp", apply("abs", x) / 2 if name[0] == "i" else x / -2)
    return apply(name, x) * growth * growth


def _sinc(x: Scalar) -> Scalar:
    return select(x.eq(0), 1.0, select(apply("abs", x).eq(inf), 0.0, apply("sin", x) / x))


def _zeta(x: Scalar, q: Scalar) -> Scalar:
    return select(x < 1, nan, apply("zeta", x, q))


for _name in ("j0", "j1", "y0", "y1"):
    arithmetic(partial(apply, _name), getattr(aten, f"special_bessel_{_name}").default)
for _name in ("i0e", "i1e", "erfcx", "ndtri"):
    arithmetic(partial(apply, _name), getattr(aten, f"special_{_name}").default)
for _name in ("k0", "k1"):
    _scaled = getattr(aten, f"special_scaled_modified_bessel_{_name}")
    arithmetic(partial(apply, f"{_name}e"), _scaled.default)
for _name in ("i0", "i1", "k0", "k1"):
    _modified = getattr(aten, f"special_modified_bessel_{_name}")
    arithmetic(partial(_unscaled, f"{_name}e"), _modified.default)
arithmetic(partial(_unscaled, "i0e"), aten.i0.default)
arithmetic(partial(_unscaled, "i1e"), aten.special_i1.default)
arithmetic(_sinc, aten.special_spherical_bessel_j0.default)
arithmetic(
    _zeta, aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar
)
arithmetic(partial(apply, "gammainc"), aten.igamma.default)
arithmetic(partial(apply, "gammaincc"), aten.igammac.default)


@lowers(aten.special_log_ndtr.default)
def log_ndtr(b: Builder, result: ResultType, x: View) -> View:
    def function(x: Scalar) -> Scalar:
        t = x * 0.5**0.5
        tail = apply("log", apply("erfcx", -t) / 2) - t * t
        return select(x < -1, tail, apply("log1p", apply("erfc", t) / -2))

    return elementwise(b, function, [x], result.dtype, result.dtype)


@lowers(aten.polygamma.default)
def polygamma(b: Builder, result: ResultType, order: int, x: View) -> View:
    def function(x: Scalar) -> Scalar:
        if not order:
            return apply("digamma", x)
        return apply("zeta", order + 1.0, x) * float(factorial(order) * (-1) ** (order + 1))

    return elementwise(b, function, [x], result.dtype, result.dtype)
