"""What chips that each hold a part of one model exchange.

In PyTorch each acts as if the other chips held the same values, which gives the right shapes.
"""

from torch import Tensor

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.registry import ResultType, lowers, own_operator
from npucc.ir.isa import Pattern
from npucc.ir.view import View


@own_operator("(Tensor x, int chips) -> Tensor")
def all_reduce(x: Tensor, chips: int) -> Tensor:
    """Return the sum of every chip's `x`."""
    return x * chips


@own_operator("(Tensor x, int chips) -> Tensor")
def all_gather(x: Tensor, chips: int) -> Tensor:
    """Return every chip's `x`, along a new first axis."""
    return x.expand(chips, *x.shape).contiguous()


@lowers(all_reduce)
def _all_reduce(b: Builder, result: ResultType, x: View, chips: int) -> View:
    return b.exchanged(x, Pattern.ALL_REDUCE)


@lowers(all_gather)
def _all_gather(b: Builder, result: ResultType, x: View, chips: int) -> View:
    """Lower an all-gather.

    A chip fills every part, so that all run the same code. The others' parts then arrive.
    """
    return b.exchanged(x.unsqueeze(0).expand(result.shape), Pattern.ALL_GATHER)
