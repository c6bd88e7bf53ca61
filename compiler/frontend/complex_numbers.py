"""Operators on complex tensors, as functions of their real and imaginary parts."""

from collections.abc import Callable
from dataclasses import dataclass
from math import pi, prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from npucc.compiler.frontend.builder import Unsupported
from npucc.compiler.frontend.ops.registry import aten
from npucc.compiler.frontend.tracing import trace

_LONGEST_TRANSFORM = 2**14  # it is a product with a table of so many squared elements


@dataclass(frozen=True)
class Pair:
    """A complex tensor or number. Its parts are tensors while it is traced, and then views."""

    real: Any
    imag: Any

    @staticmethod
    def of(x: Any) -> "Pair":
        if isinstance(x, Tensor):
            return Pair(x, torch.zeros_like(x))
        return x if isinstance(x, Pair) else Pair(complex(x).real, complex(x).imag)

    def map(self, function: Callable[[Any], Any]) -> "Pair":
        return Pair(function(self.real), function(self.imag))


def _times(x: Any, y: Any, product: Callable[[Any, Any], Any] = torch.mul) -> Pair:
    if not isinstance(y, Pair | complex):
        return x.map(lambda part: product(part, y))
    x, y = Pair.of(x), Pair.of(y)
    real = product(x.real, y.real) - product(x.imag, y.imag)
    return Pair(real, product(x.real, y.imag) + product(x.imag, y.real))


def _plus(x: Any, y: Any, *, alpha: Any = 1) -> Pair:
    x, y = Pair.of(x), Pair.of(y) if alpha == 1 else _times(Pair.of(y), alpha, lambda a, b: a * b)
    return Pair(x.real + y.real, x.imag + y.imag)


def _reciprocal(x: Any) -> Pair:
    x = Pair.of(x)
    square = x.real * x.real + x.imag * x.imag
    return Pair(x.real / square, -x.imag / square)


