"""From a model, a chip and a load to the report of serving it."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.reports.report import Report
from npucc.tools.run.options import Options
from npucc.tools.run.workload import Workload
from npucc.tools.studies.serving.options import Serving, ServingStudy
from npucc.tools.studies.serving.policies import chooser
from npucc.tools.studies.serving.report import curve_point, serving_report
from npucc.tools.studies.serving.requests import Request, at_rate, made_requests, sped_up
from npucc.tools.studies.serving.runs import Run, Stage, serve_once
from npucc.tools.studies.serving.steps import StepBinary
from npucc.tools.studies.serving.tokens import TokenCheck
from npucc.tools.studies.serving.traces import read_trace
from npucc.tools.workloads.formats import rules_of
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.paging import Paging

_ATTAINMENT, _RATE_PRECISION, _MOST_HALVINGS = 0.9, 1.02, 12
_CURVE = (0.25, 0.5, 0.7, 0.85, 1.0, 1.2)  # shares of the highest throughput


@dataclass(frozen=True)
class Arrivals:
    """The requests of a load, which can be read any number of times and at any rate."""

    serving: Serving
    seed: int
    held: Sequence[Request] | None = None  # in place of the file

    @staticmethod
    def of(serving: Serving, seed: int, is_held: bool = False) -> "Arrivals":
        """Read the load once, so that a bad line is refused before the long work."""
        arrivals = Arrivals(serving, seed)
        if serving.requests and (is_held or not os.path.isfile(serving.requests)):
            arrivals = replace(arrivals, held=tuple(arrivals._requests()))
        assert arrivals._span
        return arrivals

    def _requests(self) -> Iterable[Request]:
        serving = self.serving
        if serving.requests is None:
            return made_requests(serving, self.seed)
        return islice(self.held or read_trace(serving.requests), serving.num_prompts)

    @cached_property
    def _span(self) -> tuple[int, float]:
        """The number of requests, and the seconds from the first to the last."""
        count, last_seconds = 0, 0.0
        for count, request in enumerate(self._requests(), 1):  # noqa: B007
            last_seconds = request.arrival_seconds
        return count, last_seconds

    def at(self, rate: float | None = None) -> Iterator[Request]:
        """Give the requests at this mean rate, in the load's own pattern."""
        serving, (count, seconds) = self.serving, self._span
        if serving.request_rate is None and seconds:
            return sped_up(self._requests(), rate * seconds / count if rate else 1)
        rate = rate or serving.request_rate or math.inf
        return at_rate(self._requests(), count, rate, serving.burstiness or 1, self.seed)


def paging_of(serving: Serving) -> Paging:
    return Paging(
        *(serving.max_num_batched_tokens, serving.max_num_seqs, serving.block_size),
        *(serving.max_model_len, serving.num_speculative_tokens + 1),
    )


def served_options(options: Options, serving: Serving, has_weights: bool = False) -> Options:
    """Give the options with which the step is captured."""
    chips = serving.tensor_parallel_size
    if chips and options.chips not in (None, chips):
        raise Error("--tensor-parallel-size and --chips are the same setting. Leave one out.")
    chips = options.chips or (chips if chips != 1 else None)
    return replace(options, chips=chips, weights=has_weights)


def serve(
    model: str, chip: Config, options: Options, serving: Serving, study: ServingStudy, exact: bool
) -> Report:
    _refuse_clashes(options, serving, study)
    arrivals, options = Arrivals.of(serving, options.seed), served_options(options, serving)
    options = replace(options, weights=study.check_tokens)
    workload = capture_named(model, options, chip, paging_of(serving))
    return serve_workload(workload, chip, arrivals, study, exact)


