"""Which formats each layer gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from npucc.ir.dtypes import DType
from npucc.ir.formats import Format
from npucc.ir.graph import Generic

WHOLE_ROW = -1
# The operators that are a model's layers. Others only use a product, as a Fourier transform does.
_PRODUCTS = ("mm", "mv", "matmul", "linear", "dot", "convolution", "attention")


@dataclass(frozen=True)
class Storage:
    """A weight's format. A checkpoint may have a block, a type of scale and zeros of its own."""

    format: Format
    block: int = 0
    scale_dtype: DType | None = None
    has_zeros: bool = False


class Codes(NamedTuple):
    """A weight that is (elements - zeros) * scales * factor. The arrays have the weight's shape."""

    elements: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    factor: np.ndarray | None = None


Checkpoint = Mapping[str, Callable[[], Codes]]  # by parameter


@dataclass(frozen=True)
class Choice:
    activations: Format | None = None
    weights: Storage | None = None
    cache: Format | None = None
    sparsity: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rule:
    """Changes the choice of the modules whose paths have a run of names that `pattern` matches."""

    pattern: str
    changes: Mapping[str, Any]
    place: str = ""  # where a user wrote it

    def matches(self, module: str) -> bool:
        return fnmatchcase(f".{module}.", f"*.{self.pattern}.*")


def choice_for(module: str, rules: Sequence[Rule]) -> Choice:
    """Apply the rules in order, so that a later one wins."""
    choice = Choice()
    for rule in rules:
        choice = replace(choice, **rule.changes) if rule.matches(module) else choice
    return choice


def is_layer(op: Generic) -> bool:
    """Say whether an op is a product of the model's own, in floating point or on integers."""
    is_product = any(word in op.location.operator for word in _PRODUCTS)
    return op.is_contraction and not op.is_one_hot and (is_product or not op.location.operator)
