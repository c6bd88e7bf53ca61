"""Running PyTorch code with a float64 shadow of every tensor that it computes.

The code sees its tensors in their own types, so whatever it derives from those stays as it is:
an epsilon, a mask value or a branch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from npucc.compiler.frontend.ops import int8
from npucc.compiler.frontend.ops.grouped import as_grouped_mm
from npucc.compiler.frontend.tensors import as_real

aten = torch.ops.aten

# The shadows of these are rounded to give the results too, which halves the work.
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}
_PRODUCTS |= {int8.int8_matmul.overloadpacket, int8.int8_convolution.overloadpacket}
_WRITTEN_IN_SILENCE = {"running_mean", "running_var"}  # their schemas do not say so
_OWN_NAMESPACES = {"aten", "prims", "npucc"}


class FollowingControlFlow(TorchDispatchMode):
    """A mode that also sees the operators inside `torch.cond` and `torch.while_loop`."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.HigherOrderOperator):
            return self.call(func, args, kwargs or {})
        with self:
            if func.name() == "cond":
                predicate, if_true, if_false, operands = args
                return (if_true if predicate else if_false)(*operands)
            test, body, carried, others = args
            while test(*carried, *others):
                carried = body(*carried, *others)
            return tuple(carried)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Float64Shadow(FollowingControlFlow):
    """Runs every operator a second time, in float64 and on the shadows of its operands."""

    def __init__(self) -> None:
        super().__init__()
        self.float_types: set[torch.dtype] = set()  # all that the code uses
        self._by_storage: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def shadow_of(self, tensor: Tensor, is_written: bool = False) -> Tensor:
        """Give the tensor as it is when nothing is rounded. Only a written one is kept."""
        if tensor.layout is not torch.strided:
            return widened(tensor)
        if tensor.is_conj():
            return self.shadow_of(tensor.conj(), is_written).conj()
        if tensor.is_complex():
            return torch.view_as_complex(self.shadow_of(torch.view_as_real(tensor), is_written))
        storage, dtype = tensor.untyped_storage(), widened(tensor.dtype)
        size = storage.nbytes() // tensor.element_size()
        whole = self._by_storage.get(storage)
        if whole is None or (whole.dtype, whole.numel()) != (dtype, size):
            if not is_written:
                return widened(tensor.detach())
            whole = tensor.detach().as_strided((size,), (1,), 0).to(dtype, copy=True)
            self._by_storage[storage] = whole
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not _computes_elements(func):
            return func(*args, **kwargs)
        if func is aten.embedding.default and args[0].untyped_storage() not in self._by_storage:
            return self._looked_up(*args[:2])
        operands = list(tensors_in((args, tuple(kwargs.values()))))
        names = [formal.name for formal in func._schema.arguments]
        written = written_arguments(func)

        def shadowed(name: str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [shadowed(name, each) for each in value]
            return self.shadow_of(value, name in written) if isinstance(value, Tensor) else value

        wide_args = list(map(shadowed, names, args))
        wide_kwargs = {name: shadowed(name, value) for name, value in kwargs.items()}
        try:
            wide = call_in_float64(func, wide_args, wide_kwargs, self.float_types)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            if written:
                raise
            return self._noted(func(*args, **kwargs), operands)  # it has no float64 form
        if func.overloadpacket in _PRODUCTS and not written:
            dtype = operands[0].dtype if as_real(operands[0]).is_floating_point() else wide.dtype
            result = _mapped(wide, lambda each: each.to(dtype, copy=True))
        else:
            result = func(*args, **kwargs)
        if isinstance(result, bool | int | float):
            return wide
        taken = {each.untyped_storage() for each in operands if each.layout is torch.strided}
        for own, shadow in zip(_as_list(result), _as_list(wide), strict=True):
            is_dense = isinstance(own, Tensor) and own.layout is torch.strided
            is_new = is_dense and own.untyped_storage() not in taken
            if is_new and isinstance(shadow, Tensor) and own.shape == shadow.shape:
                self._keep(own, widened(shadow))
        return self._noted(result, operands)

    def _looked_up(self, table: Tensor, indices: Tensor) -> Tensor:
        """Take rows of a table that has no shadow, without widening all the others."""
        rows = aten.embedding.default(table, indices)
        self._keep(rows, widened(aten.embedding.default(table, self.shadow_of(indices))))
        return self._noted(rows, [])

    def _noted(self, result: Any, operands: list[Tensor]) -> Any:
        tensors = (*operands, *tensors_in(result))
        self.float_types.update(each.dtype for each in tensors if each.is_floating_point())
        return result

    def _keep(self, tensor: Tensor, shadow: Tensor) -> None:
        tensor, shadow = as_real(tensor), as_real(shadow)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        lies_alike = (shadow.stride(), shadow.storage_offset()) == (tensor.stride(), 0)
        if lies_alike and tensor.numel() == size and shadow.dtype == widened(tensor.dtype):
            self._by_storage[tensor.untyped_storage()] = shadow.as_strided((size,), (1,))
        else:
            self.shadow_of(tensor, is_written=True).copy_(shadow)


class _Widening(TorchDispatchMode):
    """Keeps the inside of a user's operator in float64, whatever it casts to."""

    def __init__(self, float_types: set[torch.dtype]) -> None:
        super().__init__()
        self._float_types = float_types

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._float_types.update(v for v in kwargs.values() if isinstance(v, torch.dtype))
        return call_in_float64(func, args, kwargs, self._float_types)


def call_in_float64(func: Any, args: Any, kwargs: Any, float_types: set[torch.dtype]) -> Any:
    """Call an operator with float64 for every floating type. Equal elements keep their order."""
    args, kwargs = widened(args), {name: widened(value) for name, value in kwargs.items()}
    with _default_dtype(torch.float64):
        if func in _IN_ORDER:
            return _IN_ORDER[func](*args, **kwargs)
        if func.namespace in _OWN_NAMESPACES or not list(tensors_in(args)):
            return func(*args, **kwargs)
        with _Widening(float_types):
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def widened(value: Any) -> Any:
    """Give a tensor or a dtype, or a list of them, with float64 for a floating type."""
    if isinstance(value, tuple | list):
        return [widened(each) for each in value]
    if isinstance(value, torch.dtype):
        return (
            torch.float64
            if value.is_floating_point
            else torch.cdouble
            if value.is_complex
            else value
        )
    return value.to(widened(value.dtype)) if isinstance(value, Tensor) else value


@cache
def _computes_elements(func: Any) -> bool:
    """Say whether an operator does more than view a tensor or ask about its shape or type."""
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return False
    gives_tensors = any("Tensor" in str(each.type) for each in func._schema.returns)
    return gives_tensors or func._schema.is_mutable or torch.Tag.data_dependent_output in func.tags


@cache
def written_arguments(func: Any) -> set[str]:
    return {
        formal.name
        for formal in func._schema.arguments
        if (formal.alias_info and formal.alias_info.is_write) or formal.name in _WRITTEN_IN_SILENCE
    }


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _mapped(result: Any, function: Any) -> Any:
    if isinstance(result, Tensor):
        return function(result)
    return tuple(None if each is None else function(each) for each in result)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, **given: Any) -> Any:
    settings = {"dim": dim, "descending": descending} | given | {"stable": True}
    return aten.sort.stable(x, **settings)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any) -> Any:
    ordered = _sort(x, dim, largest)
    return tuple(each.narrow(dim, 0, k).contiguous() if x.dim() else each for each in ordered)


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    kth = (each.narrow(dim, k - 1, 1) if x.dim() else each for each in _sort(x, dim))
    return tuple((each if keepdim else each.squeeze(dim)).contiguous() for each in kth)


# PyTorch may pick any of several equal elements. These pick the one that the NPU does.
_IN_ORDER: dict[Any, Any] = {
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _topk,
    aten.kthvalue.default: _kthvalue,
    aten._grouped_mm.default: as_grouped_mm,  # and this one has no float64 of its own
}
