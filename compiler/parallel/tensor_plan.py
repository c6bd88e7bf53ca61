"""Which weights tensor parallelism cuts, and how. It reads the graph, and knows no model by name.

A *region* is a set of ops that can all be split with no communication, from products whose weights
are cut by their outputs to products that sum over the cut. An attention block is one, cut by heads,
and so is a feed-forward network. Each costs one all-reduce.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from npucc.compiler.parallel import cuts
from npucc.compiler.parallel.cuts import Cut, LoopCut, Split
from npucc.errors import Error
from npucc.ir.graph import Access, Generic, Graph
from npucc.ir.view import Value

_LEAST_SHARE = 1 / 8  # of the largest weight, for one to be cut outside a region


def tensor_cuts(
    graph: Graph, leaves: set[Value], parts: int, styles: Mapping[str, str]
) -> dict[Value, Cut]:
    """Give the cuts of weights and state. `styles` holds the user's, by module pattern."""
    return _Planner(graph, leaves, parts).plan(styles)


class _Planner:
    def __init__(self, graph: Graph, leaves: set[Value], parts: int) -> None:
        self._ops = [op for op in graph.ops() if op.location.phase in ("", "forward")]
        self._leaves, self._parts = leaves, parts
        self._weights = cuts.weight_sources(self._ops, leaves)
        self._makers = {op.result: op for op in self._ops}
        self._readers: dict[Value, list[Generic]] = defaultdict(list)
        self._fixed = set(leaves)  # what no input affects, which any chip can make a part of
        for op in self._ops:
            for value in set(op.reads()):
                self._readers[value].append(op)
            if self._fixed.issuperset(op.reads()):
                self._fixed.add(op.result)
        self._views = {port.view.value: port.view for port in graph.inputs}
        self._cuts: dict[Value, Cut] = {}
        self._taken: set[Value] = set()  # the results of the ops that are decided

    def plan(self, styles: Mapping[str, str]) -> dict[Value, Cut]:
        products = [(op, w) for op in self._ops if (w := self._weight_of(op))]
        self._follow(styles, products)
        for op, weight in products:
            if op.result not in self._taken:
                any(self._take_region(op, split) for split in self._splits(op, weight, "rowwise"))
        least = _LEAST_SHARE * max((weight.value.size for _, weight in products), default=0)
        for op, weight in products:
            if op.result not in self._taken and weight.value.size >= least:
                self._take(op, weight, "colwise")
        for access in (
            x for op in self._ops for x in op.inputs if x.lookup and x.value in self._leaves
        ):
            table, lookup = access.value, access.lookup
            if lookup and table.size >= least and not lookup.limit % self._parts:
                self._cuts.setdefault(
                    table, Cut(lookup.stride * lookup.limit // self._parts, self._parts)
                )
        return {
            v: cut for v, cut in self._cuts.items() if v in self._leaves and self._has_axis(v, cut)
        }

    def _has_axis(self, value: Value, cut: Cut) -> bool:
        return value not in self._views or cut.axis_of(self._views[value]) is not None

    def _follow(self, styles: Mapping[str, str], products: list[tuple[Generic, Access]]) -> None:
        for pattern, style in styles.items():
            named = [pair for pair in products if fnmatchcase(pair[0].location.module, pattern)]
            if not named:
                examples = ", ".join(
                    list(dict.fromkeys(op.location.module for op, _ in products))[:4]
                )
                raise Error(
                    f"--tp-plan {pattern} names no layer with weights. Some are: {examples}."
                )
            for op, weight in (pair for pair in named if pair[0].result not in self._taken):
                if style != "whole" and not self._take(op, weight, style):
                    raise Error(
                        f"'{op.location.module}' cannot be cut {style} into {self._parts} equal "
                        "parts. Change tp or --tp-plan."
                    )
                self._taken.add(op.result)

    def _weight_of(self, op: Generic) -> Access | None:
        weights = [each for each in op.inputs if each.value in self._weights]
        return weights[0] if op.is_contraction and len(weights) == 1 else None

    def _splits(self, op: Generic, weight: Access, style: str) -> Iterator[Split]:
        other = next(each for each in op.inputs if each is not weight)
        shared, own = cuts.loops_of(other), cuts.loops_of(weight)
        loops = own - shared if style == "colwise" else (own & shared) - cuts.loops_of(op.output)
        for loop, extent in (pair for pair in op.loops if pair[0] in loops):
            loop_cut = LoopCut(loop, extent // self._parts, self._parts)
            if not extent % self._parts and (split := cuts.split_of(op, loop_cut)):
                yield split

    def _take(self, op: Generic, weight: Access, style: str) -> bool:
        for split in self._splits(op, weight, style):
            if (cut := split.operands[weight]) and (
                found := self._spread({weight.value: cut}, {op.result})
            ):
                self._cuts |= found[0]
                return True
        return False

    def _take_region(self, op: Generic, split: Split) -> bool:
        seeds = {access.value: cut for access, cut in split.operands.items() if cut}
        if found := self._spread(seeds, {op.result}):
            self._cuts |= found[0]
            self._taken |= found[1]
        return bool(found)

    def _spread(
        self, found: dict[Value, Cut], done: set[Value]
    ) -> tuple[dict[Value, Cut], set[Value]] | None:
        """Cut all that these cuts imply. Give None if that needs communication in between."""
        waiting = list(found)
        while waiting:
            value = waiting.pop()
            maker, is_fixed = self._makers.get(value), value in self._fixed
            if self._cuts.get(value, found[value]) != found[value] or not (maker or is_fixed):
                return None
            if is_fixed and value not in self._weights:
                continue
            for op in (*([maker] if maker else []), *([] if is_fixed else self._readers[value])):
                if op.result in done:
                    continue
                if not (implied := self._implied(op, value, found[value])):
                    return None
                done.add(op.result)
                for other, cut in implied:
                    waiting += [other] * (other not in found)
                    if found.setdefault(other, cut) != cut:
                        return None
        return found, done

    def _implied(self, op: Generic, value: Value, cut: Cut) -> list[tuple[Value, Cut]] | None:
        access = next((x for x in cuts.accesses_of(op) if x.value == value), op.output)
        loop_cut = cuts.loop_cut_of(access, cut, dict(op.loops))
        split = loop_cut and cuts.split_of(op, loop_cut)
        if not split or (op.result in self._taken and op.result not in self._weights):
            return None
        implied = [(each.value, own) for each, own in split.operands.items() if own]
        weight = self._weight_of(op)
        if weight and not split.operands[weight]:
            return None  # this would cut the tokens
        if isinstance(split.result, Cut):
            return [*implied, *((v, split.result) for v in (op.result, op.init) if v)]
        return implied if weight else None
