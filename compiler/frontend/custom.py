"""Operators that users add."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload, OpOverloadPacket
from torch.library import CustomOpDef

from npucc.compiler.frontend.ops.registry import DECOMPOSITIONS, LOWERINGS
from npucc.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])


def register_op(operator: Any) -> Callable[[Function], Function]:
    """Decorate a function that does `operator`'s work with operators that the NPU runs.

    `operator` is a `torch.library.custom_op`, or one of `torch.ops`. The function takes the same
    arguments, and is traced in its place wherever a model calls it. A later one replaces it.
    """
    overload = _overload(operator)
    if overload in LOWERINGS:
        raise Error(f"{overload} already runs on the NPU. Register an operator of your own.")
    if overload._schema.is_mutable:
        raise Error(
            f"{overload} changes an argument in place, so it cannot be registered. Make it return "
            "the new content, and store that with copy_."
        )

    def register(function: Function) -> Function:
        if not callable(function):
            raise Error(f"register_op({overload}) decorates a function, not {function!r}.")
        DECOMPOSITIONS[overload] = function
        return function

    return register


def _overload(operator: Any) -> OpOverload:
    if isinstance(operator, CustomOpDef):
        return operator._opoverload
    if isinstance(operator, OpOverloadPacket):
        first, *others = names = operator.overloads()
        if others:
            raise Error(
                f"{operator} has the overloads {', '.join(names)}. Name one, as in "
                f"torch.ops.{operator}.{first}."
            )
        return getattr(operator, first)
    if isinstance(operator, OpOverload):
        return operator
    raise Error(
        f"register_op takes a torch.library.custom_op or one of torch.ops, not "
        f"{getattr(operator, '__name__', repr(operator))}. A plain function needs no registering."
    )
