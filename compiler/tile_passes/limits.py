"""A kernel's bounds as index arithmetic: tables are loaded first, and read where loops stand."""

from collections.abc import Iterator, Mapping
from math import prod

from npucc.compiler.tile_passes.names import Block, Names
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.graph import ENTRY, Bound, Kernel
from npucc.ir.isa import Arithmetic
from npucc.ir.tile import Alloc, Statement
from npucc.ir.view import Value


class Limits:
    """Works out how far each bounded loop runs, as soon as the loops of its table are known."""

    def __init__(self, kernel: Kernel, names: Names) -> None:
        self._kernel, self._names = kernel, names
        self._tables = list(dict.fromkeys(value for op in kernel.stages for value in op.tables))

    def table_loads(self) -> Iterator[Statement]:
        for value in self._tables:
            tile = Alloc(self._names.fresh(f"{value.name}_table"), (value.size,), value.dtype)
            axis = isa.Axis(Affine(value.size), Affine(), 1, value.size)
            source, target = (isa.Operand(x.name, Affine(), x.dtype, (1,)) for x in (value, tile))
            yield tile
            yield isa.Load((axis,), source, target, None, space=value.space, to_table=True)

    def size(self, block: Block, bound: Bound, positions: Mapping[str, Affine]) -> Affine:
        """Define the iterations that a bound leaves, with its table's loops at `positions`."""
        define, stem = self._names.define, bound.loop or "guard"
        entry = {}
        if table := bound.table:
            steps = zip(table.coords, table.view.strides, strict=True)
            place = Affine.sum(coord * stride for coord, stride in steps).substitute(positions)
            first = table.view.offset + self._first_position(table.value)
            entry[ENTRY] = define(block, f"{stem}_entry", Arithmetic.READ, place, first)
        size = self._names.product(
            block, stem, [e.substitute(entry) for e in (bound.size, bound.factor)]
        )
        if bound.divisor > 1:
            size = define(block, f"{stem}_live", Arithmetic.DIV, size, bound.divisor)
        if bound.loop:
            limit = Arithmetic.WITHIN if table else Arithmetic.MIN
            size = define(block, f"{stem}_live", limit, size, self._kernel.extents[bound.loop])
        return define(block, f"{stem}_live", Arithmetic.MAX, size, int(not bound.may_be_empty))

    def _first_position(self, table: Value) -> int:
        return sum(prod(each.shape) for each in self._tables[: self._tables.index(table)])
