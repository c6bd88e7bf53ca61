"""From a page's parts to its HTML."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from npucc.tools.reports.pages.parts import Page

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(page: Page, warnings: Sequence[str], version: str) -> str:
    template = _TEMPLATES.get_template("page.html.j2")
    return template.render(page=page, warnings=warnings, version=version)
