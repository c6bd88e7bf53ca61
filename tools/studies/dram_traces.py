"""Files of DRAM accesses: reading them as people and other simulators write them, and writing."""

import re
import warnings
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from npucc import files
from npucc.configs.dram import Dram
from npucc.configs.pasted import ERROR_CELL, tidy
from npucc.configs.schema import Config
from npucc.configs.units import SIZE
from npucc.errors import Error
from npucc.tools.run.simulation import DramTrace

_DRAMSIM_KINDS = {"read": 0, "p_mem_rd": 0, "p_fetch": 0, "write": 1, "p_mem_wr": 1, "boff": 1}
_IS_WRITE = {
    **dict.fromkeys(("r", "rd", "ld", "load"), 0),
    **dict.fromkeys(("w", "wr", "st", "store"), 1),
    **_DRAMSIM_KINDS,
}
_COMMENT = re.compile(rf"(^|\s)((?!{ERROR_CELL})#|//).*")
_QUOTES = str.maketrans(dict.fromkeys("\"'"))
_LINE = re.compile(r"^.*", re.MULTILINE)  # a list of all the lines would take gigabytes
_SEPARATOR = re.compile("[,;|]")
_SIZE_HEADING = re.compile(r"size|byte|len")
_FORM = "Write R or W, an address and a size, as in 'R 0x1000 64'."


class _Columns(NamedTuple):
    kind: int
    address: int
    size: int | None  # one burst if there is none
    widths: tuple[int, ...]  # how many cells a line may have
    is_hexadecimal: bool = False  # an address is, even without 0x


def read_trace(path: files.PathLike, dram: Dram) -> np.ndarray:
    """Read a trace as rows of (is write, address, bytes).

    Lines above the first access are titles and headings.
    """
    accesses, columns, heading = array("q"), None, list[str]()
    burst_bytes, capacity_bytes = dram.burst_bytes, dram.capacity_bytes
    part_bytes, next_part = _pseudo_channel_bytes(dram), None
    for number, line in enumerate(_LINE.finditer(tidy(files.read_text(path))), 1):
        words = _cells(line[0])
        try:
            if columns is None and _is_access(words, heading):
                columns = _columns(words, heading, path)
            if columns is None:
                heading = words if any(map(str.isalpha, "".join(words))) else heading
            elif words != heading and "".join(words).strip("-=:"):
                is_write, address, size_bytes = _access(words, columns, capacity_bytes)
                if size_bytes:
                    accesses.extend((is_write, address, size_bytes))
                elif (is_write, address) != next_part or address % burst_bytes == 0:
                    accesses.extend((is_write, address - address % burst_bytes, burst_bytes))
                # The next line may name another pseudo-channel's part of this same burst.
                is_part = not size_bytes and address % part_bytes == 0
                next_part = (is_write, address + part_bytes) if is_part else None
        except ValueError as error:
            raise Error(f"{path}, line {number}: {error}") from None
    if not accesses:
        raise Error(f"{path} holds no access. {_FORM}")
    return np.frombuffer(accesses, np.int64).reshape(-1, 3)


def _pseudo_channel_bytes(dram: Dram) -> int:
    """Give what one pseudo-channel moves in a burst, which is one request of Ramulator's."""
    return dram.burst_bytes // dram.device.pseudo_channels


def _cells(line: str) -> list[str]:
    line = _COMMENT.sub("", line).translate(_QUOTES).lower().strip(",;| \t")
    first, *others = map(str.strip, _SEPARATOR.split(line))
    words = first.split()
    return [*(words if not others or words[0] in _IS_WRITE else [first]), *others]


def _is_access(words: list[str], heading: list[str]) -> bool:
    """Tell an access from a title, generously, so that a faulty first access is refused."""
    numbers = sum(word.lstrip("+-")[:1].isdigit() for word in words)
    if any(word in _IS_WRITE for word in words):
        return numbers > 0 or any("addr" in name for name in heading)
    return numbers > 0 and numbers >= len(words) - 1 and words[0].count(" ") == 0


