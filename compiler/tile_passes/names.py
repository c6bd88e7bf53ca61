"""A function's names, and the index arithmetic that defines them."""

from collections.abc import Iterable
from itertools import count

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.isa import Arithmetic
from npucc.ir.tile import GIVEN_INDICES, For, Statement

Block = list[Statement]
PART = "part"  # which share of the kernel a core takes


class Names:
    """Hands out a function's names, and defines index values."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*GIVEN_INDICES, PART, *taken}

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in count(1))
        name = (
            stem if stem not in self._taken else next(n for n in numbered if n not in self._taken)
        )
        self._taken.add(name)
        return name

    def define(
        self, block: Block, stem: str, arithmetic: Arithmetic, left: Affine, right: Affine | int
    ) -> Affine:
        name = self.fresh(stem)
        block.append(isa.Set(name, arithmetic, left, Affine.of(right)))
        return Affine.of(name)

    def product(self, block: Block, stem: str, factors: Iterable[Affine]) -> Affine:
        """Multiply, with an instruction only where two factors are not constants."""
        total = Affine(1)
        for factor in factors:
            if total.terms and factor.terms:
                total = self.define(block, f"{stem}_product", Arithmetic.MUL, total, factor)
            else:
                total = total * factor.constant if total.terms else factor * total.constant
        return total

    def if_zero(self, number: Affine, body: Iterable[Statement]) -> For:
        """Run `body` only if `number`, which is never negative, is 0."""
        return For(self.fresh("once"), number, Affine(1), 1, tuple(body))

    def once_if(
        self, block: Block, count: Affine, body: Block, counter: str, value: Affine
    ) -> None:
        """Add a loop that runs `body` once, with `counter` at `value`, if `count` is positive."""
        runs = self.define(block, "runs", Arithmetic.MIN, count, 1)
        block.append(For(counter, value, value + runs, 1, tuple(body)))
