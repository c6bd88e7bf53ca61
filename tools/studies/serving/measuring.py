"""Latencies and throughput, as `vllm bench serve` defines and names them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from npucc.tools.studies.serving import scheduler as scheduling
from npucc.tools.studies.serving.options import Metrics
from npucc.tools.studies.serving.requests import Request

_MOST_SAMPLES = 512  # of the timeline
_TIMELINE = ("seconds", "running", "waiting", "cache_use", "output_tokens")


class Measurements:
    """Takes note of a run as it goes, in some bytes for each request and step."""

    def __init__(self, is_detailed: bool = False) -> None:
        self.in_flight = self.output_tokens = 0
        self.last_arrival_seconds = self.end_seconds = 0.0
        self.failures: Counter[str] = Counter()
        self._prompts, self._outputs = array("q"), array("q")
        self._sent, self._ttft, self._e2el = array("d"), array("d"), array("d")
        self._gaps, self._gap_counts = array("d"), array("q")
        self._itls: dict[int, list[float]] | None = defaultdict(list) if is_detailed else None
        self._errors: dict[int, str] = {}
        self._second = self._second_tokens = self._second_requests = 0
        self._most_tokens = self._most_requests = 0
        self._samples: list[tuple[float, ...]] = []
        self._spacing_seconds = self._seen_seconds = 0.0
        self._cache_use = self._cache_seconds = self._peak_cache_use = 0.0

    def _enter_second(self, now: float) -> None:
        if (second := int(now - self._sent[0])) != self._second:
            self._second, self._second_tokens, self._second_requests = second, 0, self.in_flight

    def sent(self, request: Request, now: float, failure: str | None) -> None:
        self._prompts.append(request.prompt_tokens)
        self._outputs.append(request.output_tokens)
        self._sent.append(now)
        self._ttft.append(np.nan)
        self._e2el.append(np.nan)
        self.last_arrival_seconds = request.arrival_seconds
        if failure:
            self.failures[failure] += 1
            self._errors[len(self._sent) - 1] = failure
            return
        self._enter_second(now)
        self.in_flight += 1
        self._second_requests += 1
        self._most_requests = max(self._most_requests, self._second_requests)

    def got_tokens(self, sampled: Iterable[tuple[scheduling.Sequence, int]], now: float) -> None:
        self._enter_second(now)
        since: dict[float, int] = {}
        tokens = 0
        for sequence, count in sampled:
            tokens += count
            if (last := sequence.last_seconds) < 0:
                self._ttft[sequence.number] = now - sequence.sent_seconds
            else:
                since[last] = since.get(last, 0) + 1
                if self._itls is not None:
                    self._itls[sequence.number].append(now - last)
            sequence.last_seconds = now
            if sequence.known == sequence.final:
                self._e2el[sequence.number] = now - sequence.sent_seconds
                self.in_flight -= 1
        self._gaps.extend(now - last for last in since)
        self._gap_counts.extend(since.values())
        self.output_tokens += tokens
        self._second_tokens += tokens
        self._most_tokens, self.end_seconds = max(self._most_tokens, self._second_tokens), now

    def observe(self, now: float, *groups: Sequence[scheduling.Scheduler]) -> None:
        """Note the queues, and the use of the first group's caches."""
        pools = [scheduler.pool for scheduler in groups[0]]
        self._cache_seconds += self._cache_use * (now - self._seen_seconds)
        self._cache_use = 1 - sum(pool.free_count / pool.size for pool in pools) / len(pools)
        self._peak_cache_use, self._seen_seconds = max(self._peak_cache_use, self._cache_use), now
        if not self._samples or now >= self._samples[-1][0] + self._spacing_seconds:
            schedulers = [scheduler for group in groups for scheduler in group]
            running = sum(len(each.running) for each in schedulers)
            waiting = sum(len(each.waiting) for each in schedulers)
            self._samples.append((now, running, waiting, self._cache_use, self.output_tokens))
            if len(self._samples) > _MOST_SAMPLES:
                del self._samples[1::2]
                self._spacing_seconds = 2 * (now - self._samples[0][0]) / _MOST_SAMPLES

    @property
    def count(self) -> int:
        return len(self._sent)

    @property
    def duration_seconds(self) -> float:
        return self.end_seconds

    def latencies(self) -> dict[str, np.ndarray]:
        """Give the seconds of each completed request. One with a single token has a TPOT of 0."""
        ttft, e2el, outputs = (np.asarray(x) for x in (self._ttft, self._e2el, self._outputs))
        done = ~np.isnan(e2el)
        tpot = (e2el - ttft)[done] / np.maximum(outputs[done] - 1, 1)
        return {"ttft": ttft[done], "tpot": tpot, "e2el": e2el[done]}

    def good_count(self, metrics: Metrics) -> int:
        latencies = self.latencies()
        is_good = np.ones(len(latencies["e2el"]), bool)
        for name, limit in metrics.limits_seconds.items():
            is_good &= latencies[name] <= limit
        return int(is_good.sum())

    def figures(self, metrics: Metrics) -> dict[str, Any]:
        done, duration = ~np.isnan(self._e2el), self.duration_seconds
        completed, prompts = int(done.sum()), int(np.asarray(self._prompts)[done].sum())

        def rate(amount: int) -> float:
            return amount / duration if duration else 0.0

        figures = {
            "duration": duration,
            "completed": completed,
            "failed": self.count - completed,
            "total_input_tokens": prompts,
            "total_output_tokens": self.output_tokens,
            "request_throughput": rate(completed),
            "request_goodput": rate(self.good_count(metrics)) if metrics.goodput else None,
            "output_throughput": rate(self.output_tokens),
            "total_token_throughput": rate(prompts + self.output_tokens),
            "max_output_tokens_per_s": float(self._most_tokens),
            "max_concurrent_requests": self._most_requests,
        }
        latencies = self.latencies()
        latencies["tpot"] = latencies["tpot"][np.asarray(self._outputs)[done] > 1]
        latencies["itl"] = np.asarray(self._gaps)
        for name in ("ttft", "tpot", "itl", "e2el"):
            values = latencies[name] * 1000
            weights = np.asarray(self._gap_counts) if name == "itl" else np.ones(len(values))
            found = _statistics(values, weights, metrics.percentiles)
            figures |= {f"{statistic}_{name}_ms": value for statistic, value in found.items()}
        return figures

    def load_totals(self) -> dict[str, Any]:
        return {
            "requests": self.count,
            "input_tokens": sum(self._prompts),
            "output_tokens": sum(self._outputs),
            "last_arrival_seconds": self.last_arrival_seconds,
        }

    def cache_use(self) -> dict[str, float]:
        mean = self._cache_seconds / self._seen_seconds if self._seen_seconds else 0.0
        return {"mean_use": mean, "peak_use": self._peak_cache_use}

    def timeline(self) -> dict[str, list[float]]:
        return {name: [row[n] for row in self._samples] for n, name in enumerate(_TIMELINE)}

    def details(self) -> dict[str, list[Any]]:
        assert self._itls is not None
        numbers = range(self.count)
        return {
            "input_lens": list(self._prompts),
            "output_lens": [self._outputs[n] * (n not in self._errors) for n in numbers],
            "start_times": list(self._sent),
            "ttfts": np.nan_to_num(self._ttft).tolist(),
            "itls": [self._itls[number] for number in numbers],
            "generated_texts": [""] * self.count,
            "errors": [self._errors.get(number, "") for number in numbers],
        }


def _statistics(values: np.ndarray, counts: np.ndarray, percentiles: Sequence[float]) -> Any:
    """Describe `values`, each taken `counts` times. Percentiles interpolate, as numpy's do."""
    named = {"median": 50.0} | {f"p{each:g}": each for each in percentiles}
    if not len(values):
        return dict.fromkeys(("mean", "std", *named), 0.0)
    order, mean = values.argsort(), float(np.average(values, weights=counts))
    ends = counts[order].cumsum()
    found = {"mean": mean, "std": float(np.average((values - mean) ** 2, weights=counts)) ** 0.5}
    for name, percentile in named.items():
        rank = (ends[-1] - 1) * percentile / 100
        low, high = values[order[ends.searchsorted([np.floor(rank), np.ceil(rank)], "right")]]
        found[name] = float(low + (high - low) * (rank % 1))
    return found