def _divided(x: Any, y: Any) -> Pair:
    is_real = not isinstance(y, Pair | complex)
    return x.map(lambda part: part / y) if is_real else _times(x, _reciprocal(y))


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _converted(x: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype is None or dtype.is_complex:
        return Pair.of(x).map(lambda part: part.to(dtype.to_real() if dtype else part.dtype))
    return (x.real != 0) | (x.imag != 0) if dtype is torch.bool else x.real.to(dtype)


def _filled(like: Any, number: Any, *, dtype: torch.dtype | None = None, **given: Any) -> Any:
    shape = like.real.shape if isinstance(like, Pair | Tensor) else like
    dtype = dtype or (like.real.dtype.to_complex() if isinstance(like, Pair) else torch.complex64)
    device = given.get("device") or like.real.device
    if not dtype.is_complex:
        return torch.full(shape, number, dtype=dtype, device=device)
    return Pair.of(number).map(lambda n: torch.full(shape, n, dtype=dtype.to_real(), device=device))


def _transformed(x: Any, dim: int, length: int, outputs: int, sign: int) -> Pair:
    """Multiply an axis by the start of the Fourier matrix of this length."""
    if length > _LONGEST_TRANSFORM:
        raise Unsupported(f"on more than {_LONGEST_TRANSFORM:,} points")
    like = x.real
    rows, columns = (torch.arange(n, device=like.device) for n in (like.shape[dim], outputs))
    angles = (rows.unsqueeze(1) * columns % length).to(like.dtype) * (sign * 2 * pi / length)
    table = Pair(angles.cos(), angles.sin())
    if isinstance(x, Pair):
        result = _times(x.map(lambda part: part.movedim(dim, -1)), table, torch.matmul)
    else:
        result = table.map(lambda part: x.movedim(dim, -1) @ part)
    return result.map(lambda part: part.movedim(-1, dim))


def _normalised(x: Any, lengths: list[int], mode: int) -> Any:
    scale = prod(lengths) ** (-mode / 2)
    return x if not mode else x.map(lambda part: part * scale) if isinstance(x, Pair) else x * scale


def _fft(x: Any, dims: list[int], mode: int, forward: bool = True, is_half: bool = False) -> Pair:
    lengths = [x.real.shape[dim] for dim in dims]
    for number, (dim, length) in enumerate(reversed([*zip(dims, lengths, strict=True)])):
        outputs = length // 2 + 1 if is_half and not number else length
        x = _transformed(x, dim, length, outputs, -1 if forward else 1)
    return _normalised(x, lengths, mode)


def _real_inverse_fft(x: Pair, dims: list[int], mode: int, length: int) -> Tensor:
    """The half that is not stored mirrors the other, so those terms count twice."""
    *others, last = dims
    x = _fft(x, others, 0, forward=False).map(lambda part: part.narrow(last, 0, length // 2 + 1))
    terms = torch.arange(length // 2 + 1, device=x.real.device)
    counts = torch.where((terms == 0) | (2 * terms == length), 1, 2)
    x = x.map(lambda part: (part.movedim(last, -1) * counts).movedim(-1, last))
    lengths = [*(x.real.shape[dim] for dim in others), length]
    return _normalised(_transformed(x, last, length, length, 1).real, lengths, mode)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: Pair(x[..., 0], x[..., 1]),
    aten.view_as_real: lambda x: torch.stack((x.real, x.imag), -1),
    aten.complex: lambda *parts: Pair(*torch.broadcast_tensors(*parts)),
    aten.polar: _polar,
    aten.add: _plus,
    aten.sub: lambda x, y, alpha=1: _plus(x, y, alpha=-alpha),
    aten.mul: _times,
    aten.div: _divided,
    aten.reciprocal: _reciprocal,
    aten.abs: lambda x: torch.hypot(x.real, x.imag),
    aten.angle: lambda x: torch.atan2(x.imag, x.real),
    aten.exp: lambda x: _polar(x.real.exp(), x.imag),
    aten.log: lambda x: Pair(torch.hypot(x.real, x.imag).log(), torch.atan2(x.imag, x.real)),
    aten.where: lambda mask, x, y: Pair(
        *(
            torch.where(mask, *parts)
            for parts in zip(*(vars(Pair.of(each)).values() for each in (x, y)), strict=True)
        )
    ),
    aten._to_copy: _converted,
    aten.full: _filled,
    aten.full_like: _filled,
    aten._fft_c2c: _fft,
    aten._fft_r2c: lambda x, dims, mode, is_half: _fft(x, dims, mode, is_half=is_half),
    aten._fft_c2r: _real_inverse_fft,
    **dict.fromkeys(
        (aten._conj, aten._conj_physical, aten.conj_physical), lambda x: Pair(x.real, -x.imag)
    ),
    **dict.fromkeys((aten.mm, aten.bmm, aten.matmul), lambda x, y: _times(x, y, torch.matmul)),
}
# These act on both parts alike.
_LINEAR = frozenset(
    """alias cat clone constant_pad_nd copy cumsum detach diagonal expand flip gather index
    index_put index_select lift_fresh_copy mean neg permute repeat roll select select_scatter slice
    slice_scatter squeeze sum unsqueeze view _unsafe_view view_copy embedding""".split()  # noqa: SIM905
)


def is_complex(node: Node) -> bool:
    """Tell whether a node takes or gives a complex tensor."""
    examples = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return any(isinstance(each, Tensor) and each.is_complex() for each in examples)


def in_pairs(node: Node) -> GraphModule | None:
    """Trace a node on real tensors: one for each input node, or two if it is complex.

    The graph gives the result, or its two parts. None stands for an operator without such a form.
    """
    target: Any = node.target
    packet = getattr(target, "overloadpacket", None)
    if (function := _FUNCTIONS.get(packet)) is None:
        if packet is None or packet.__name__ not in _LINEAR:
            return None
        function = _on_both_parts(target)
    examples = [each.meta["val"] for each in node.all_input_nodes]
    if not all(isinstance(x, Tensor) and not x._has_symbolic_sizes_strides for x in examples):
        raise Unsupported("on complex numbers with a dynamic axis")

    def traced(*tensors: Tensor) -> list[Tensor]:
        parts = iter(tensors)
        given = {
            each: Pair(next(parts), next(parts)) if example.is_complex() else next(parts)
            for each, example in zip(node.all_input_nodes, examples, strict=True)
        }
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)  # type: ignore[arg-type]
        result, wanted = function(*args, **kwargs), node.meta["val"]
        found = [result.real, result.imag] if isinstance(result, Pair) else [result]
        return [each.to(wanted.dtype.to_real()).expand(wanted.shape) for each in found]

    parts = [
        torch.empty(x.shape, dtype=x.dtype.to_real(), device=x.device)
        for x in examples
        for _ in range(1 + x.is_complex())
    ]
    return trace(traced, parts)


def _on_both_parts(operator: Any) -> Callable[..., Pair]:
    def function(*args: Any, **kwargs: Any) -> Pair:
        if operator is aten.constant_pad_nd.default and any(args[2:]):
            raise Unsupported("of complex numbers, with a value that is not 0")
        if any(isinstance(x, Tensor) and x.is_floating_point() for x in tree_leaves(args)):
            args = tree_map_only(Tensor, Pair.of, args)
        kwargs = {k: v.to_real() if isinstance(v, torch.dtype) else v for k, v in kwargs.items()}
        real, imag = (
            map_aggregate(args, lambda x, name=name: getattr(x, name) if isinstance(x, Pair) else x)  # type: ignore[misc]
            for name in ("real", "imag")
        )
        return Pair(operator(*real, **kwargs), operator(*imag, **kwargs))

    return function
