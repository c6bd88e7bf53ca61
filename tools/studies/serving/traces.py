"""Reading traces of requests as their makers publish them, line by line."""

import json
import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import accumulate, chain
from typing import Any, NamedTuple

from npucc import files
from npucc.configs.pasted import tidy
from npucc.configs.tables import TableRow, bare, stream_rows
from npucc.errors import Error
from npucc.tools.studies.serving.options import MAX_REQUESTS, MAX_TOKENS
from npucc.tools.studies.serving.requests import Request

_MOONCAKE_BLOCK = 512
_TITLE_LINES = 20


class _Format(NamedTuple):
    """The names of a trace's fields."""

    time: str
    prompt: str
    output: str
    seconds_per_unit: float = 1
    least_output: int = 1


_FORMATS = (
    _Format("TIMESTAMP", "ContextTokens", "GeneratedTokens"),  # Azure
    _Format("timestamp", "input_length", "output_length", 1e-3),  # Mooncake
    _Format("Timestamp", "Request tokens", "Response tokens", least_output=0),  # BurstGPT
    _Format("arrived_at", "num_prefill_tokens", "num_decode_tokens"),  # Vidur
    _Format("arrival_time_ns", "input_toks", "output_toks", 1e-9),  # LLMServingSim
    _Format("planned_s", "prompt_tokens", "output_tokens"),
)
_KNOWN = "; ".join(", ".join(each[:3]) for each in _FORMATS)
_Record = tuple[TableRow, _Format, Mapping[str, int], Mapping[str, Any]]


def read_trace(path: str) -> Iterator[Request]:
    """Yield the requests, with times from the first one's. Without times, all come at once."""
    first, before = None, -math.inf
    for number, (row, kind, columns, lists) in enumerate(_records(path)):
        if number == MAX_REQUESTS:
            raise Error(f"{path} has over {MAX_REQUESTS:,} requests. Take some with --num-prompts.")
        time = _time(row, columns[bare(kind.time)], kind) if bare(kind.time) in columns else 0
        if time < before:
            raise Error(f"{row.place}: it arrives before the request above it. Sort the trace.")
        first, before = time if first is None else first, time
        prompt, output = (
            row.whole_number(columns[bare(name)], name, kind.least_output, MAX_TOKENS)
            for name in (kind.prompt, kind.output)
        )
        priority = 0
        if "priority" in columns:
            priority = row.whole_number(columns["priority"], "priority", -(2**31), 2**31)
        seconds = (time - first) * kind.seconds_per_unit
        yield Request(seconds, prompt, output, *_labels(row, lists, prompt), priority)
    if first is None:
        raise Error(f"{path} holds no request. Its fields must be one of: {_KNOWN}.")


def _records(path: str) -> Iterator[_Record]:
    lines = enumerate(files.read_lines(path), 1)
    start = []
    for number, line in lines:
        start.append((number, line))
        if (text := tidy(line).strip()) and not text.startswith("#"):
            everything = chain(start, lines)
            read = _json_records if text[0] in "{[" else _table_records
            yield from read(path, everything)


def _format_of(names: Any) -> _Format | None:
    return next((f for f in _FORMATS if bare(f.prompt) in names and bare(f.output) in names), None)


def _table_records(path: str, lines: Iterator[tuple[int, str]]) -> Iterator[_Record]:
    rows = stream_rows((line for _, line in lines), path)
    for _, header in zip(range(_TITLE_LINES), rows, strict=False):
        columns = {bare(cell): column for column, cell in enumerate(header.cells)}
        if kind := _format_of(columns):
            for row in (each for each in rows if each.cells != header.cells):
                if len(row.cells) > len(header.cells):
                    raise Error(
                        f"{row.place} has more cells than the heading. Is a comma too many?"
                    )
                yield row, kind, columns, {}
            return
    raise Error(f"{path} has no heading that npucc knows. The columns must be one of: {_KNOWN}.")


def _json_records(path: str, lines: Iterator[tuple[int, str]]) -> Iterator[_Record]:
    fields = None
    for number, line in lines:
        place, text = f"{path}, line {number}", tidy(line).strip()
        if not text or text.startswith("#"):
            continue
        try:
            record = {bare(name): value for name, value in json.loads(text).items()}
        except (ValueError, AttributeError, RecursionError):
            raise Error(f"{place} is not one JSON object. Give a request on each line.") from None
        if not (kind := _format_of(record)):
            raise Error(f"{place} lacks the lengths. Its fields must be one of: {_KNOWN}.")
        fields = fields or (kind, bare(kind.time) in record)
        if fields != (kind, bare(kind.time) in record):
            raise Error(f"{place} has other fields than the first request. Give each the same.")
        cells = ("" if isinstance(value, list) else str(value) for value in record.values())
        yield TableRow(place, tuple(cells)), kind, {n: i for i, n in enumerate(record)}, record


def _time(row: TableRow, column: int, kind: _Format) -> float:
    text = row.decimal(column)
    try:
        if math.isfinite(time := float(text)) and 0 <= time < 1e19:
            return int(text) if text.isdigit() else time
    except ValueError:
        pass
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        raise Error(
            f"{row.place}: {kind.time} is '{text[:40]}'. Give a number from 0 on, or a date such "
            "as 2023-11-16 18:17:03.979."
        ) from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp() / kind.seconds_per_unit


def _labels(row: TableRow, record: Mapping[str, Any], prompt: int) -> tuple[tuple[int, ...], int]:
    for name, unit in (("hash_ids", _MOONCAKE_BLOCK), ("input_tok_ids", 1)):
        if (ids := record.get(bare(name))) is not None:
            if not isinstance(ids, list) or not all(type(each) is int for each in ids):
                raise Error(f"{row.place}: {name} must be a list of whole numbers.")
            chained = accumulate(ids[: -(-prompt // unit)], lambda x, y: hash((x, y)), initial=0)
            return tuple(chained)[1:], unit
    return (), 1
