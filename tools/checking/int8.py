"""The value check of a quantised model.

Int8 sums are exact, but a last-bit difference in fp32 can flip one rounding, and flips multiply
from layer to layer until they hide real faults. So PyTorch judges each int8 activation that the
chip stored, and then goes on from the chip's integers instead of its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode

from npucc.compiler.frontend.locations import locate
from npucc.compiler.frontend.ops import int8
from npucc.tools.checking import compare
from npucc.tools.checking.compare import OutputCheck
from npucc.tools.checking.reference import Reference

TIE_STEPS = 2**-10
"""A value this close to the middle between two integers may be rounded to either."""

TRIALS = 4
MULTIPLE = 3
"""Tolerance over the largest effect that other choices at near-ties have in PyTorch."""

_HALF_STEP = 0.5 + compare.DEFAULT_TOLERANCES["float32"] * int8.LIMIT


def is_quantized(module: nn.Module) -> bool:
    return bool(_nodes(module, int8.quantize) or _nodes(module, int8.quantize_channels))


def _nodes(module: nn.Module, target: Any) -> list[Node]:
    graph = getattr(module, "graph", None)
    return [n for n in graph.nodes if n.target is target] if isinstance(graph, Graph) else []


class _Following(TorchDispatchMode):
    """Quantises to the chip's integers where they are known, noting what was to be rounded.

    In a trial, the others' near-ties go all up, all down, and then at random.
    """

    def __init__(
        self, nodes: Sequence[Node], seen: Mapping[str, np.ndarray], trial: int | None = None
    ) -> None:
        super().__init__()
        self.unrounded: dict[Node, np.ndarray] = {}
        self._nodes, self._seen, self._trial = iter(nodes), seen, trial
        self._generator = torch.Generator().manual_seed(trial or 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not int8.quantize:
            return func(*args, **(kwargs or {}))
        node, (x, inverse_scale) = next(self._nodes), args
        if node.name in self._seen:
            self.unrounded[node] = (x * inverse_scale).clamp(-int8.LIMIT, int8.LIMIT).numpy()
            return torch.empty_like(x, dtype=torch.int8).copy_(torch.tensor(self._seen[node.name]))
        if self._trial is not None:
            share_up = {0: 1, 1: 0}.get(self._trial, 0.5)
            is_up = torch.rand(x.shape, generator=self._generator) < share_up
            x = x + torch.where(is_up, TIE_STEPS, -TIE_STEPS) / inverse_scale
        return func(x, inverse_scale)


class Int8Judge:
    """`seen` has the chip's int8 activations, by the name of the node that makes them."""

    def __init__(
        self, reference: Reference, module: nn.Module, seen: Mapping[str, np.ndarray]
    ) -> None:
        self._reference, self._seen = reference, seen
        self._nodes = _nodes(module, int8.quantize)
        following = _Following(self._nodes, seen)
        self._wanted = list(reference.run_under(following).items())
        self._unrounded = following.unrounded

    def verdicts(self, outputs: Sequence[np.ndarray]) -> Iterator[OutputCheck]:
        """One for each output, and one for the first activation that is wrong."""
        yield from (self._output(position, got) for position, got in enumerate(outputs))
        for node, want in self._unrounded.items():
            got = self._seen[node.name].astype(np.float32)
            name = f"the int8 input of {replace(locate(node), operator='a contraction')}"
            basis = "half an int8 step, and the effect of near-ties in unstored activations"
            verdict = compare.compare_array(name, got, want, _HALF_STEP, basis)
            if not verdict.passed:
                tolerance = _HALF_STEP + MULTIPLE * self._trials[1][node]
                verdict = compare.compare_array(name, got, want, tolerance, basis)
            if not verdict.passed:
                yield verdict
                return

    def _output(self, position: int, got: np.ndarray) -> OutputCheck:
        name, want = self._wanted[position]
        tolerance, basis = compare.default_tolerance(want)
        verdict = compare.compare_array(name, got, want, tolerance, basis)
        if verdict.passed or verdict.problem:
            return verdict
        trials = [outputs[position] for outputs in self._trials[0]]
        basis += ", and the effect of near-ties in unstored activations"
        if not compare.is_floating(want):
            unsettled = np.any([trial != want for trial in trials], axis=0)
            return compare.compare_array(name, got, np.where(unsettled, got, want), 0.0, basis)
        spread = max(compare.distance(trial, want, compare.ordinary(want)) for trial in trials)
        verdict = compare.compare_array(name, got, want, tolerance + MULTIPLE * spread, basis)
        return replace(verdict, reference_error=spread)

    @cached_property
    def _trials(self) -> tuple[list[list[np.ndarray]], dict[Node, float]]:
        """Each trial's outputs, and how far any trial moves each stored activation."""
        outputs, spreads = [], dict.fromkeys(self._unrounded, 0.0)
        for trial in range(TRIALS if len(self._unrounded) < len(self._nodes) else 1):
            following = _Following(self._nodes, self._seen, trial)
            outputs.append(list(self._reference.run_under(following).values()))
            for node, values in following.unrounded.items():
                moved = float(np.abs(values - self._unrounded[node]).max())
                spreads[node] = max(spreads[node], moved)
        return outputs, spreads