def _columns(words: list[str], heading: list[str], path: files.PathLike) -> _Columns:
    kind = next((n for n, word in enumerate(words) if word in _IS_WRITE), None)
    if kind is None or len(words) < 2:
        raise ValueError(f"'{' '.join(words)[:60]}' is not an access. {_FORM}")
    address = next((n for n, name in enumerate(heading) if "addr" in name), None)
    is_sized = any(map(_SIZE_HEADING.search, heading))
    if address is not None and (len(heading) == len(words) or (is_sized and len(words) < 3)):
        size = next((n for n, name in enumerate(heading) if _SIZE_HEADING.search(name)), None)
        columns = _Columns(kind, address, size, (len(heading),))
    elif kind == 0 and len(words) <= 3:
        return _Columns(0, 1, 2, (2, 3))
    elif kind == 1 and len(words) == 2:
        columns = _Columns(1, 0, None, (2,))
    elif kind == 1 and len(words) == 3 and words[1] in _DRAMSIM_KINDS:
        columns = _Columns(1, 0, None, (3,), is_hexadecimal=True)
    else:
        raise ValueError(f"it is unclear which column is which. {_FORM} Or add headings.")
    if len(words) > (2 if columns.size is None else 3):
        warnings.warn(
            f"{path}: only the kind, address and size of an access are read, and one without a "
            "size is one burst. Times are not: all accesses are ready at once.",
            stacklevel=1,
        )
    return columns


def _access(words: list[str], columns: _Columns, capacity_bytes: int) -> tuple[int, int, int]:
    """Read whether a line writes, its address, and its size, which is 0 if it gives none."""
    if len(words) not in columns.widths or words[columns.kind] not in _IS_WRITE:
        raise ValueError(f"'{' '.join(words)[:60]}' is not an access. {_FORM}")
    word = words[columns.address]
    address = _hexadecimal(word) if columns.is_hexadecimal else _number(word, "address")
    has_size = columns.size is not None and columns.size < len(words)
    size_bytes = _number(words[columns.size or 0], "size") if has_size else 1
    if size_bytes < 1 or address + size_bytes > capacity_bytes:
        raise ValueError(
            f"{size_bytes:,} bytes at {address:#x} cannot be accessed. Ask for at least one byte, "
            f"within the device's {SIZE.format(capacity_bytes)}."
        )
    return _IS_WRITE[words[columns.kind]], address, size_bytes if has_size else 0


def _hexadecimal(word: str) -> int:
    if not re.fullmatch(r"(0x)?[0-9a-f]+", word):
        raise ValueError(f"the address '{word[:40]}' is not hexadecimal, as DRAMsim3's are.")
    return int(word, 16)


def _number(word: str, what: str) -> int:
    try:
        if word.startswith("0x"):
            return int(word, 16)
        if word.isdigit():
            return int(word)
        # In an address, an e is a hexadecimal digit or a spreadsheet's rounding.
        if what == "size" and re.fullmatch(r"\d+(\.\d+)?e\+?\d+", word):
            return int(SIZE.parse(word))
        if (
            re.fullmatch(r"\d+(_\d+)*(\.0{1,2})?([kmg]ib|b)?", word)
            and word[-1:] + what != "baddress"
        ):
            return int(SIZE.parse(word.upper().replace("I", "i")))
    except ValueError:
        pass
    raise ValueError(
        f"the {what} '{word[:40]}' is not a whole number from 0 up. Write it in decimal, or in "
        "hexadecimal after 0x."
    )


@contextmanager
def writing_trace(path: files.PathLike, form: str, config: Config) -> Iterator[DramTrace]:
    """Give a sink that writes the engine's accesses. The file appears when the block ends."""
    burst_bytes, clock_ratio = config.dram.burst_bytes, config.dram.bus_clock_hz / config.clock_hz
    part_bytes = _pseudo_channel_bytes(config.dram)

    def lines(cycle: int, is_write: int, address: int, size_bytes: int) -> str:
        if form == "npucc":
            return f"{'RW'[is_write]} {address:#x} {size_bytes}\n"
        bursts = range(address - address % burst_bytes, address + size_bytes, burst_bytes)
        if form == "ramulator":
            parts = range(bursts.start, bursts.start + len(bursts) * burst_bytes, part_bytes)
            return "".join(f"{'ST' if is_write else 'LD'} {part:#x}\n" for part in parts)
        rest = f"{'WRITE' if is_write else 'READ'} {int(cycle * clock_ratio)}\n"
        return "".join(f"{burst:#x} {rest}" for burst in bursts)

    with files.atomic_write(path) as file:
        yield lambda rows: file.writelines(lines(*row).encode() for row in rows.tolist())
