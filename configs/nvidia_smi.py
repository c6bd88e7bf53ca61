"""The matrix that `nvidia-smi topo -m` prints, as people paste it."""

import re
from dataclasses import dataclass
from itertools import combinations, takewhile

from npucc.configs.pasted import tidy

# Paths over PCIe, from the nearest to the one that crosses between CPU sockets.
PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")

_UNDERLINE = re.compile(r"(?:\x1b|\^\[|\\033|\\e|\\x1b|␛|\ufffd)?\[[0-9;]{1,8}m")
_GPU = re.compile(r"GPU\d+")
_NVLINKS = re.compile(r"NV([1-9]\d?)")
_PEER_ACCESS = {"OK", "NS", "CNS", "GNS", "TNS", "U"}  # the cells of `topo -p2p`
_OLD_NAMES = {"SOC": "SYS"}


@dataclass(frozen=True)
class Matrix:
    gpus: tuple[tuple[str, ...], ...]  # the path from each GPU to each
    nics: tuple[tuple[str, ...], ...]  # and to each NIC

    def nvlinks(self, one: int, other: int) -> int:
        match = _NVLINKS.fullmatch(self.gpus[one][other])
        return int(match[1]) if match else 0

    def __str__(self) -> str:
        gpus = [f"GPU{n}" for n in range(len(self.gpus))]
        rows = [["", *gpus, *(f"NIC{n}" for n in range(len(self.nics[0])))]]
        rows += [[n, *a, *b] for n, a, b in zip(gpus, self.gpus, self.nics, strict=True)]
        return "\n".join("".join(f"{cell:<7}" for cell in row).rstrip() for row in rows)


def has_matrix(text: str) -> bool:
    return bool(_rows(text))


def parse_matrix(text: str) -> Matrix:
    """Parse the output of `nvidia-smi topo -m`.

    Raises ValueError. Only the GPUs' rows are read, since headers and NIC rows get mangled.
    """
    tables: list[list[tuple[int, str, list[str]]]] = []
    for row in _rows(text):
        if row[1] == "GPU0" or not tables:
            tables.append([])
        tables[-1].append(row)
    tables = [t for t in tables if _PEER_ACCESS.isdisjoint(c for _, _, row in t for c in row)]
    matrices = {_matrix(table, text) for table in tables}
    if not matrices:
        raise ValueError("no row starts with GPU0; paste what `nvidia-smi topo -m` prints")
    if len(matrices) > 1:
        lines = " and ".join(str(table[0][0]) for table in tables)
        raise ValueError(f"different matrices start in lines {lines}; keep one")
    return matrices.pop()


def _is_cell(word: str) -> bool:
    return word in ("X", *PCIE_PATHS, *_OLD_NAMES, *_PEER_ACCESS) or bool(_NVLINKS.fullmatch(word))


def _words(line: str) -> list[str]:
    """Split a line into words, also in quotes or between commas, as a spreadsheet saves them."""
    return re.sub(r'[|,;"]|\\t', " ", _UNDERLINE.sub("", tidy(line))).upper().split()


def _rows(text: str) -> list[tuple[int, str, list[str]]]:
    """Find each GPU's line number, label and cells. Anything may stand before the label."""
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        words = _words(line)
        for at, word in enumerate(words[:-1]):
            if _GPU.fullmatch(word) and _is_cell(words[at + 1]):
                rows.append((number, word, words[at + 1 :]))
                break
    return rows


def _matrix(table: list[tuple[int, str, list[str]]], text: str) -> Matrix:
    count, rows = len(table), list[list[str]]()
    for position, (line, label, words) in enumerate(table):
        cells = [_OLD_NAMES.get(word, word) for word in takewhile(_is_cell, words)]
        if label != f"GPU{position}":
            raise ValueError(f"line {line} is the row of {label}; add that of GPU{position}")
        if len(cells) < max(count, len(rows[0]) if rows else 0):
            found = f"'{words[len(cells)]}'" if len(words) > len(cells) else "nothing"
            raise ValueError(
                f"line {line} has {found} in column {len(cells) + 1}; expected NV1, NV2, ... or "
                f"one of {', '.join(PCIE_PATHS)}"
            )
        if rows and len(cells) > len(rows[0]):
            raise ValueError(f"line {line} has more paths than line {table[0][0]}; paste it whole")
        if [n for n, cell in enumerate(cells) if cell == "X"] != [position]:
            raise ValueError(f"line {line} must have X in the column of {label}, and only there")
        rows.append(cells)
    above = text.splitlines()[max(table[0][0] - 3, 0) : table[0][0] - 1]
    named = max((len(set(_GPU.findall(line))) for line in above), default=0)
    if named > count or any(cell not in PCIE_PATHS for row in rows for cell in row[count:]):
        raise ValueError(f"the rows end at GPU{count - 1}, but the columns go on; paste every row")
    for one, other in combinations(range(count), 2):
        if rows[one][other] != rows[other][one]:
            raise ValueError(
                f"GPU{one} reaches GPU{other} by {rows[one][other]} (line {table[one][0]}), but "
                f"the way back is {rows[other][one]}; make them agree"
            )
    return Matrix(tuple(tuple(r[:count]) for r in rows), tuple(tuple(r[count:]) for r in rows))
