"""Signatures tell which lists of ops do the same work on different tensors.

The layers of a deep model have equal signatures, so a pass works out its answer for one of them
and applies it to the others.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from npucc.ir.graph import Generic, Kernel, Location
from npucc.ir.view import Value

_MAX_REWRITES = 8192  # bounds a cache that outlives one compilation


class Signature(NamedTuple):
    """A key for a list of ops, with the values that they mention.

    Two keys are equal if the ops differ only in their locations and their values' names.
    """

    key: Hashable
    values: tuple[Value, ...]  # in order of first mention, so equal keys pair them up


def signature_of(ops: Sequence[Generic], *more: Sequence[Value]) -> Signature:
    """Return the signature of `ops`, together with `more` lists of values, such as results."""
    numbers: dict[Value, int] = {}
    lists = (*(op.mentioned for op in ops), *more)
    uses = [tuple([numbers.setdefault(value, len(numbers)) for value in each]) for each in lists]
    types = [(value.shape, value.dtype, value.space) for value in numbers]
    return Signature((*[op.form for op in ops], *uses, *types), tuple(numbers))


def kernel_signature(kernel: Kernel) -> Signature:
    """Return the signature of a kernel's stages, results, prefetches and schedule."""
    key, values = signature_of(kernel.stages, kernel.results, *kernel.prefetches)
    return Signature((key, kernel.schedule), values)


class _Rewrite(NamedTuple):
    ops: Sequence[Generic]
    values: tuple[Value, ...]
    kernels: Sequence[Kernel]


class RewriteCache:
    """A rewrite cache turns ops into kernels once for each signature, and renames the result."""

    def __init__(self) -> None:
        self._rewrites: dict[Hashable, _Rewrite] = {}

    def rewritten(
        self,
        ops: Sequence[Generic],
        rewrite: Callable[[], Sequence[Kernel]],
        facts: Callable[[Sequence[Value]], Hashable],
    ) -> Sequence[Kernel]:
        """Return what `rewrite` gives, without calling it if it has run on equal ops.

        `facts` is given the ops' values, and returns all else that `rewrite` depends on. The
        kernels may use only the places of `ops`, with any operators' names, and only their values,
        or new ones that are named `VALUE.suffix` after those.
        """
        signature, places = signature_of(ops), [_place(op.location) for op in ops]
        operators = tuple([op.location.operator for op in ops])
        key = signature.key, operators, tuple(map(places.index, places)), facts(signature.values)
        if (first := self._rewrites.get(key)) is None:
            if len(self._rewrites) >= _MAX_REWRITES:
                self._rewrites.clear()
            first = self._rewrites[key] = _Rewrite(ops, signature.values, rewrite())
            return first.kernels
        values = dict(zip(first.values, signature.values, strict=True))
        for new in (op.result for k in first.kernels for op in k.stages if op.result not in values):
            stem, _, suffix = new.name.rpartition(".")
            origin = next(value for value in first.values if value.name == stem)
            values[new] = replace(new, name=f"{values[origin].name}.{suffix}")
        unchanged = dict(zip(map(id, first.ops), ops, strict=True))
        locations = {
            _place(old.location): new.location for old, new in zip(first.ops, ops, strict=True)
        }

        def moved(op: Generic) -> Generic:
            location = locations[_place(op.location)]
            if location.operator != op.location.operator:
                location = replace(location, operator=op.location.operator)
            return op.renamed(values, location)

        return [
            Kernel(
                tuple([unchanged.get(id(op)) or moved(op) for op in kernel.stages]),
                tuple([values[value] for value in kernel.results]),
                kernel.schedule,
                tuple([(values[constant], values[copy]) for constant, copy in kernel.prefetches]),
            )
            for kernel in first.kernels
        ]


def _place(location: Location) -> tuple[str, str, int, str, int]:
    return location.module, location.file, location.line, location.phase, location.task
