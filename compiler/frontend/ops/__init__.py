"""The lowering of each ATen operator: a few lines over the builder."""

from npucc.compiler.frontend.ops import (  # noqa: F401  (each registers its lowerings)
    attention,
    contraction,
    creation,
    indexing,
    int8,
    movement,
    normalization,
    pointwise,
    pooling,
    reduction,
)
from npucc.compiler.frontend.ops.registry import LOWERINGS, lower

__all__ = ["LOWERINGS", "lower"]
