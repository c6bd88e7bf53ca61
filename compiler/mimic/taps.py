"""A convolution as one matrix product for each tap, with only the channels down the array."""

from dataclasses import replace

from npucc.compiler.scheduling.stage import Stage
from npucc.compiler.tile_passes.loops import Names
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.tile import For, Statement


def per_tap(product: isa.Matmul, stage: Stage, loops: list[str], names: Names) -> Statement:
    """`product`, which runs over the stage's `loops`, inside a loop for each of its taps."""
    counters = {n: names.fresh("tap") for n, loop in enumerate(loops) if loop in stage.taps}
    kept = [number for number in range(len(loops)) if number not in counters]

    def at_tap(operand: isa.Operand) -> isa.Operand:
        offset = Affine.sum(Affine.of(name) * operand.strides[n] for n, name in counters.items())
        return replace(
            operand,
            address=operand.address + offset * operand.dtype.size_bytes,
            strides=tuple(operand.strides[number] for number in kept),
        )

    statement: Statement = replace(
        product,
        extents=tuple(product.extents[number] for number in kept),
        roles=tuple(product.roles[number] for number in kept),
        result=at_tap(product.result),
        lhs=at_tap(product.lhs),
        rhs=at_tap(product.rhs),
        accumulate=product.accumulate + Affine.sum(map(Affine.of, counters.values())),
    )
    for number, name in reversed(counters.items()):
        statement = For(name, Affine(), product.extents[number], 1, (statement,))
    return statement
