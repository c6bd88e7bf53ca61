"""The options of serving. Where vLLM has a flag for one, it has that name."""

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from npucc.errors import Error
from npucc.tools.run.options import LAYOUT_OPTIONS, Concern, flag_of, option

MAX_REQUESTS = 10**7
MAX_TOKENS = 2**24  # of a prompt, or of an output
LATENCIES = ("ttft", "tpot", "e2el")
# The options of a model that the scheduler decides, or that a step for serving does not have.
NOT_SERVED = ("batch", "seq", "phase", "context", "cached", "positions", "dynamic", *LAYOUT_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class Load(Concern):
    """The requests, and when they arrive."""

    requests: str | None = option(
        "A trace from Azure, Mooncake, BurstGPT, Vidur or LLMServingSim.", metavar="FILE"
    )
    request_rate: float | None = option(
        "Requests a second, in place of a trace's own times.  [default: all at once]"
    )
    burstiness: float | None = option("The shape of the gaps' gamma distribution.  [default: 1]")
    num_prompts: int | None = option(
        "Requests to make, or to take from the trace.  [default: 1000, or all]",
        limits=(1, MAX_REQUESTS),
    )
    input_len: int | None = option(
        "Tokens of a made prompt.  [default: 1024]", limits=(1, MAX_TOKENS)
    )
    output_len: int | None = option("Tokens of its output.  [default: 128]", limits=(1, MAX_TOKENS))
    range_ratio: float | None = option("Draw both lengths within this share of those.")
    prefix_len: int | None = option(
        "Further tokens with which all made prompts begin.", limits=(0, MAX_TOKENS)
    )
    max_concurrency: int | None = option(
        "Hold back a request while so many are under way.", limits=(1, MAX_REQUESTS)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_within(self, "request_rate", 1e-6, math.inf)
        _require_within(self, "burstiness", 1e-3, 1e6)
        _require_within(self, "range_ratio", 0, 0.999)
        if self.burstiness and self.request_rate in (None, math.inf):
            raise Error("--burstiness shapes the gaps of a --request-rate. Give one.")
        if self.requests is not None:
            object.__setattr__(self, "requests", str(self.requests))
            for name in ("input_len", "output_len", "range_ratio", "prefix_len"):
                if getattr(self, name) is not None:
                    raise Error(f"--requests gives the lengths. Leave {flag_of(name)} out.")


@dataclass(frozen=True, kw_only=True)
class Scheduling(Concern):
    """How one replica fills its steps."""

    max_num_batched_tokens: int = option(
        "Tokens in a step.  [default: 2048]", 2048, limits=(1, 2**17)
    )
    max_num_seqs: int = option("Requests in a step.  [default: 256]", 256, limits=(1, 2**13))
    max_model_len: int | None = option(
        "Tokens of a request, prompt and output.  [default: the model's]", limits=(2, MAX_TOKENS)
    )
    block_size: int = option("Tokens in a block of the cache.  [default: 16]", 16, limits=(1, 4096))
    gpu_memory_utilization: float = option(
        "The share of DRAM for weights, activations and the cache.  [default: 0.9]", 0.9
    )
    num_gpu_blocks_override: int | None = option(
        "Blocks in the cache, in place of that.", limits=(2, 2**26)
    )
    enable_chunked_prefill: bool = option("Cut long prompts.  [default: on]", True, is_pair=True)
    enable_prefix_caching: bool = option("Reuse equal prefixes.  [default: on]", True, is_pair=True)
    scheduler_reserve_full_isl: bool = option(
        "Admit a request only if its whole prompt has room.  [default: on]", True, is_pair=True
    )
    long_prefill_token_threshold: int = option(
        "The most tokens of one request in a step; 0 for no limit.", 0, limits=(0, MAX_TOKENS)
    )
    scheduling_policy: str = option(
        "fcfs, priority, or a plugin's policy.  [default: fcfs]", "fcfs", metavar="NAME"
    )
    num_speculative_tokens: int = option("Draft tokens that a decode checks.", 0, limits=(0, 15))
    acceptance_rate: float | None = option("The chance that a draft token is accepted.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_within(self, "gpu_memory_utilization", 0.001, 1)
        _require_within(self, "acceptance_rate", 0, 1)
        if bool(self.num_speculative_tokens) != (self.acceptance_rate is not None):
            raise Error("Give --num-speculative-tokens and --acceptance-rate together.")
        if self.long_prefill_token_threshold and not self.enable_chunked_prefill:
            raise Error("--long-prefill-token-threshold needs chunked prefill. Leave one out.")


@dataclass(frozen=True, kw_only=True)
class Deployment(Concern):
    """The replicas, and what a step costs beyond its binary."""

    data_parallel_size: int = option(
        "Replicas behind the router.  [default: 1]", 1, limits=(1, 4096)
    )
    tensor_parallel_size: int | None = option("Chips of a replica, as --chips.", limits=(1, 1024))
    router: str | None = option(
        "Which replica gets a request.  [default: round-robin]",
        choices=("round-robin", "least-loaded", "prefix"),
    )
    prefill_replicas: int = option("Further replicas that only read prompts.", 0, limits=(0, 4096))
    prefill_config: str | None = option("Their chip, if it is another.", metavar="NAME|FILE")
    kv_link_bandwidth: str | None = option(
        "From each of their chips to one that decodes.  [default: the slower links.bandwidth]",
        metavar="RATE",
    )
    step_overhead: str | None = option("The host's time for a step.  [default: 0]", metavar="TIME")
    draft_time: str | None = option("That of a draft token.  [default: 0]", metavar="TIME")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("prefill_config", "kv_link_bandwidth"):
            if getattr(self, name) is not None and not self.prefill_replicas:
                raise Error(f"{flag_of(name)} needs --prefill-replicas. Add that, or leave it out.")
        if self.router and self.data_parallel_size == 1 and self.prefill_replicas < 2:
            raise Error("--router needs several replicas. Add --data-parallel-size.")
        for name in ("kv_link_bandwidth", "step_overhead", "draft_time"):
            self.quantity(name)

    def quantity(self, name: str) -> float:
        """Give a rate in bytes a second or a time in seconds; 0 if it is not set."""
        from npucc.configs.units import BANDWIDTH, DURATION

        text, is_rate = getattr(self, name), name.endswith("bandwidth")
        try:
            value = 0.0 if text is None else (BANDWIDTH if is_rate else DURATION).parse(text)
            if text is not None and value < is_rate:
                raise ValueError("it is too small")
        except ValueError as error:
            raise Error(f"{flag_of(name)} {text}: {error}.") from None
        return value


@dataclass(frozen=True, kw_only=True)
class Metrics(Concern):
    """What is measured."""

    goodput: tuple[str, ...] = option(
        "Limits in ms on ttft, tpot and e2el, as in ttft:500 tpot:50.", (), metavar="NAME:MS ..."
    )
    metric_percentiles: str = option("[default: 99]", "99", metavar="P,P,...")

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.limits_seconds is not None and self.percentiles

    @property
    def limits_seconds(self) -> dict[str, float]:
        limits = {}
        for word in " ".join(map(str, self.goodput)).replace(",", " ").split():
            found = re.fullmatch(r"(\w+)[:=](\d+\.?\d*)(?:ms)?", word.lower(), re.ASCII)
            if not found or found[1] not in LATENCIES or found[1] in limits:
                raise Error(
                    f"--goodput {word}: give each of {', '.join(LATENCIES)} at most once, with its "
                    "limit in ms, as in ttft:500."
                )
            limits[found[1]] = float(found[2]) / 1000
        return limits

    @property
    def percentiles(self) -> list[float]:
        words = str(self.metric_percentiles).replace(",", " ").split() or [""]
        if not all(re.fullmatch(r"100|\d\d?(\.\d+)?", word, re.ASCII) for word in words):
            raise Error("--metric-percentiles takes numbers from 0 to 100, as in 50,90,99.")
        return list(map(float, words))


@dataclass(frozen=True, kw_only=True)
class Serving(Metrics, Deployment, Scheduling, Load):
    """All that a run of serving depends on, beside the model and the chip."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_time is not None and not self.num_speculative_tokens:
            raise Error("--draft-time needs --num-speculative-tokens. Add that, or leave it out.")

    def to_dict(self) -> dict[str, Any]:
        plain = {k: list(v) if isinstance(v, tuple) else v for k, v in self.of(Serving).items()}
        return plain | ({"request_rate": "inf"} if self.request_rate == math.inf else {})


@dataclass(frozen=True, kw_only=True)
class ServingStudy(Concern):
    """What else one run of `npucc serve` finds out."""

    find_rate: bool = option("Serve at the highest rate that meets the --goodput limits.", False)
    attainment: float | None = option("The share of requests that must meet them.  [default: 0.9]")
    check_tokens: bool = option(
        "Execute every step with the weights, and compare the tokens with transformers'.", False
    )
    save_detailed: bool = option("Report every request.", False)
    load_curve: bool = option("Also serve at other rates, as --html does.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_within(self, "attainment", 0.01, 1)
        if self.attainment and not self.find_rate:
            raise Error("--attainment needs --find-rate. Add that, or leave it out.")


def _require_within(options: Concern, name: str, least: float, most: float) -> None:
    value: Any = getattr(options, name)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and least <= value <= most):
        raise Error(f"{flag_of(name)} must be a number from {least:g} to {most:g}, not {value!r}.")
