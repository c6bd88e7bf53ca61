"""Charts of grouped horizontal bars, as SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from npucc.tools.reports.terminal import literal

_COLOURS = ("#9aa5b1", "#1f6fb5", "#e08a1e")
_BAR, _GAP, _TOP, _MARGIN = 14, 12, 78, 16
_PANEL_WIDTH, _VALUE_WIDTH, _LETTER_WIDTH = 270, 70, 7
_MAX_LETTERS = 60


@dataclass(frozen=True)
class Panel:
    title: str
    values: Sequence[Sequence[float]]  # [row][series]


def bar_chart(
    title: str, rows: Sequence[str], series: Sequence[str], panels: Sequence[Panel]
) -> str:
    """Draw panels side by side, each with its own scale from 0."""
    left = 2 * _MARGIN + _LETTER_WIDTH * min(max(map(len, rows)), _MAX_LETTERS)
    row_height = len(series) * _BAR + _GAP
    width, height = left + len(panels) * _PANEL_WIDTH, _TOP + len(rows) * row_height + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="DejaVu Sans, Verdana, sans-serif" '
        'font-size="12" fill="#1f2933">',
        _box(0, 0, width, height, "white"),
        _text(_MARGIN, 24, title, 'font-size="15" font-weight="bold"'),
    ]
    for number, name in enumerate(series):
        x = _MARGIN + number * 90
        parts += [_box(x, 35, 11, 11, _COLOURS[number]), _text(x + 16, 45, name)]
    for number, name in enumerate(rows):
        y = _TOP + number * row_height + len(series) * _BAR // 2 + 4
        parts.append(_text(left - 10, y, name[:_MAX_LETTERS], 'text-anchor="end"'))
    for number, panel in enumerate(panels):
        parts += _panel(panel, left + number * _PANEL_WIDTH, row_height)
    return "\n".join([*parts, "</svg>\n"])


def _panel(panel: Panel, left: int, row_height: int) -> Iterator[str]:
    scale = (_PANEL_WIDTH - _VALUE_WIDTH) / (max(map(max, panel.values)) or 1)
    yield _text(left, _TOP - 10, panel.title, 'font-weight="bold"')
    for row, values in enumerate(panel.values):
        for number, value in enumerate(values):
            top = _TOP + row * row_height + number * _BAR
            label = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            yield _box(left, top, value * scale, _BAR - 1, _COLOURS[number])
            yield _text(left + value * scale + 4, top + _BAR - 3, label, 'font-size="11"')


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:.1f}" height="{height:g}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:g}" {style}>{escape(literal(text).plain)}</text>'
