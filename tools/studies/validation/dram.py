"""The banked DRAM model against Ramulator 2."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import yaml

from npucc.backend_sim.dram.replay import Access, replay
from npucc.configs.dram import load_device
from npucc.errors import Error
from npucc.tools.studies.validation.comparison import Case
from npucc.tools.studies.validation.measurements import DATA

_CASES = Path(__file__).with_name("dram_cases.yaml")


def _read(size_bytes: int) -> Iterator[Access]:
    yield False, 0, size_bytes


def _write(size_bytes: int) -> Iterator[Access]:
    yield True, 0, size_bytes


def _copy(destination: int, block_bytes: int, blocks: int) -> Iterator[Access]:
    for offset in range(0, blocks * block_bytes, block_bytes):
        yield False, offset, block_bytes
        yield True, destination + offset, block_bytes


def _tile(row_bytes: int, rows: int, pitch_bytes: int, tiles: int) -> Iterator[Access]:
    """Make the trace of tiles that stand side by side in a matrix, each read from top to bottom."""
    for tile, row in product(range(tiles), range(rows)):
        yield False, row * pitch_bytes + tile * row_bytes, row_bytes


def _streams(count: int, spacing_bytes: int, block_bytes: int, blocks: int) -> Iterator[Access]:
    """Make the trace of streams that take turns, as the rows of a very wide matrix."""
    return _tile(block_bytes, count, spacing_bytes, blocks)


def _gather(row_bytes: int, table_rows: int, count: int, seed: int) -> Iterator[Access]:
    """Draw rows by the generator that the reference used: Knuth's MMIX constants, top 31 bits."""
    state = seed
    for _ in range(count):
        state = (state * 6364136223846793005 + 1442695040888963407) & (2**64 - 1)
        yield False, row_bytes * ((state >> 33) % table_rows), row_bytes


_PATTERNS: dict[str, Callable[..., Iterator[Access]]] = {
    "read": _read,
    "write": _write,
    "copy": _copy,
    "tile": _tile,
    "streams": _streams,
    "gather": _gather,
}


def cases(path: Path) -> list[Case]:
    if path != DATA:
        raise Error("ramulator takes no --data. Replay a trace of your own with `npucc dram`.")
    """Return the cases, which are measured in DRAM clock cycles."""
    listed = yaml.safe_load(_CASES.read_text(encoding="utf-8"))["cases"]
    return [
        Case(name, reference_cycles, partial(_replayed_cycles, name, pattern, parameters))
        for name, (reference_cycles, pattern, parameters) in listed.items()
    ]


def _replayed_cycles(name: str, pattern: str, parameters: Mapping[str, int]) -> int:
    return replay(_PATTERNS[pattern](**parameters), load_device(name.partition("/")[0])).cycles