def _refuse_clashes(options: Options, serving: Serving, study: ServingStudy) -> None:
    chooser(serving, options, float)
    if study.find_rate and not serving.goodput:
        raise Error("--find-rate needs limits to meet. Add --goodput, as in ttft:500 tpot:50.")
    if study.check_tokens and rules_of(options):
        raise Error(
            "--check-tokens compares with the unquantised model, so it takes no narrow format. "
            "`npucc run --phase decode` checks a quantised step."
        )
    if study.check_tokens and not options.weights:
        raise Error("--check-tokens needs the weights. Leave --no-weights out.")
    if study.check_tokens and (
        study.find_rate or serving.prefill_replicas or serving.num_speculative_tokens
    ):
        raise Error(
            "--check-tokens takes no --find-rate, --prefill-replicas or --num-speculative-tokens. "
            "Leave one out."
        )


def serve_workload(
    workload: Workload, chip: Config, arrivals: Arrivals, study: ServingStudy, exact: bool
) -> Report:
    serving, seed = arrivals.serving, arrivals.seed
    step = prefill_step = StepBinary(workload, paging_of(serving), chip, serving)
    if serving.prefill_config:
        prefill_step = StepBinary(
            workload, step.paging, load_config(serving.prefill_config), serving
        )
    stages = [Stage(step, serving.data_parallel_size, exact, seed)]
    stages += [Stage(prefill_step, serving.prefill_replicas, exact, seed)] * bool(
        serving.prefill_replicas
    )
    check = _token_check(step, arrivals) if study.check_tokens else None
    for each in (step, prefill_step):
        each.recall()
    curve = _Curve(stages, arrivals)
    rate = curve.highest_rate(study.attainment or _ATTAINMENT) if study.find_rate else None
    if study.load_curve and not check:
        curve.fill()
    run = serve_once(stages, serving, arrivals.at(rate), seed, study.save_detailed, check)
    found: dict[str, Any] = {"load_curve": curve.points(), "max_request_rate": rate}
    found["check"] = check and check.verdict()
    report = serving_report(stages, serving, run, found, study, curve.warnings)
    for each in {step, prefill_step}:
        each.keep()
    return report


def _token_check(step: StepBinary, arrivals: Arrivals) -> TokenCheck:
    if not step.workload.options.weights:
        raise Error(f"{step.workload.name} has no weights to check tokens with. Name hf:ID.")
    # Blocks that the load could never reach would only fill this computer's memory.
    size = step.paging.block_size
    needed = sum(-(-(each.prompt_tokens + each.output_tokens) // size) for each in arrivals.at())
    step.blocks = min(step.blocks, needed + 1)
    return TokenCheck(step, arrivals.seed)


class _Curve:
    """Runs of the load at other rates."""

    def __init__(self, stages: Sequence[Stage], arrivals: Arrivals) -> None:
        self._stages, self._arrivals = stages, arrivals
        self._points: dict[float, dict[str, Any]] = {}
        self.warnings: list[str] = []

    def _run(self, rate: float) -> Run:
        arrivals = self._arrivals
        return serve_once(self._stages, arrivals.serving, arrivals.at(rate), arrivals.seed)

    def _attainment(self, rate: float) -> float:
        if rate not in self._points:
            self._points[rate] = curve_point(rate, self._run(rate), self._arrivals.serving)
        return self._points[rate]["attainment"]

    @cached_property
    def _saturation(self) -> float:
        """The requests a second that are served when all arrive at once."""
        figures = self._run(math.inf).measured.figures(self._arrivals.serving)
        return figures["request_throughput"]

    def fill(self) -> None:
        for share in _CURVE if self._saturation else ():
            self._attainment(share * self._saturation)

    def highest_rate(self, attainment: float) -> float | None:
        """Bisect. A rate above the saturation only fills the queues, however short the load is."""
        low = high = self._saturation
        for _ in range(_MOST_HALVINGS if low else 0):
            if self._attainment(low) >= attainment:
                while high > _RATE_PRECISION * low:
                    middle = math.sqrt(low * high)
                    is_met = self._attainment(middle) >= attainment
                    low, high = (middle, high) if is_met else (low, middle)
                return low
            low, high = low / 2, low
        self.warnings.append(
            f"At no rate do {attainment:.0%} of the requests meet the limits. The figures are "
            "those of the load as it was given."
        )
        return None

    def points(self) -> list[dict[str, Any]]:
        return [point for _, point in sorted(self._points.items())]
