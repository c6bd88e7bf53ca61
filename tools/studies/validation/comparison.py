"""What a suite of reference measurements is, and running one."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from npucc import progress
from npucc.configs.schema import Config
from npucc.tools.run.workload import Workload
from npucc.tools.studies.single_run import time_program
from npucc.tools.studies.validation.measurements import DATA


@dataclass(frozen=True)
class Case:
    name: str
    reference: float
    simulate: Callable[[], float]  # in the unit of `reference`
    is_fitted: bool = False  # whether constants were chosen by it


@dataclass(frozen=True)
class Mean:
    """The mean absolute error of some of a suite's cases. Targets are fractions."""

    label: str
    includes: Callable[[Case], bool] = lambda _: True
    target: float | None = None
    worst_target: float | None = None
    regression_bound: float | None = None  # set after measuring, where a target is missed or absent


@dataclass(frozen=True)
class Claim:
    """A variant of a case that was measured to take longer, by an amount that is not compared."""

    label: str
    case: str
    simulate: Callable[[], float]


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    unit: str
    file: str  # of its measurements, in the folder `data`
    read: Callable[[Path], Sequence[Case]]
    means: tuple[Mean, ...]
    claims: Callable[[], Iterable[Claim]] = tuple

    @cached_property
    def cases(self) -> Sequence[Case]:
        """The cases. Those that a file names alike get a number."""
        uses: Counter[str] = Counter()

        def named(case: Case) -> Case:
            uses[case.name] += 1
            return replace(case, name=case.name + f" #{uses[case.name]}" * (uses[case.name] > 1))

        return list(map(named, self.read(DATA / self.file)))

    def with_data(self, path: str) -> "Suite":
        """Take a user's measurements, for which there is no target."""
        return replace(self, file=os.path.abspath(path), means=(Mean("all"),), claims=tuple)


def seconds_of(workload: Workload, chip: Config) -> float:
    return time_program(workload.compile(chip), chip).seconds


def compare(suite: Suite, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
    """Simulate the cases with `wanted` names, and give the suite's part of the report."""
    every_case = suite.cases
    cases = [case for case in every_case if wanted(case.name)]
    rows: dict[str, dict[str, Any]] = {}
    with progress.task(suite.title, total=len(cases)) as advance:
        for case in cases:
            with progress.reporting(None):
                simulated = case.simulate()
            rows[case.name] = {
                "name": case.name,
                "reference": case.reference,
                "simulated": simulated,
                "error": simulated / case.reference - 1,
                "fitted": case.is_fitted,
            }
            advance()
        claims = []
        for claim in (each for each in suite.claims() if each.case in rows):
            with progress.reporting(None):
                change = claim.simulate() / rows[claim.case]["simulated"] - 1
            claims.append({"label": claim.label, "change": change, "passed": change > 0})
    means = []
    for mean in suite.means:
        names = [case.name for case in every_case if mean.includes(case)]
        if errors := [abs(rows[name]["error"]) for name in names if name in rows]:
            means.append(_summary(mean, errors, is_complete=len(errors) == len(names)))
    described = {"name": suite.name, "title": suite.title, "unit": suite.unit}
    return described | {"rows": list(rows.values()), "means": means, "claims": claims}


def _summary(mean: Mean, errors: Sequence[float], is_complete: bool) -> dict[str, Any]:
    """Summarise the errors of one mean.

    A target is for all of a mean's cases, so some of them neither meet nor miss it.
    """
    figures = ((fmean(errors), mean.target), (max(errors), mean.worst_target))
    verdicts = [figure <= target for figure, target in figures if target is not None]
    meets_target = all(verdicts) if verdicts and is_complete else None
    bound = mean.regression_bound
    return {
        "label": mean.label,
        "rows": len(errors),
        "mean_error": fmean(errors),
        "worst_error": max(errors),
        "target": mean.target,
        "worst_target": mean.worst_target,
        "meets_target": meets_target,
        "regression_bound": bound,
        "passed": fmean(errors) <= bound if bound and is_complete else meets_target,
    }
