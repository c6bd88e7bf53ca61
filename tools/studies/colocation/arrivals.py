"""When a tenant's requests arrive."""

import re
import zlib

import numpy as np

from npucc.configs.tables import TableRow, read_table
from npucc.configs.units import DURATION
from npucc.errors import Error
from npucc.files import PathLike
from npucc.tools.studies.colocation.schema import MAX_SECONDS, Tenant

_UNITS = {
    "ms": r"ms|msecs?|millis(econds)?",
    "us": r"[uµμ]s|usecs?|micros(econds)?",
    "ns": r"ns|nsecs?|nanos(econds)?",
}
_OTHER_UNITS = re.compile(r"cycles?|min(ute)?s?|h|hours?|ps")
_NUMBERING = re.compile(r"(request[ _]?)?(id|no|number)?(?<=.)|index", re.IGNORECASE)
_TIME_HEADING = re.compile(r"time|arriv|seconds|^(t|s|ms|us|ns)\b", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"[+-]?\.?\d|nan$|-?inf$|#", re.IGNORECASE)


def arrival_seconds(tenant: Tenant, seed: int) -> tuple[np.ndarray, float]:
    """Return the times of one round of requests, and the least time until the next round."""
    arrivals, count = tenant.arrivals, tenant.requests or 1
    if arrivals.at:
        return np.array(arrivals.at[:count]), 0.0
    if arrivals.poisson:
        # The name keeps tenants' streams apart, whatever their order.
        random = np.random.default_rng([seed, zlib.crc32(tenant.name.encode(errors="replace"))])
        times = random.exponential(1 / arrivals.poisson, count).cumsum()
        return times, float(times[-1])
    period = arrivals.every or 0.0
    return np.arange(count) * period, count * period


def read_times(path: PathLike) -> tuple[float, ...]:
    """Return the only column of a table, or the one that is headed as times. Seconds by default."""
    table = read_table(path, blanks_part=False)
    rows = [*([table.header] if table.header else []), *table.rows]
    first = next(
        (n for n, row in enumerate(rows) if any(map(_STARTS_AS_NUMBER.match, row.cells))), None
    )
    if first is None:
        raise Error(f"{table.end}: there is no arrival time. Give one on each line, such as 5ms.")
    # Of the rows of words at the top, those below the heading are faulty times.
    first = max(
        (n + 1 for n in range(first) if _TIME_HEADING.search(" ".join(rows[n].cells))),
        default=first,
    )
    header = rows[first - 1] if first else None
    column, unit = _time_column(header, rows[first])
    width, times = len((header or rows[first]).cells), [0.0]
    for row in rows[first:]:
        if header is None or row.cells != header.cells:
            times.append(_time(row, column, unit, width, times[-1]))
    return tuple(times[1:])


def _time_column(header: TableRow | None, first: TableRow) -> tuple[int, str]:
    names = header.cells if header else ("",) * len(first.cells)
    columns = [n for n, name in enumerate(names) if len(names) == 1 or _TIME_HEADING.search(name)]
    if len(columns) != 1 or _NUMBERING.fullmatch(names[columns[0]]):
        raise Error(
            f"{(header or first).place}: it is unclear which column holds the arrival times. Head "
            "just one of them 'time', and use a point for decimals."
        )
    words = re.findall(
        r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", names[columns[0]]).lower()
    )
    if other := next(filter(_OTHER_UNITS.fullmatch, words), None):
        raise Error(
            f"{(header or first).place}: times in '{other}' are not read. Use s, ms, us or ns."
        )
    units = (unit for unit, form in _UNITS.items() if any(re.fullmatch(form, w) for w in words))
    return columns[0], next(units, "s")


def _time(row: TableRow, column: int, unit: str, width: int, previous: float) -> float:
    text = row.decimal(column)
    try:
        if row.cells[0].lower() in ("total", "sum", "average", "mean"):
            raise ValueError("the row is a summary; remove it")
        if len(row.cells) > width:
            raise ValueError("the row has more cells than the first; use a point for decimals")
        seconds = DURATION.parse(text if text[-1:].isalpha() else text + unit)
        if not 0 <= seconds <= MAX_SECONDS:
            raise ValueError(f"times count from the start of the run, up to {MAX_SECONDS:,} s")
        if seconds < previous:
            raise ValueError("it is before the one above; give the times in order")
    except ValueError as error:
        raise Error(f"{row.place}: the arrival time cannot be '{text[:40]}': {error}.") from None
    return seconds
