"""The value check: our outputs against eager PyTorch, within a multiple of its own error."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from torch import nn

from npucc import progress
from npucc.errors import Error
from npucc.tools.checking import compare
from npucc.tools.checking.compare import Check, OutputCheck
from npucc.tools.checking.int8 import Int8Judge, is_quantized
from npucc.tools.checking.reference import Reference

MULTIPLES = {"float64": 8, "float32": 8, "float16": 4, "bfloat16": 4}
"""Tolerance over PyTorch's error. 16-bit sums run in fp32, so their order matters less."""

FEW_VALUES = 64
"""With fewer distinct values than this, PyTorch's error can be small by luck."""

PERTURBED_RUNS = 4


def check_outputs(
    module: nn.Module,
    args: Sequence[Any],
    outputs: Sequence[np.ndarray],
    kwargs: Mapping[str, Any] | None = None,
    activations: Mapping[str, np.ndarray] | None = None,
    updated: Mapping[str, str | int] | None = None,
) -> Check:
    """Compare `outputs`, in pytree order, with the tensors that `module(*args, **kwargs)` gives.

    They end with the tensors that it changes in place, which `updated` names as `Reference` asks.
    `activations` are the int8 ones that the chip stored, if the module is quantised.
    """
    with progress.task("Checking against PyTorch"):
        reference = Reference(module, args, kwargs or {}, updated)
        if len(outputs) != len(reference.outputs):
            problem = f"there are {len(outputs)}, but PyTorch returns {len(reference.outputs)}"
            return Check((compare.mismatch("outputs", problem),))
        if is_quantized(module):
            return Check(tuple(Int8Judge(reference, module, activations or {}).verdicts(outputs)))
        judge = _Judge(reference)
        return Check(tuple(judge.verdict(i, np.asarray(got)) for i, got in enumerate(outputs)))


class _Judge:
    def __init__(self, reference: Reference) -> None:
        self._wanted = list(reference.outputs.items())
        self._perturbed = cache(reference.perturbed)
        self._exact: list[np.ndarray] | None = None
        if any(compare.is_floating(want) for _, want in self._wanted):
            try:
                self._exact = reference.in_float64()
            except Error:
                self._exact = None  # a bit cast, say; each verdict's basis then says so

    def verdict(self, position: int, got: np.ndarray) -> OutputCheck:
        name, want = self._wanted[position]
        if not compare.is_floating(want):
            return compare.compare_array(name, got, want, 0.0, "equality")
        if self._exact is None or self._exact[position].shape != want.shape:
            tolerance, basis = compare.default_tolerance(want)
            basis += ", since the model does not run alike in float64"
            return compare.compare_array(name, got, want, tolerance, basis)
        exact, ordinary = self._exact[position], compare.ordinary(want)

        def within_multiple_of(error: float, source: str) -> OutputCheck:
            multiple = MULTIPLES[want.dtype.name]
            step = compare.rounding_step(want.dtype, compare.scale(want))
            basis = f"{multiple} × {source if error > step else 'one rounding step'}"
            verdict = compare.compare_array(name, got, want, multiple * max(error, step), basis)
            return replace(verdict, reference_error=error)

        error = compare.distance(want, exact, ordinary)
        verdict = within_multiple_of(error, "PyTorch's own error against float64")
        if verdict.passed or verdict.problem or len(np.unique(exact)) >= FEW_VALUES:
            return verdict
        trials = (self._perturbed(trial)[position] for trial in range(PERTURBED_RUNS))
        spread = max(compare.distance(trial, exact, ordinary) for trial in trials)
        if spread <= error:
            return verdict
        return within_multiple_of(spread, "PyTorch's error in float64 runs with other rounding")
