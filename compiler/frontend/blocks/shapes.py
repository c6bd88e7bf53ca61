"""Answers calls into PyTorch with tensors that have no values, running each distinct call once.

Working out a result's shape takes PyTorch far longer than looking it up, and the layers of a model
make the same few calls.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

_ATTRIBUTES = "shape ndim dtype device layout requires_grad is_cuda is_cpu is_meta is_nested"
_METHODS = "size dim stride numel is_contiguous is_floating_point is_complex element_size __len__"
# These ask about a tensor's layout, and compute nothing.
QUERIES = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(torch.numel, torch.is_floating_point, torch.is_complex, torch.finfo, torch.device),
    )
)

# The functions of these depend on nothing but their arguments and PyTorch's settings.
_OWN_MODULES = ("torch", "torch._tensor", "torch.functional", "torch.nn.functional")
# Their results hold values from the host, which later calls may read.
_FROM_HOST = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_ATOMS = frozenset(
    (int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_META = torch.device("meta")


@dataclass(frozen=True)
class Symbol:
    """A size that follows a dynamic axis. Unlike a `SymInt`, it can be part of a key."""

    expression: Any
    size: torch.SymInt = field(compare=False)


def _keyed(size: Any) -> Any:
    if type(size) is int:
        return size
    if size.node.hint is None:  # it depends on data
        raise NotPlain
    return Symbol(size.node.expr, size) if size.node.expr.free_symbols else int(size.node.expr)


def _size(key: Any) -> Any:
    return key.size if type(key) is Symbol else key


class Layout(NamedTuple):
    """A layout is all that a call can learn about a tensor that has no values."""

    shape: tuple[int | Symbol, ...]
    strides: tuple[int | Symbol, ...]
    offset: int | Symbol
    dtype: torch.dtype
    device: torch.device
    storage_bytes: int | Symbol
    requires_grad: bool  # last, since comparisons leave it out


class ReturnedTensor(NamedTuple):
    """A result describes one tensor that a call returns."""

    layout: Layout
    # Whose memory it lies in. The call's tensors are numbered, and then its results.
    storage: int
    is_argument: bool  # whether it is that very tensor, as after an operation in place


@dataclass(frozen=True, eq=False)
class Call:
    """A call is a function of PyTorch with all its constants, and the layouts of its tensors."""

    work: int  # equal for calls that differ only in which tensors require gradients
    function: Callable[..., Any]
    arguments: Any  # positional and named, with a `_Hole` for each tensor
    results: tuple[ReturnedTensor, ...]
    nesting: Any  # of the results
    changed: tuple[int, ...]  # the numbers of the tensors that it writes to

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Make the call for real, and return its results as a flat list."""
        returned = _called(self.function, self.arguments, tensors)
        return [] if returned is None else tree_flatten(returned)[0]

    def stand_ins(self, tensors: Sequence[Tensor], mode: FakeTensorMode | None) -> list[Tensor]:
        """Return results that have the right layouts and share memory rightly, without running."""
        made = list(tensors)
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            for layout, storage, is_argument in self.results:
                shared = made[storage] if storage < len(made) else None
                made.append(made[storage] if is_argument else _empty(layout, shared, mode))
        return made[len(tensors) :]

    def nested(self, results: list[Tensor]) -> Any:
        """Return the results as the function does."""
        if self.nesting is None:
            return results[0] if results else None
        return tree_unflatten(results, self.nesting)


class NotPlain(Exception):
    """An argument is more than a constant or a dense tensor without values."""


class _Hole:
    """Stands for a tensor among a call's arguments."""


class Calls:
    """This is the table of the distinct calls that have been seen."""

    def __init__(self, layout_of: Callable[[Tensor], Layout]) -> None:
        self._layout_of = layout_of
        self._calls: dict[Hashable, Any] = {}
        self._works: dict[Hashable, int] = {}
        self._mode = FakeTensorMode()  # has no symbols, so a shape that depends on values raises

    def follow_dynamic_axes(self, mode: FakeTensorMode) -> None:
        """Try calls with the symbols of an export, if it has any."""
        if mode.shape_env and mode.shape_env.backed_var_to_val:
            self._mode = mode

    def find(self, function: Any, args: Any, kwargs: Any) -> tuple[Call | None, list[Tensor]]:
        """Return the call and its tensors. There is no call if only running it will do."""
        tensors: list[Tensor] = []
        try:
            constants = _key((args, *kwargs.items()), tensors)
            layouts = tuple([self._layout_of(tensor) for tensor in tensors])
        except NotPlain:
            return None, tensors
        key = function, constants, layouts, torch.is_grad_enabled()
        if (call := self._calls.get(key, _Hole)) is _Hole:
            work = function, constants, tuple(layout[:-1] for layout in layouts)
            number = self._works.setdefault(work, len(self._works))
            arguments = _mapped((args, tuple(kwargs.items())), Tensor, lambda _: _Hole())
            call = self._calls[key] = self._tried(number, function, arguments, layouts)
        return call, tensors

    def _tried(
        self, work: int, function: Any, arguments: Any, layouts: Sequence[Layout]
    ) -> Call | None:
        """Run the call on tensors of its own, where it can do no harm, and note what it does."""
        if not _is_pytorchs(function):
            return None
        symbols = self._mode.shape_env
        unnoticed = symbols.ignore_fresh_unbacked_symbols() if symbols else nullcontext()
        with _disable_current_modes(), unnoticed:
            tensors = [_empty(layout, None, self._mode) for layout in layouts]
            mark_derived(tensors)
            try:
                versions = [tensor._version for tensor in tensors]
                with self._mode:
                    returned = _called(function, arguments, tensors)
                leaves, nesting = tree_flatten(() if returned is None else returned)
                after = [layout_of_fake(tensor) for tensor in (*tensors, *leaves)]
            except Exception:  # the real call will raise it where the model can see it
                return None
            changed = tuple(n for n, each in enumerate(tensors) if each._version != versions[n])
        is_reshaped = any(old[:-1] != new[:-1] for old, new in zip(layouts, after, strict=False))
        if is_reshaped or not (leaves or changed) or len(set(map(id, leaves))) < len(leaves):
            return None
        storages = [storage_of(tensor) for tensor in (*tensors, *leaves)]
        results = tuple(
            ReturnedTensor(after[n], storages.index(storages[n]), any(leaf is t for t in tensors))
            for n, leaf in enumerate(leaves, len(tensors))
        )
        is_nested = returned is not None and not nesting.is_leaf()
        return Call(work, function, arguments, results, nesting if is_nested else None, changed)


