"""Tables for spreadsheets."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from io import StringIO
from typing import Any


def flat(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, under dotted keys."""
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def csv_text(records: Iterable[Mapping[str, Any]]) -> str:
    """Write a row for each record, and a column for each leaf that any of them has."""
    rows = [{key: _cell(value) for key, value in flat(record)} for record in records]
    text = StringIO()
    headings = dict.fromkeys(key for row in rows for key in row)
    writer = csv.DictWriter(text, headings, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """Escape a value so that no spreadsheet takes it for a formula or for the end of a row."""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    return ("'" * is_formula + value).replace("\r", "\n")
