"""SCALE-Sim's `.cfg` files, of versions 1 to 3, as configs."""

import re
import warnings
from typing import Any

from npucc.configs.documents import MAX_FILE_BYTES, Document, KeyPath
from npucc.configs.pasted import tidy
from npucc.configs.tables import TableRow, bare
from npucc.errors import Error, suggestion
from npucc.files import PathLike, read_text

_BASE_PRESET = "edge"  # for what SCALE-Sim does not model, such as the clock and the vector unit
_BASE_CLOCK_HZ = 10**9
_UNLIMITED_BYTES_PER_CYCLE = 2**20
_BUFFERS = ("IfmapSramSzkB", "FilterSramSzkB", "OfmapSramSzkB")
_READ_PORTS = ("IfmapSRAMBankBandwidth", "FilterSRAMBankBandwidth")
_ENTRY = re.compile(r"([A-Za-z][\w .-]*+)\s*+[:=]\s*(.*)")
_COMMENT = re.compile(r"(^|\s)[#;].*")


def read_cfg(path: PathLike) -> Document:
    """Translate the file into the keys of a config, and warn of the keys that are ignored."""
    file = _File(path)
    rows, cols = file.number("ArrayHeight"), file.number("ArrayWidth")
    data: dict[str, Any] = {
        "extends": _BASE_PRESET,
        "description": "From a SCALE-Sim config",
        "launch_cycles": 0,
        "array": {
            "rows": rows,
            "cols": cols,
            "dataflow": file.choice("Dataflow", ("ws", "os", "is")),
            "overlap_loads": False,
        },
        "scratchpad": {
            "size": 1024 * sum(map(file.number, _BUFFERS)),
            "bytes_per_cycle": 16 * (rows + cols),  # never holds the array back
        },
        # Only the DRAM's bandwidth holds a transfer back, as in SCALE-Sim.
        "network": {"link_bytes_per_cycle": None},
        "dma": {"in_flight": 64 * _UNLIMITED_BYTES_PER_CYCLE},
        "dram": {"model": "ideal", "bandwidth": f"{_bytes_per_cycle(file) * _BASE_CLOCK_HZ}B/s"},
    }
    if file.has("SparsitySupport") and file.choice("SparsitySupport", ("true", "false")) == "true":
        data["array"]["sparsity"] = "any"
    if file.has("run_name") and (name := file.take("run_name").cell(0)):
        data["name"] = name
    if ignored := file.untaken():
        warnings.warn(f"{path}: ignored {', '.join(ignored)}.", stacklevel=2)
    origins: dict[KeyPath, str] = {
        ("array", "rows"): "ArrayHeight",
        ("array", "cols"): "ArrayWidth",
    }
    return Document(data, str(path), {at: file.take(key).place for at, key in origins.items()})


def _bytes_per_cycle(file: "_File") -> int:
    """Find the DRAM bandwidth that stands for SCALE-Sim's three ports. A word is a byte.

    With CALC, SCALE-Sim assumes whatever avoids a stall. With USER, version 3 gives the input, the
    filter and the output a key each. Earlier versions have the one key `Bandwidth`.
    """
    if not file.has("InterfaceBandwidth"):
        return _UNLIMITED_BYTES_PER_CYCLE
    if file.choice("InterfaceBandwidth", ("user", "calc")) == "calc":
        return _UNLIMITED_BYTES_PER_CYCLE
    keys = (*(_READ_PORTS if any(map(file.has, _READ_PORTS)) else ()), "Bandwidth")
    total = sum(map(file.number, keys))
    warnings.warn(
        f"{file.path}: SCALE-Sim gives the input, the filter and the output a port each. Here they "
        f"share {total:,} bytes a cycle ({' + '.join(keys)}); dram.bandwidth changes that.",
        stacklevel=2,
    )
    return total


class _File:
    """The entries of an INI file. No key occurs in two sections, so sections do not matter."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self._entries: dict[str, tuple[str, TableRow]] = {}
        self._taken: set[str] = set()
        lines = tidy(read_text(path, limit_bytes=MAX_FILE_BYTES)).split("\n")
        for number, line in enumerate(lines, 1):
            text, place = _COMMENT.sub("", line).strip(), f"{path}, line {number}"
            if entry := _ENTRY.fullmatch(text):
                self._add(entry[1].strip(), TableRow(place, (entry[2].strip("\"'“”‘’ "),)))
            elif text and not re.fullmatch(r"\[.*\]", text):
                raise Error(f"{place}: expected [section] or KEY: VALUE, not '{text[:40]}'.")

    def _add(self, key: str, row: TableRow) -> None:
        _, first = self._entries.setdefault(_identity(key), (key, row))
        if first.cells != row.cells:
            raise Error(f"{row.place}: {key} was already given at {first.place}. Keep one.")

    def has(self, key: str) -> bool:
        return _identity(key) in self._entries

    def take(self, key: str) -> TableRow:
        if not self.has(key):
            others = [other for other in self.untaken() if other not in _BUFFERS + _READ_PORTS]
            near = suggestion(key, others).replace("Did you mean", "Is it misspelt as")
            raise Error(f"{self.path}: a SCALE-Sim config needs the key {key}.{near}")
        self._taken.add(_identity(key))
        return self._entries[_identity(key)][1]

    def number(self, key: str) -> int:
        row = self.take(key)
        values = {value.strip() for value in row.cell(0).split(",")} - {""}
        if len(values) == 1:  # a list has one value for each memory bank
            row = TableRow(row.place, tuple(values))
        return row.whole_number(0, key, 1, _UNLIMITED_BYTES_PER_CYCLE)

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        row = self.take(key)
        if row.cell(0).lower() not in choices:
            raise Error(f"{row.place}: {key} is '{row.cell(0)}'. Use {' or '.join(choices)}.")
        return row.cell(0).lower()

    def untaken(self) -> list[str]:
        return [key for identity, (key, _) in self._entries.items() if identity not in self._taken]


def _identity(key: str) -> str:
    return bare(key).removesuffix("kb")  # version 1 leaves the unit out
