"""Collects all that the NPU cannot run, to name it in one error."""

from collections import defaultdict

from npucc.errors import Error
from npucc.ir.graph import Location

_PLACES_SHOWN = 3


class Refusals:
    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, what: str, location: Location) -> None:
        module = f"module '{location.module}'" if location.module else "the top module"
        line = f" at {location.source}" if location.file else ""
        self._places[what][f"in {module}{line}"] = None

    def check(self) -> None:
        if self._places:
            lines = (
                f"  {what}: {_listed(list(places))}\n" for what, places in self._places.items()
            )
            raise Error(
                f"The model uses what the NPU cannot run:\n{''.join(lines)}"
                "Write these with the operators that `npucc list ops` shows, or say how with "
                "npucc.register_op."
            )


def _listed(places: list[str]) -> str:
    hidden = len(places) - _PLACES_SHOWN
    return "; ".join(places[:_PLACES_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
