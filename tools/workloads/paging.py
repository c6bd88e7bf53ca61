"""The step that serves many sequences at once: its sizes, its inputs and its pool of blocks.

None of this needs torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from npucc.ir.graph import Access, Graph, Kernel, Port
from npucc.ir.view import Value, View

CAPTURED_BLOCKS = 2  # the pool of a workload, until `with_pool` fits it to a chip
_CHUNK_ROWS = 256  # a chunk reads its keys once, and multiplies half of its own in vain

# A sequence's part of a step: its tokens before the step, those in it, and those that get logits.
Piece = tuple[int, int, int]


@dataclass(frozen=True)
class Paging:
    """The capacities of the step. A loop with a bound needs room for two iterations."""

    tokens: int
    sequences: int
    block_size: int
    context: int | None  # tokens of one sequence; None for the model's own limit
    decode_rows: int = 1  # more with speculation

    @property
    def most_tokens(self) -> int:
        return max(self.tokens, 2 * self.decode_rows, 4)

    @property
    def most_picks(self) -> int:
        return max(min(self.sequences * self.decode_rows, self.tokens), 2)

    @property
    def most_decodes(self) -> int:
        return max(min(self.sequences, self.tokens // self.decode_rows), 2)

    @property
    def chunk_rows(self) -> int:
        return min(_CHUNK_ROWS, self.most_tokens)

    def most_pages(self, window: int) -> int:
        assert self.context
        keys = min(self.context + self.decode_rows, (window or self.context) + self.chunk_rows)
        return keys // self.block_size + 2

    def page_range(self, first: int, count: int, window: int) -> range:
        """Give the pages that `count` tokens from position `first` on attend to."""
        start = max(first - window + 1, 0) // self.block_size if window else 0
        return range(start, -(-(first + count) // self.block_size))

    def chunks(self, first: int, count: int) -> Iterator[tuple[int, int]]:
        """Cut a piece that is no decode into chunks, each as its first position and its tokens."""
        for start in range(0, count, self.chunk_rows):
            yield first + start, min(self.chunk_rows, count - start)

    def empty_tables(self, windows: Sequence[int], tokens: int) -> dict[str, np.ndarray]:
        """Give the tables of a step without sequences. A window of 0 is that of full attention."""
        zeros = partial(np.zeros, dtype=np.int32)
        chunks = self.most_tokens // self.chunk_rows + min(self.sequences, self.tokens) + 1
        tables = {"decodes": zeros(()), "chunks": zeros(())}
        tables |= {"chunk_sizes": zeros(chunks), "chunk_tokens": zeros((chunks, self.chunk_rows))}
        for window in windows:
            tables[f"reach_{window}"] = zeros(tokens)
            for kind, count in (("decode", self.most_decodes), ("chunk", chunks)):
                tables[f"{kind}_lengths_{window}"] = zeros(count)
                tables[f"{kind}_pages_{window}"] = zeros((count, self.most_pages(window)))
        return tables

    def decodes_first(self, pieces: Sequence[Piece]) -> list[int]:
        """Give the numbers of the pieces in their order on the token axis."""
        return sorted(range(len(pieces)), key=lambda n: pieces[n][1] != self.decode_rows)

    def inputs(
        self, windows: Sequence[int], pieces: Sequence[Piece], blocks: Sequence[Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Give each token's position and slot, the tokens that get logits, and the tables.

        Timing needs no `blocks`, which lists those of each piece's sequence.
        """
        total, token, picks = sum(piece[1] for piece in pieces), 0, list[int]()
        positions, slots = np.zeros((2, total), np.int64)
        tables = self.empty_tables(windows, total)
        for number in self.decodes_first(pieces):
            first, count, picked = pieces[number]
            own = positions[token : token + count] = np.arange(first, first + count)
            if blocks:
                held = np.asarray(blocks[number])[own // self.block_size]
                slots[token : token + count] = held * self.block_size + own % self.block_size
            picks += range(token + count - picked, token + count)
            kind = "decode" if count == self.decode_rows else "chunk"
            for start, size in self.chunks(first, count):
                run = int(tables[f"{kind}s"])
                tables[f"{kind}s"] += 1
                if kind == "chunk":
                    tables["chunk_sizes"][run] = size
                    tables["chunk_tokens"][run, :size] = range(token, token + size)
                for window in windows:
                    pages = self.page_range(start, size, window)
                    reach = np.arange(start, start + size) - pages.start * self.block_size
                    tables[f"reach_{window}"][token : token + size] = reach
                    tables[f"{kind}_lengths_{window}"][run] = len(pages)
                    if blocks:
                        listed = blocks[number][pages.start : pages.stop]
                        tables[f"{kind}_pages_{window}"][run, : len(pages)] = listed
                token += size
        return positions, slots, np.array(picks or [0]), tables


def with_pool(graph: Graph, blocks: int) -> Graph:
    """Give the caches of a step so many blocks. Ops reach their slots only through lookups."""
    values = {port.view.value: port for port in graph.inputs if port.is_state}
    resized = {value: _resized(value, blocks) for value in values}
    for op in graph.ops():
        if op.init in resized:
            resized[op.result] = _resized(op.result, blocks)

    def access(old: Access) -> Access:
        if old.value not in resized:
            return old
        assert old.lookup
        lookup = replace(old.lookup, limit=old.lookup.limit * blocks // CAPTURED_BLOCKS)
        return replace(old.rewrite({}, resized), lookup=lookup)

    def kernel(old: Kernel) -> Kernel:
        (op,) = old.stages
        if resized.keys().isdisjoint(op.mentioned):
            return old
        inputs, init = tuple(map(access, op.inputs)), op.init and resized.get(op.init, op.init)
        return Kernel.of(replace(op, inputs=inputs, output=access(op.output), init=init))

    def port(old: Port) -> Port:
        if not (new := resized.get(old.view.value)):
            return old
        zeros = old.initial and partial(np.zeros, new.shape, new.dtype.numpy)
        return replace(old, view=View.of(new), initial=zeros)

    return replace(
        graph,
        inputs=tuple(map(port, graph.inputs)),
        outputs=tuple(map(port, graph.outputs)),
        kernels=tuple(map(kernel, graph.kernels)),
    )


def _resized(value: Value, blocks: int) -> Value:
    return replace(value, shape=(value.shape[0] * blocks // CAPTURED_BLOCKS, *value.shape[1:]))
