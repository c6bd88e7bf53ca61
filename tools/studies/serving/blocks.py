"""The pool of cache blocks, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """Blocks are counted references. A free one keeps its name until it is taken again."""

    def __init__(self, count: int) -> None:
        self.size = self.free_count = count - 1  # block 0 is reserved, as in vLLM
        self._never_used = 1
        self._free: OrderedDict[int, None] = OrderedDict()
        self._references: dict[int, int] = {}
        self._names: dict[int, Hashable] = {}
        self._by_name: dict[Hashable, int] = {}

    def take(self, count: int) -> list[int]:
        """Give blocks from the head of the free list."""
        start = self._never_used
        self._never_used = min(start + count, self.size + 1)
        blocks = list(range(start, self._never_used))
        for _ in range(count - len(blocks)):
            blocks.append(block := self._free.popitem(last=False)[0])
            self._by_name.pop(self._names.pop(block, None), None)
        self._references.update(dict.fromkeys(blocks, 1))
        self.free_count -= count
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        """Drop a reference to each. The last block joins the free list first."""
        references = self._references
        for block in reversed(blocks):
            references[block] -= 1
            if not references[block]:
                self._free[block] = None
                self.free_count += 1

    def name(self, block: int, name: Hashable) -> None:
        if self._by_name.setdefault(name, block) == block:
            self._names[block] = name

    def longest_run(self, names: Iterable[Hashable]) -> list[int]:
        """Find the blocks of as many of these names as are held without a gap."""
        blocks = []
        for name in names:
            if (block := self._by_name.get(name)) is None:
                break
            blocks.append(block)
        return blocks

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(not self._references[block] for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._references[block]:
                del self._free[block]
                self.free_count -= 1
            self._references[block] += 1
