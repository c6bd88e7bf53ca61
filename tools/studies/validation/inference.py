"""Language models that were measured on TPUs: whole passes, layers, attention and decode steps."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.studies.serving.options import Scheduling
from npucc.tools.studies.serving.steps import SECONDS, StepBinary
from npucc.tools.studies.validation.comparison import Case, seconds_of
from npucc.tools.studies.validation.measurements import Measured, read_measurements
from npucc.tools.studies.validation.shapes import LAYERS, MODELS
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.paging import Paging

_AS_XLA: dict[str, Any] = {"dtype": "bf16", "weights": False, "mimic": "xla"}
# These programs call a flash-attention kernel that was written by hand.
_WITH_FLASH = _AS_XLA | {"disable": "multi-pass", "enable": ("online-softmax", "skip-masked")}
_PAGE_TOKENS = 256  # not stated; a guess


def model_cases(file: Path) -> list[Case]:
    def case(row: Measured) -> Case:
        chip, model = row.text("chip"), row.choice("model", MODELS)
        batch, tokens = row.whole("batch"), row.whole("tokens")
        simulate = partial(_us, chip, _AS_XLA, "whole_model", model, batch, tokens)
        name = f"{chip} {model} {batch}x{tokens}"
        return Case(name, 1e3 * row.number("device_ms"), simulate, row.is_fitted)

    return list(map(case, read_measurements(file)))


def layer_cases(file: Path) -> list[Case]:
    def case(row: Measured) -> Case:
        model, phase = row.choice("model", LAYERS), row.choice("phase", ("prefill", "decode"))
        sizes = model, phase == "decode", row.whole("tokens")
        simulate = partial(_us, "tpuv6e", _WITH_FLASH, "decoder_layer", *sizes)
        return Case(f"{model} {phase} {sizes[2]}", row.number("device_us"), simulate, row.is_fitted)

    return list(map(case, read_measurements(file)))


def _us(chip: str, options: dict[str, Any], maker: str, *sizes: Any) -> float:
    from npucc.tools.studies.validation import decoders  # which imports torch
    from npucc.tools.workloads.capture import capture

    workload = capture(getattr(decoders, maker)(*sizes), sizes[0], Options(**options))
    return 1e6 * seconds_of(workload, load_config(chip))


def paged_cases(file: Path) -> list[Case]:
    def case(row: Measured) -> Case:
        batch, queries, keys = map(row.whole, ("batch", "queries", "keys"))
        heads, kv_heads, size = map(row.whole, ("heads", "kv_heads", "head_dim"))
        if heads % kv_heads:
            raise row.error("heads", "Give a multiple of kv_heads.")
        if queries > keys:
            raise row.error("queries", "They are the last of the keys, so give at most as many.")
        name = f"{batch} x {queries} of {keys} tokens, {heads}/{kv_heads} heads of {size}"
        simulate = partial(_paged_ns, (heads, kv_heads, size), batch, queries, keys)
        return Case(name, row.number("device_ns"), simulate)

    return list(map(case, read_measurements(file)))


def _paged_ns(heads: tuple[int, int, int], batch: int, queries: int, keys: int) -> float:
    """Time the attention within a serving step, as a launch of its own."""
    step = _paged_step(heads, max(batch * queries, 2**14), max(batch, 64), max(keys, 2**17))
    costs = step.costs(step.sample_of([(keys - queries, queries, 1)] * batch))
    kind = "decode_0" if queries == 1 else "chunk_0"
    return 1e9 * (costs[kind][SECONDS] + step.chip.launch_cycles / step.chip.clock_hz)


@cache
def _paged_step(heads: tuple[int, int, int], tokens: int, batch: int, keys: int) -> StepBinary:
    from npucc.tools.studies.validation.decoders import paged_attention_step  # imports torch
    from npucc.tools.workloads.capture import capture

    paging = Paging(tokens, batch, _PAGE_TOKENS, keys)
    options = Options(dtype="bf16", weights=False)
    workload = capture(paged_attention_step(*heads, paging), "attention", options)
    return StepBinary(workload, paging, load_config("tpuv6e"), Scheduling())


def decode_cases(file: Path) -> list[Case]:
    """The cache's filled part is not stated, so it is taken as half, its mean while it fills."""

    def case(row: Measured) -> Case:
        dp, tp = row.whole("data_parallel"), row.whole("tensor_parallel")
        batch, context = row.whole("batch"), row.whole("context", 2)
        if batch % dp:
            raise row.error("batch", "Give a multiple of data_parallel.")
        step = {"phase": "decode", "batch": batch // dp, "seq": context // 2, "chips": tp}
        formats = {"dtype": "bf16", "weight_dtype": "int8", "kv_dtype": "int8", "weights": False}
        name = f"dp={dp},tp={tp} batch {batch} context {context}"
        return Case(name, 1e3 * row.number("decode_step_ms"), partial(_decode_us, step | formats))

    return list(map(case, read_measurements(file)))


def _decode_us(options: dict[str, Any]) -> float:
    workload = capture_named("llama3-70b", Options(**options))
    return 1e6 * seconds_of(workload, load_config("tpuv5e"))
