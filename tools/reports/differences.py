"""Saying in what two chips differ, where a figure depends on both."""

from npucc.configs.schema import Config
from npucc.tools.reports.sheets import flat

_LABELS = ("name", "description", "format_version")
# No schedule depends on these.
_UNKNOWN_TO_THE_COMPILER = ("technology.", "energy.", "area.", "links.", "dram.capacity")
_SHOWN = 4


def differences(chip: Config, other: Config) -> dict[str, list[object]]:
    """Map each key in which two chips differ to the first one's value and the other's."""
    if chip == other:  # the usual case, and writing a config out takes milliseconds
        return {}
    ours, theirs = (dict(flat(each.to_dict(derived=False))) for each in (chip, other))
    pairs = {key: [ours.get(key), theirs.get(key)] for key in {**ours, **theirs}}
    return {key: pair for key, pair in pairs.items() if key not in _LABELS and pair[0] != pair[1]}


def in_words(differing: dict[str, list[object]]) -> str:
    words = [f"{key} {ours} (not {theirs})" for key, (ours, theirs) in differing.items()]
    more = f" and {len(words) - _SHOWN} more" if len(words) > _SHOWN else ""
    return ", ".join(words[:_SHOWN]) + more


def compiled_for_another(compiled_for: Config, timed_on: Config) -> list[str]:
    """Warn if a binary's schedules were chosen for other speeds than those it is timed at."""
    differing = differences(compiled_for, timed_on)
    weighed = {k: v for k, v in differing.items() if not k.startswith(_UNKNOWN_TO_THE_COMPILER)}
    if not weighed:
        return []
    return [
        f"The binary was compiled for {in_words(weighed)}. Compiled for this chip, the model may "
        "take another time."
    ]
