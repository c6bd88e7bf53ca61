"""SCALE-Sim's topology files: a table of convolutions or of GEMMs, one layer a row."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from npucc.configs.schema import parse_sparsity
from npucc.configs.tables import Table, TableRow, bare, read_table
from npucc.errors import Error
from npucc.files import PathLike

MAX_LAYERS = 100_000
_MAX_SIZE = 2**30

# Each column in SCALE-Sim's order, with the headings that it goes by.
_GEMM = {"M": "m", "N": "n", "K": "k"}
_CONVOLUTION = {
    "the input height": "(ifmap|input)h(eight)?",
    "the input width": "(ifmap|input)w(idth)?",
    "the filter height": "filt(er)?h(eight)?",
    "the filter width": "filt(er)?w(idth)?",
    "the number of channels": "(num)?channels?",
    "the number of filters": "(num)?filters?",
    "the stride": "strides?",
}


@dataclass(frozen=True)
class TableLayer:
    """One row of a table of layers.

    Shapes have their channels last. A GEMM's are (M, K) and (N, K).
    """

    name: str
    input_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    stride: int = 1
    groups: int = 1
    sparsity: tuple[int, ...] = ()


def read_topology(path: PathLike, batch: int = 1) -> list[TableLayer]:
    """Read the layers, under distinct names. A warning says which columns are ignored."""
    table = read_table(path, least_columns=1 + len(_GEMM))
    if not table.rows:  # GEMMs may have headings and no names
        unnamed = read_table(path, least_columns=len(_GEMM))
        table = unnamed if set(unnamed.names) == set(_GEMM.values()) else table
    if len(table.rows) > MAX_LAYERS:
        raise Error(f"{path} has more than {MAX_LAYERS:,} layers. Split it.")
    rows = [row for row in table.rows if len(row.cells) > 1]  # a name alone is a title
    if rows and bare(rows[-1].cell(0)) in ("total", "sum"):
        total = rows.pop()
        warnings.warn(f"{total.place}: ignored the row '{total.cell(0)}'.", stacklevel=2)
    if not rows:
        raise Error(
            f"{table.end}: the file ends without a layer. Each row is `name, M, N, K`, or `name, "
            "input height, input width, filter height, filter width, channels, filters, stride`."
        )
    is_gemm = set(_GEMM.values()) <= set(table.names) or (
        len((table.header or rows[0]).cells) <= len(_GEMM) + 2
        and len(rows[0].cells) <= len(_GEMM) + 2
    )
    columns = _columns(table, _GEMM if is_gemm else _CONVOLUTION)
    if batches := [n for n, name in enumerate(table.names) if re.fullmatch("batch(size)?", name)]:
        columns["the batch"] = batches[0]
    name_column = next(n for n in count() if n not in columns.values())
    patterns = _sparsity_column(rows, {name_column, *columns.values()})
    layers = []
    for row, name in zip(rows, _distinct([row.cell(name_column) for row in rows]), strict=True):
        sizes = [
            row.whole_number(column, what, 1, _MAX_SIZE)
            if row.cell(column) or what != "the batch"
            else 1
            for what, column in columns.items()
        ]
        row_batch = batch * (sizes.pop() if batches else 1)
        layers.append(
            _gemm(name, row_batch, *sizes)
            if is_gemm
            else _convolution(row, name, row_batch, *sizes)
        )
    if patterns is not None:
        layers = [
            replace(x, sparsity=_sparsity(row, patterns))
            for x, row in zip(layers, rows, strict=True)
        ]
    if ignored := _ignored(table, rows, {name_column, patterns or 0, *columns.values()}):
        warnings.warn(f"{path}: ignored {', '.join(ignored)}.", stacklevel=2)
    return layers


def _columns(table: Table, patterns: dict[str, str]) -> dict[str, int]:
    """Find the columns by heading if each is there once, and otherwise by position."""
    found = {
        what: [n for n, name in enumerate(table.names) if re.fullmatch(pattern, name)]
        for what, pattern in patterns.items()
    }
    if all(len(columns) == 1 for columns in found.values()):
        return {what: columns[0] for what, columns in found.items()}
    return dict(zip(patterns, count(1)))


def _sparsity_column(rows: Sequence[TableRow], used: set[int]) -> int | None:
    columns = sorted(set(range(max(len(row.cells) for row in rows))) - used)
    return next(
        (n for n in columns if any(re.fullmatch(r"\d+ *: *\d+", r.cell(n)) for r in rows)), None
    )


def _sparsity(row: TableRow, column: int) -> tuple[int, ...]:
    kept, _, among = (text := row.cell(column)).partition(":")
    try:
        return () if kept.strip() == among.strip() else parse_sparsity(text)
    except ValueError as error:
        raise Error(f"{row.place}: the sparsity is '{text[:20]}'; {error}.") from None


def _gemm(name: str, batch: int, m: int, n: int, k: int) -> TableLayer:
    return TableLayer(name, (batch * m, k), (n, k))


def _convolution(row: TableRow, name: str, batch: int, *sizes: int) -> TableLayer:
    height, width, filter_height, filter_width, channels, filters, stride = sizes
    if filter_height > height or filter_width > width:
        raise Error(
            f"{row.place}: the {filter_height}×{filter_width} filter is larger than the "
            f"{height}×{width} input. Include the padding in the input's size."
        )
    # SCALE-Sim rounds the output's size up, so the last window may reach past the input.
    height += (filter_height - height) % stride
    width += (filter_width - width) % stride
    groups = channels if "DP" in name else 1
    filter_shape = (groups * filters, filter_height, filter_width, channels // groups)
    return TableLayer(name, (batch, height, width, channels), filter_shape, stride, groups)


def _distinct(names: Sequence[str]) -> Iterator[str]:
    """Yield names that a module can have; a repeated one gets a number."""
    taken: set[str] = set()
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
    for name in names:
        stem = re.sub(r"\W+", "_", name).strip("_") or "layer"
        numbered = (stem if n == 1 else f"{stem}_{n}" for n in numbers[stem])
        name = next(each for each in numbered if each not in taken)
        taken.add(name)
        yield name


def _ignored(table: Table, rows: Sequence[TableRow], used: set[int]) -> list[str]:
    notes = []
    for column in sorted(set(range(max(len(row.cells) for row in rows))) - used):
        if any(row.cell(column) for row in rows):
            heading = table.header.cell(column) if table.header else ""
            notes.append(f"column '{heading}'" if heading else f"column {column + 1}")
    return notes