def _is_pytorchs(function: Any) -> bool:
    if isinstance(function, OpOverload | OpOverloadPacket):
        return True
    owner = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
    module = getattr(getattr(owner, "__objclass__", owner), "__module__", None) or ""
    return function not in _FROM_HOST and (module in _OWN_MODULES or module.startswith("torch._C"))


def _key(value: Any, tensors: list[Tensor]) -> Any:
    """Return a key that tells 1 from 1.0 and True, and 0.0 from -0.0, and collect the tensors."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is tuple or kind is list or kind is torch.Size:
        return (kind, *[_key(each, tensors) for each in value])
    if isinstance(value, Tensor):
        tensors.append(value)
        return _Hole
    if kind is slice:
        return (kind, *[_key(each, tensors) for each in (value.start, value.stop, value.step)])
    if kind is float or kind is bool or isinstance(value, np.floating | np.integer):
        return kind, repr(value)
    if kind is torch.SymInt:
        return _keyed(value)
    raise NotPlain


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Copy nested arguments, with `function` applied to those of `kind` in `_key`'s order."""
    if type(value) in (tuple, list):
        return type(value)([_mapped(each, kind, function) for each in value])
    if type(value) is slice:
        return slice(*_mapped((value.start, value.stop, value.step), kind, function))
    return function(value) if isinstance(value, kind) else value


def _called(function: Callable[..., Any], arguments: Any, tensors: Sequence[Tensor]) -> Any:
    given = iter(tensors)
    args, named = _mapped(arguments, _Hole, lambda _: next(given))
    return function(*args, **dict(named))


def layout_of_fake(tensor: Any) -> Layout:
    """Return the layout of a tensor that is being traced."""
    if type(tensor) is not FakeTensor or tensor.constant is not None:
        raise NotPlain
    return _layout(tensor, tensor.fake_device)


def _layout_of_meta(tensor: Tensor) -> Layout:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_meta:
        raise NotPlain
    return _layout(tensor, _META)


def _layout(tensor: Tensor, device: torch.device) -> Layout:
    dtype = tensor.dtype
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or dtype.is_complex:
        raise NotPlain
    shape, strides = tuple(map(_keyed, tensor.shape)), tuple(map(_keyed, tensor.stride()))
    offset, size_bytes = _keyed(tensor.storage_offset()), _keyed(tensor.untyped_storage().nbytes())
    return Layout(shape, strides, offset, dtype, device, size_bytes, tensor.requires_grad)


def storage_of(tensor: Tensor) -> int:
    """Return a number that tensors share if they lie in the same memory, while they live."""
    return tensor.untyped_storage()._cdata


def _empty(layout: Layout, shared: Tensor | None, mode: FakeTensorMode | None) -> Tensor:
    with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
        if shared is None:
            shared = torch.empty(_size(layout.storage_bytes), dtype=torch.uint8, device=_META)
        tensor = torch.empty((), dtype=layout.dtype, device=_META)
        shape, strides = ([*map(_size, sizes)] for sizes in (layout.shape, layout.strides))
        tensor.set_(shared.untyped_storage(), _size(layout.offset), shape, strides)
    if mode is None:
        return tensor
    return FakeTensor(mode, tensor, layout.device, requires_grad=layout.requires_grad)


class _Derived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mark_dirty(*tensors)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("a stand-in has no gradient")


def mark_derived(tensors: Sequence[Tensor]) -> None:
    """Make stand-ins that require gradients count as computed, so they may be changed in place."""
    if tensors := [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]:
        with _disable_current_modes(), torch.enable_grad():
            for tensor in tensors:
                tensor.requires_grad_(False)
            anchor = torch.empty((), device=_META, requires_grad=True)
            _Derived.apply(anchor, *tensors)


class _MetaCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls = Calls(_layout_of_meta)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in QUERIES and not (
            torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        ):
            with torch._C.DisableTorchFunction():
                call, tensors = self._calls.find(func, args, kwargs)
                if call and tensors and all(r.layout.device == _META for r in call.results):
                    return call.nested(call.stand_ins(tensors, None))
        return func(*args, **kwargs)


@contextmanager
def quick_meta_calls() -> Iterator[None]:
    """Look up the results of repeated calls on meta tensors, while gradients are off."""
    with torch.no_grad(), _MetaCalls():
        yield
