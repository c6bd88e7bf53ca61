"""The extra vector work of an online softmax."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npucc.compiler.tile_passes.window import Window
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Body, Step, to_literal

_F32 = DType.F32
_FIRST, _SECOND = Step("input", _F32, literal=0), Step("input", _F32, literal=1)
# Not minus infinity: a tile that is all masked must give exp(-inf - peak) = 0, and not NaN.
_LOWEST = Step("constant", _F32, literal=to_literal(float(np.finfo(np.float32).min), _F32))


class Rescaler:
    """The commands over the running maximum `peak`, and `factor`, a tile of the same shape."""

    def __init__(self, window: Window, peak: Box, factor: str) -> None:
        self._window, self._peak, self._factor = window, peak, factor

    def start(self) -> isa.Vector:
        return self._vector(self._peak, self._peak, [], [_LOWEST])

    def remember(self) -> isa.Vector:
        """Save the maximum, before it takes in a tile."""
        return self._vector(self._peak, None, [self._peak], [_FIRST])

    def factor(self) -> isa.Vector:
        """Work out, after that, by how much the sums so far must shrink."""
        power = [_FIRST, _SECOND, Step("sub", _F32, (0, 1)), Step("exp", _F32, (2,))]
        return self._vector(self._peak, None, [None, self._peak], power)

    def correct(self, total: Box) -> isa.Vector:
        """Bring a sum to the new maximum."""
        product = [_FIRST, _SECOND, Step("mul", _F32, (0, 1))]
        return self._vector(total, total, [total, None], product)

    def _vector(
        self, over: Box, output: Box | None, inputs: Sequence[Box | None], steps: Sequence[Step]
    ) -> isa.Vector:
        """Return a pointwise command over the loops of `over`. None stands for the factor."""
        window = self._window
        loops = [
            loop for axis in over.axes for loop in axis.coord.variables if window.tiles[loop] > 1
        ]

        def operand(box: Box | None) -> isa.Operand:
            placed = window.operand(box or self._peak, loops)
            return placed if box else replace(placed, buffer=self._factor)

        return isa.Vector(
            extents=tuple(window.sizes[loop] for loop in loops),
            outputs=(operand(output),),
            combiners=(None,),
            inputs=tuple(map(operand, inputs)),
            ramps=(),
            body=Body(tuple(steps), (len(steps) - 1,)),
            accumulate=Affine(),
        )
