"""The manual's table of keys: `python -m npucc.configs.key_table docs/reference/configs.md`."""

import re
import sys
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from npucc.configs.documents import dotted
from npucc.configs.schema import Config
from npucc.configs.units import Section
from npucc.configs.validation import leaf_fields, limits
from npucc.files import read_text, write_text


def key_table(schema: type[Section] = Config) -> str:
    """Make a Markdown table of every key, from the schema's own descriptions and limits."""
    rows = [
        f"| `{dotted(path)}` | {field.description} | {_values(field)} |"
        for path, field in leaf_fields(schema)
    ]
    return "\n".join(["| Key | Meaning | Values |", "|---|---|---|", *rows])


def _values(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        values = ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    elif field.annotation is bool:
        values = "`true`, `false`"
    else:
        values = " to ".join(limits(field).values())
    return "; ".join(filter(None, (values, "" if field.is_required() else "optional")))


if __name__ == "__main__":
    page = sys.argv[1]
    write_text(page, re.sub(r"\| Key \|.*(\n\|.*)*", lambda _: key_table(), read_text(page)))
