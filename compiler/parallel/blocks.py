"""The blocks of a model: the modules into which it is divided for pipelines and recomputation."""

import re
from collections.abc import Callable

from npucc.ir.graph import Generic, Graph

_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")


def block_finder(graph: Graph, least: int) -> tuple[list[str], Callable[[Generic], str | None]]:
    """List the blocks in order, and give a function that names the block of an op.

    They are the items of the outermost lists of modules. If those are fewer than `least`, they are
    the outermost modules that are enough.
    """
    forward = (op for op in graph.ops() if op.location.phase in ("", "forward"))
    paths = list(dict.fromkeys(op.location.module for op in forward if op.is_contraction))

    def item(path: str) -> str | None:
        return found[0] if (found := _NUMBERED.match(path)) else None

    def prefix(depth: int) -> Callable[[str], str | None]:
        return lambda path: ".".join(path.split(".")[:depth]) or None

    for name_of in (
        item,
        *map(prefix, range(1, 2 + max((p.count(".") for p in paths), default=0))),
    ):
        blocks = dict.fromkeys(name for path in paths if (name := name_of(path)))
        if len(blocks) >= least:
            break
    return list(blocks), lambda op: n if (n := name_of(op.location.module)) in blocks else None
