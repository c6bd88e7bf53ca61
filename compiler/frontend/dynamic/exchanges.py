"""Collectives of a tensor with a dynamic axis, which move just what is live."""

from dataclasses import replace
from math import prod

from npucc.compiler.frontend.builder import Unsupported, at
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, rule
from npucc.compiler.frontend.ops.collectives import all_gather, all_reduce
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Bound, Exchange, Lookup
from npucc.ir.isa import Pattern
from npucc.ir.view import View


def _rows(call: Call, x: Dynamic) -> tuple[View, Bound]:
    """Give the tensor as a matrix whose first rows are live, and the bound on those."""
    (axis, size), *others = x.axes.items()
    bound = call.sizes.bound(size)
    is_plain = not bound.table and bound.factor == Affine(1) and bound.divisor == 1
    if others or prod(x.view.shape[:axis]) > 1 or not is_plain:
        raise Unsupported("with a dynamic axis that is not its first")
    rows = call.builder.reshape(x.view, (x.view.shape[axis], prod(x.view.shape[axis + 1 :])))
    call.bound([x])
    return rows, replace(bound, loop="r")


@rule(all_reduce)
def _all_reduce(call: Call, x: Dynamic, _: int) -> View:
    b, (rows, bound) = call.builder, _rows(call, x)
    result = b.exchanged(x.view, Pattern.ALL_REDUCE)
    b.exchanges[-1] = replace(b.exchanges[-1], size=bound.size * rows.shape[1])
    call.bound([x], result)
    return result


@rule(all_gather)
def _all_gather(call: Call, x: Dynamic, chips: int) -> View:
    """Pack the chips' live rows one after another, exchange them, and spread them again."""
    b, (rows, bound) = call.builder, _rows(call, x)
    first, (count, width) = len(b.ops), rows.shape
    loops, places = {"c": chips, "r": count}, at(b.new((chips, count), DType.I32), "cr")
    numbers = [Affine.of("c"), bound.size, Affine.of("r")]
    b.generic(loops, lambda chip, live, row: chip * live + row, numbers, places)
    packed, result = b.new((chips * count, width), rows.dtype), b.new(call.shape, rows.dtype)
    in_place = replace(at(packed.select(0, 0), "w"), lookup=Lookup(places, width, chips * count))
    loops |= {"w": width}
    b.generic(loops, lambda each: each, [at(rows, "rw")], in_place)
    size = bound.size * (chips * width)
    b.exchanges.append(Exchange(Pattern.ALL_GATHER, (packed.value.name,), size=size))
    b.generic(loops, lambda each: each, [in_place], at(b.reshape(result, [*loops.values()]), loops))
    b.ops[first:] = [replace(op, bounds=(bound,)) for op in b.ops[first:]]
    call.bound([])
    return result
