"""What a search minimises, within which limits, and how it weighs several models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npucc import quantities
from npucc.configs.units import DURATION, ENERGY, POWER, Dimension
from npucc.errors import Error, suggestion
from npucc.tools.studies.sweep.plan import Sweep

Row = Mapping[str, Any]  # with a sweep's columns


class Limited(NamedTuple):
    """A figure that may be limited."""

    column: str
    dimension: Dimension
    form: Callable[[float], str]


_AREA = Dimension("area", "12mm2", {"mm2": 1, "mm²": 1, "mm^2": 1, "cm2": 100}, ("mm2",))
_ENERGY = Dimension("energy", "2mJ", {**ENERGY.units, "mJ": ENERGY.units["uJ"] * 1000}, ("J", "mJ"))
_NUMBER = Dimension("number", "3", {}, ("none",))
LIMITED = {
    "area": Limited("area_mm2", _AREA, "{:,.1f} mm²".format),
    "power": Limited("average_watts", POWER, quantities.watts),
    "latency": Limited("seconds", DURATION, quantities.duration),
    "energy": Limited("joules_per_inference", _ENERGY, quantities.joules),
}
OBJECTIVES: dict[str, Callable[[Row], float]] = {
    "time": lambda row: row["seconds_per_inference"],
    "energy": lambda row: row["joules_per_inference"],
    "edp": lambda row: row["seconds_per_inference"] * row["joules_per_inference"],
    "goodput": lambda row: 1 / max(row["request_goodput"], _LEAST_GOODPUT),
}
_LEAST_GOODPUT = 1e-12  # keeps the time per good request finite
# A limit must hold for every model, so these are the worst model's. The others are weighted means.
_OF_THE_WORST = ("cycles", "seconds", "average_watts", "area_mm2")


@dataclass(frozen=True)
class Goal:
    minimize: str
    limits: Mapping[str, float]  # in base units, by the names of `LIMITED`
    shares: Mapping[str, float]  # of the models; they sum to 1

    @staticmethod
    def of(
        minimize: str | None,
        maximize: str | None,
        limits: Mapping[str, object],
        weights: Mapping[str, object],
        sweep: Sweep,
    ) -> "Goal":
        """Check what the user typed. A model without a weight has 1."""
        models = sweep.models
        _require_known("--minimize", minimize or "time", ("time", "energy", "edp"))
        if maximize:
            _require_known("--maximize", maximize, ("goodput",))
            if minimize or not (sweep.serving and sweep.serving.goodput):
                raise Error("--maximize goodput needs --goodput limits, and takes no --minimize.")
        minimize = maximize or minimize or "time"
        for name in limits:
            _require_known("--limit", name, LIMITED)
        for model in weights:
            _require_known("--weight", model, models)
        given = {m: _positive(f"--weight {m}", weights.get(m, 1), _NUMBER) for m in models}
        return Goal(
            minimize,
            {n: _positive(f"--limit {n}", v, LIMITED[n].dimension) for n, v in limits.items()},
            {model: weight / sum(given.values()) for model, weight in given.items()},
        )

    def excesses(self, row: Row) -> dict[str, float]:
        """Give the share by which each figure is over its limit; 0 or less is within it."""
        return {name: row[LIMITED[name].column] / most - 1 for name, most in self.limits.items()}

    def judged(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Join the rows of one chip's models into one, and say how well it meets the goal."""
        failed = next((row for row in rows if row["status"] != "ok"), None)
        joined = dict(failed or max(rows, key=self._part_of_time))
        joined["model"] = ", ".join(row["model"] for row in rows)
        if failed:
            return joined | {"objective": None, "meets_limits": False, "over_limits": []}
        for column, value in rows[0].items():
            if column in _OF_THE_WORST:
                joined[column] = max(row[column] for row in rows)
            elif isinstance(value, int | float):
                joined[column] = sum(self.shares[row["model"]] * row[column] for row in rows)
                joined[column] = round(joined[column]) if isinstance(value, int) else joined[column]
        over = [name for name, excess in self.excesses(joined).items() if excess > 0]
        objective = OBJECTIVES[self.minimize](joined)
        return joined | {"objective": objective, "meets_limits": not over, "over_limits": over}

    def _part_of_time(self, row: Row) -> float:
        return self.shares[row["model"]] * row["seconds_per_inference"]


def parse_pairs(flag: str, arguments: Iterable[str], example: str) -> dict[str, str]:
    """Read repeated `NAME=VALUE` options. `NAME<=VALUE` means the same."""
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, _, value = argument.rpartition("=")
        if not (name := name.removesuffix("<").strip()):
            raise Error(f"{flag} {argument}: expected NAME=VALUE, such as {example}.")
        if name in pairs:
            raise Error(f"{flag} {name} is given twice. Leave one out.")
        pairs[name] = value
    return pairs


def _require_known(flag: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        raise Error(
            f"{flag} takes no {name!r}.{suggestion(str(name), names)} "
            f"Use one of {', '.join(names)}."
        )


def _positive(where: str, value: object, dimension: Dimension) -> float:
    try:
        number = dimension.parse(value)
    except ValueError as error:
        cause = "expected a number" if dimension is _NUMBER else error
        raise Error(f"{where}={value}: {cause}.") from None
    if number <= 0:
        raise Error(f"{where}={value}: give a value above 0.")
    return number
