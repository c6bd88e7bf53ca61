"""The part of the IR that a plugin's pass may use. `docs/guides/plugins.md` lists its fields."""

from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.scalar import Body, Combiner, Step
from npucc.ir.view import Value, View

__all__ = [
    "Access",
    "Affine",
    "Body",
    "Combiner",
    "DType",
    "Generic",
    "Graph",
    "Kernel",
    "Step",
    "Value",
    "View",
]
