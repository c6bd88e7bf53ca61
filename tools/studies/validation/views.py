"""A validation report as tables for a terminal, and as a plot."""

from collections.abc import Iterator
from html import escape
from math import ceil, floor, log10

from rich.console import Group, RenderableType

from npucc.quantities import count, percent
from npucc.tools.reports.diff.rows import Figure, Row
from npucc.tools.reports.report import Data, ReportKind
from npucc.tools.reports.terminal import literal, table

_VERDICTS = {True: "met", False: "MISSED", None: ""}
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_HEIGHT = 440, 270, 30
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 420, 36, 222  # of the axes, within a panel
_ERROR_STEP = 0.2
_INK = "#1f5fa8"


def summary(report: Data) -> RenderableType:
    parts: list[RenderableType] = []
    for suite in report["suites"]:
        rows = (
            (
                row["name"],
                f"{row['reference']:,.0f}",
                f"{row['simulated']:,.0f}",
                f"{row['error']:+.1%}",
                "fitted" * row["fitted"],
            )
            for row in suite["rows"]
        )
        parts.append(literal(f"{suite['title']} ({suite['unit']})", "bold"))
        parts += [table(("Row", "Reference", "npucc", "Error", ""), rows, numeric=(1, 2, 3)), ""]
        for claim in suite["claims"]:
            verdict = _VERDICTS[claim["passed"]]
            parts.append(literal(f"{claim['label']}: {claim['change']:+.1%}, {verdict}"))
        parts += [""] * bool(suite["claims"])
    means = (
        (
            suite["name"],
            mean["label"],
            mean["rows"],
            percent(mean["mean_error"]),
            percent(mean["worst_error"]),
            _target(mean),
            _verdict(mean),
        )
        for suite in report["suites"]
        for mean in suite["means"]
    )
    headings = ("Suite", "Rows", "Count", "Mean error", "Worst", "Target", "")
    return Group(*parts, table(headings, means, numeric=(2, 3, 4)))


def _verdict(mean: Data) -> str:
    words = [_VERDICTS[mean.get("meets_target", mean["passed"])]]
    if (bound := mean.get("regression_bound")) and mean["passed"] is not None:
        words.append(f"{'within' if mean['passed'] else 'OVER'} the regression bound, {bound:.0%}")
    return "; ".join(filter(None, words))


def _target(mean: Data) -> str:
    if mean["passed"] is None:
        return ""
    targets = {"mean": mean["target"], "worst": mean["worst_target"]}
    return ", ".join(f"{of} {percent(share)}" for of, share in targets.items() if share is not None)


def plot(report: Data) -> str:
    """Return an SVG of every row's error against its reference, with a panel for each suite."""
    suites = report["suites"]
    columns = min(len(suites), 2)
    width = columns * _PANEL_WIDTH
    height = ceil(len(suites) / columns) * _PANEL_HEIGHT + _LEGEND_HEIGHT
    worst = max(abs(row["error"]) for suite in suites for row in suite["rows"])
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        "<title>The error of each simulated time against its reference</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for number, suite in enumerate(suites):
        row, column = divmod(number, columns)
        lines.append(f'<g transform="translate({column * _PANEL_WIDTH} {row * _PANEL_HEIGHT})">')
        lines += [*_panel(suite, steps=floor(worst / _ERROR_STEP) + 1), "</g>"]
    for x, is_fitted, label in (
        (_LEFT, True, "used for fitting"),
        (_LEFT + 140, False, "not used"),
    ):
        lines += [
            _dot(x, height - 16, is_fitted, label),
            _text(x + 10, height - 12, label, "start"),
        ]
    return "\n".join([*lines, "</svg>", ""])


def _panel(suite: Data, steps: int) -> Iterator[str]:
    decades = [log10(row["reference"]) for row in suite["rows"]]
    first, last = floor(min(decades)), floor(max(decades)) + 1

    def x_of(decade: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (decade - first) / (last - first)

    def y_of(error: float) -> float:
        return (_TOP + _BOTTOM - (_BOTTOM - _TOP) * error / (steps * _ERROR_STEP)) / 2

    yield f'<text x="{_LEFT}" y="22" font-weight="bold">{escape(suite["title"])}</text>'
    for step in range(-steps, steps + 1):
        y, colour = y_of(step * _ERROR_STEP), "#ddd" if step else "#666"
        yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="{colour}"/>'
        yield _text(_LEFT - 8, y + 4, f"{step * _ERROR_STEP:+.0%}" if step else "0", "end")
    for decade in range(first, last + 1):
        yield _text(x_of(decade), _BOTTOM + 18, count(10**decade))
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, f"reference, {suite['unit']}")
    for row, position in zip(suite["rows"], decades, strict=True):
        label = f"{row['name']}: {row['error']:+.1%}"
        yield _dot(x_of(position), y_of(row["error"]), row["fitted"], label)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _dot(x: float, y: float, is_fitted: bool, label: str) -> str:
    paint = f'stroke="{_INK}" fill="{"white" if is_fitted else _INK}"'
    title = f"<title>{escape(label)}</title>"
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" {paint}>{title}</circle>'


def _diff_rows(report: Data) -> Iterator[Row]:
    for suite in report["suites"]:
        for row in suite["rows"]:
            figures = {"simulated": Figure(row["simulated"])}
            figures["error"] = Figure(abs(row["error"]), percent)
            yield Row(str(suite["title"]), str(row["name"]), figures)
    for suite in report["suites"]:
        for mean in suite["means"]:
            error = Figure(mean["mean_error"], percent, True)
            yield Row("Mean", f"{suite['name']}, {mean['label']}", {"error": error})


VALIDATION = ReportKind(
    "validation", summary, passed=lambda report: report["passed"], diff_rows=_diff_rows
)
