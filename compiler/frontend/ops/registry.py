"""The table of lowerings, and how one is called.

A lowering takes the builder, a `Result` and the operator's positional arguments, defaults filled
in and tensors as views. It gets those keyword-only arguments that it names. If it leaves out one
that matters, and the model sets it, the operator is refused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import torch

from npucc.compiler.frontend.builder import Builder, Unsupported
from npucc.compiler.frontend.tensors import from_torch
from npucc.ir.dtypes import DType
from npucc.ir.view import View

aten = torch.ops.aten

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

_LIBRARY = torch.library.Library("npucc", "FRAGMENT")

# These only say where a tensor lives, or what `Result` says too.
_IMMATERIAL = {"device", "layout", "pin_memory", "non_blocking", "memory_format", "dtype"}


@dataclass(frozen=True)
class ResultType:
    """What PyTorch says the operator's (first) result is."""

    shape: tuple[int, ...]
    dtype: DType
    # PyTorch's examples of the positional arguments, for the few operators that see its layout.
    arguments: Sequence[Any] = field(default=(), compare=False)


def lowers(*operators: Any) -> Callable[[Lowering], Lowering]:
    """Register a lowering for ATen overloads. It keeps them from being decomposed."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, lowering))
        return lowering

    return register


def own_operator(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of PyTorch tensors an operator of ours, which export leaves whole."""

    def define(meaning: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(meaning.__name__ + signature)
        _LIBRARY.impl(name, meaning, "CompositeExplicitAutograd")
        return getattr(torch.ops.npucc, name).default

    return define


def decomposes(*operators: Any) -> Callable[[Lowering], Lowering]:
    """Register a function of PyTorch tensors that does the operators' work with other operators."""

    def register(function: Lowering) -> Lowering:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def lower(
    builder: Builder, operator: Any, examples: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Apply the operator's lowering. `examples` are PyTorch's, of its result and its arguments."""
    lowering = LOWERINGS[operator]
    positional, keywords = list(args), {}
    for argument in operator._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name in _keywords(lowering):
            keywords[argument.name] = value
        elif value != argument.default_value and argument.name not in _IMMATERIAL:
            raise Unsupported(f"with {argument.name}={value!r}")
    expected = _result(*examples)
    result = lowering(builder, expected, *positional, **keywords)
    if isinstance(result, View):
        assert ResultType(result.shape, result.dtype) == expected, f"{operator} was lowered wrongly"
    return result


@cache
def _keywords(lowering: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(lowering).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def _result(example: Any, arguments: Any) -> ResultType | None:
    if isinstance(example, tuple | list):
        return _result(example[0], arguments) if example else None
    if not isinstance(example, torch.Tensor):
        return None
    if not all(isinstance(size, int) for size in example.shape):
        raise Unsupported("with a shape that depends on the data")
    return ResultType(tuple(example.shape), from_torch(example.dtype), arguments)


def axis_of(dim: int, rank: int) -> int:
    """Convert PyTorch's `dim`, which may count from the end."""
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """Convert PyTorch's list of dims, where none means all."""
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({axis_of(dim, rank) for dim in dims}) if rank else []


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """Expand a stride, padding or size that may be given once for all axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values
