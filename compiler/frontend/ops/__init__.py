"""The lowering of each ATen operator: a few lines over the builder."""

from npucc.compiler.frontend.ops import (  # noqa: F401  (each registers its lowerings)
    attention,
    caches,
    collectives,
    composite,
    contraction,
    convolution,
    creation,
    gradients,
    indexing,
    int8,
    linalg,
    movement,
    normalization,
    padding,
    pointwise,
    pooling,
    quantized,
    reduction,
    resampling,
    scan,
    sorting,
    special,
)
from npucc.compiler.frontend.ops.registry import LOWERINGS, lower

__all__ = ["LOWERINGS", "lower"]
