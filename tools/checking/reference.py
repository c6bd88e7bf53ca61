"""A model's outputs from eager PyTorch: as it is, in float64, and in float64 with other rounding.

Every run is on a copy, so the user's module and inputs never change. The copy shares the
parameters wherever it can, so that no second set of weights is held.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from npucc.compiler.frontend.user_code import copy_with, tensors_of, user_code
from npucc.errors import Error

Convert = Callable[[torch.Tensor], torch.Tensor]


class Reference:
    """Runs `module(*args, **kwargs)`. Outputs are named by their path, in pytree order.

    After them come the `updated` tensors as the run leaves them. Each is given by its name, with
    its path in the module or its position among the call's tensors.
    """

    def __init__(
        self,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        updated: Mapping[str, str | int] | None = None,
    ) -> None:
        self._updated = updated or {}
        self._call = (module, tuple(args), dict(kwargs))
        self._tensors = tensors_of(self._call)
        if any(tensor.is_meta for tensor in self._tensors):
            raise Error("A model without weights has no values to check.")
        self._shared = {id(parameter): parameter for parameter in module.parameters()}
        try:
            self.outputs = self._run(torch.clone, _GuardParameters(self._shared.values()))
        except Error as error:
            if not isinstance(error.__cause__, _ParameterWriteError):
                raise
            self._shared = {}
            self.outputs = self._run(torch.clone, _GuardParameters(()))

    def in_float64(self) -> list[np.ndarray]:
        """The outputs when every operation is done in float64."""
        return self._run_widened(_widen, None)

    def perturbed(self, trial: int) -> list[np.ndarray]:
        """As `in_float64`, with every input, weight and result moved by up to a rounding step.

        The step is that of the model's coarsest dtype. Each trial moves the values differently.
        """
        steps = [torch.finfo(t.dtype).eps for t in self._tensors if t.is_floating_point()]
        step = max(steps, default=torch.finfo(torch.float32).eps)
        rounding = _OtherRounding(step, trial)
        return self._run_widened(rounding.operand, rounding.result)

    def run_under(self, mode: AbstractContextManager) -> dict[str, np.ndarray]:
        """The outputs of one more run, in which `mode` may change what operators do."""
        return self._run(torch.clone, mode)

    def _run_widened(self, convert: Convert, round_result: Convert | None) -> list[np.ndarray]:
        if self._shared:
            try:
                return list(self._run(convert, _Widened(convert, round_result)).values())
            except Error:
                # Some layers, such as LSTM, compare dtypes before any operation can widen them.
                self._shared = {}
        return list(self._run(convert, _Widened(convert, round_result)).values())

    def _run(self, convert: Convert, mode: AbstractContextManager) -> dict[str, np.ndarray]:
        with user_code("Running the model in PyTorch"), torch.no_grad():
            module, args, kwargs = copy_with(
                self._call, lambda t: t if id(t) in self._shared else convert(t.detach())
            )
            with torch.random.fork_rng(devices=[]):
                state = torch.get_rng_state()
                with mode:
                    result = module(*args, **kwargs)
                if not torch.equal(state, torch.get_rng_state()):
                    raise Error(
                        "The model draws random numbers, so its values cannot be checked. "
                        "If that is dropout, call .eval() on the module."
                    )
        leaves, _ = pytree.tree_flatten_with_path(result)
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        updated = {
            name: _to_numpy(given[at] if isinstance(at, int) else attrgetter(at)(module))
            for name, at in self._updated.items()
        }
        return {
            f"output{pytree.keystr(path)}": _to_numpy(leaf)
            for path, leaf in leaves
            if isinstance(leaf, torch.Tensor)
        } | updated


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor.clone()


class _OtherRounding:
    """Rounds float64 values to the model's precision by way of a randomly stretched grid.

    Unlike noise, this keeps equal values equal and copies exact, so `x == x.max()` still finds
    the maximum. Whole numbers stay as they are, since they serve as counts, masks and indices.
    """

    def __init__(self, step: float, seed: int) -> None:
        self._step = step
        self._random = random.Random(seed)
        self._operand_stretch = self._random.uniform(1, 2)

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        """An input or weight, moved the same way each time it is read."""
        if not tensor.is_floating_point():
            return tensor.clone()
        return self._moved(tensor.double(), self._operand_stretch)

    def result(self, values: torch.Tensor) -> torch.Tensor:
        """A computed tensor, moved where it needs rounding, and anew for each operation."""
        moved = self._moved(values, self._random.uniform(1, 2))
        return torch.where(_rounded(values, self._step) == values, values, moved)

    def _moved(self, values: torch.Tensor, stretch: float) -> torch.Tensor:
        moved = _rounded(_rounded(values * stretch, 2 * self._step) / stretch, self._step)
        return torch.where(moved.isfinite() & (values != values.round()), moved, values)


def _rounded(values: torch.Tensor, step: float) -> torch.Tensor:
    """To the precision whose neighbour of 1 is `1 + step`, by Veltkamp's splitting."""
    spread = values * (step / torch.finfo(torch.float64).eps + 1)
    return spread - (spread - values)


class _ParameterWriteError(Exception):
    """The model is about to change a parameter that it shares with the user's module."""


class _GuardParameters(TorchDispatchMode):
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self._storages = {parameter.untyped_storage().data_ptr() for parameter in parameters}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for position, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                actual = args[position] if position < len(args) else kwargs.get(formal.name)
                written = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(actual)}
                if written & self._storages:
                    raise _ParameterWriteError
        return func(*args, **(kwargs or {}))


class _Widened(TorchDispatchMode):
    """Widens operands one operation at a time, which also overrides casts in the model's code."""

    def __init__(self, convert: Convert, round_result: Convert | None = None) -> None:
        super().__init__()
        self._convert = convert
        self._round_result = round_result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(self._widened, (args, kwargs or {}))
        result = pytree.tree_map(self._widened, func(*args, **kwargs))
        if self._round_result and not func.is_view:
            for tensor in tensors_of(result):
                if tensor.is_floating_point():
                    tensor.copy_(self._round_result(tensor))
        return result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value if value.dtype == torch.float64 else self._convert(value)
        return value
