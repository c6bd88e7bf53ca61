"""Reading the values of --parallel, --tp-plan and --param-group."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from npucc.errors import Error, suggestion

AXES = ("pp", "dp", "ep", "fsdp", "tp")  # ranks count the last fastest
STYLES = ("colwise", "rowwise", "whole")
_GROUP_KEYS = ("lr", "weight_decay")


def degrees_of(given: object) -> dict[str, int]:
    """Give the size of every axis, from text such as dp=2,tp=4 or from a dict."""
    text = (
        ",".join(f"{k}={v}" for k, v in given.items()) if isinstance(given, Mapping) else str(given)
    )
    degrees: dict[str, int] = {}
    for word in re.sub(r"\s*[=:]\s*", "=", text.lower()).replace(",", " ").split() or [""]:
        name, _, size = word.partition("=")
        if name not in AXES or name in degrees or not re.fullmatch(r"[1-9][0-9]{0,8}", size):
            raise Error(
                f"--parallel {text}: '{word}' is not an axis with its size."
                f"{suggestion(name, AXES) if name not in AXES else ''} Give each of "
                f"{', '.join(AXES)} once at most, as in fsdp=8,tp=4."
            )
        degrees[name] = int(size)
    return {name: degrees.get(name, 1) for name in AXES}


def spelt(degrees: Mapping[str, int]) -> str:
    return (
        ",".join(f"{name}={degrees[name]}" for name in AXES if degrees.get(name, 1) > 1) or "dp=1"
    )


def styles_of(texts: Iterable[object]) -> dict[str, str]:
    styles = {}
    for text in map(str, texts):
        pattern, _, style = (word.strip() for word in text.rpartition("="))
        if not pattern or style not in STYLES:
            raise Error(
                f"--tp-plan {text}: give a module's name or pattern, then = and one of "
                f"{', '.join(STYLES)}."
            )
        styles[pattern] = style
    return styles


def group_of(text: str) -> tuple[str, dict[str, float]]:
    """Read PATTERN:lr=X,weight_decay=Y."""
    pattern, _, rest = str(text).replace(" ", "").rpartition(":")
    pairs = (word.partition("=") for word in rest.split(","))
    with suppress(ValueError):
        settings = {key.replace("-", "_"): float(value) for key, _, value in pairs}
        if pattern and all(key in _GROUP_KEYS and 0 <= x < 3e38 for key, x in settings.items()):
            return pattern, settings
    raise Error(
        f"--param-group {text}: give a pattern for parameters' names, and their lr or "
        "weight_decay, as in '*.bias:lr=0.01,weight_decay=0'."
    )
