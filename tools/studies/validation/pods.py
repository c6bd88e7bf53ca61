"""Training steps that were measured on pods: MaxText on TPUs, and Megatron-LM on A100s."""

from functools import partial
from pathlib import Path
from typing import Any

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.garbage import without_garbage_collection
from npucc.tools.run.options import Options
from npucc.tools.studies.validation.comparison import Case, seconds_of
from npucc.tools.studies.validation.measurements import Measured, read_measurements
from npucc.tools.workloads.named import capture_named

# Those programs fitted their chips. Ours hold other things, which is not what is compared here.
_ROOMY = {"dram.capacity": "1024GiB"}

# MaxText's names for activations.
_MODULES = {
    "decoder_layer_input": "inputs",
    "query_proj": "*.q_proj",
    "key_proj": "*.k_proj",
    "value_proj": "*.v_proj",
    "qkv_proj": "*.[qkv]*_proj",
    "context": "*.self_attn",
    "out_proj": "*.o_proj",
    "mlpwi": "*.[gu]*_proj",
    "mlpwi_0": "*.gate_proj",
    "mlpwi_1": "*.up_proj",
    "mlpwo": "*.down_proj",
}
_POLICIES = {"full": "full", "custom": "full", "minimal": "selective", "none": "none"}
# Fitted to the rows that the file marks.
_TPU_FITS: dict[str, dict[str, Any]] = {
    "tpuv6e": {"array.efficiency": 0.74},
    "tpu7x": {"array.efficiency": 0.8},
}

# Its rates are those of NVIDIA's data sheet for the A100 80GB SXM. The rest only feeds them.
_A100 = {
    "extends": "tpuv5p",
    "name": "a100",
    "clock": "1190MHz",  # gives 312 TFLOP/s
    "array": {"efficiency": 0.685},  # fitted
    "scratchpad": {"size": "20MiB"},  # half of the L2
    "dram": {"clock": "1333MHz"},  # gives 2,048 GB/s
}
_LINK_EFFICIENCY = 0.7  # fitted


def maxtext_cases(file: Path) -> list[Case]:
    return [_maxtext_case(row) for row in read_measurements(file)]


def _maxtext_case(row: Measured) -> Case:
    def modules(column: str) -> list[str]:
        names = row.text(column).split()
        if not _MODULES.keys() >= set(names):
            raise row.error(column, f"Give some of {', '.join(_MODULES)}.")
        return [_MODULES[name] for name in names]

    policy = _POLICIES[row.choice("remat", _POLICIES)]
    chip, model, chips = row.text("chip"), row.text("model"), row.whole("chips")
    options = _training(
        dtype="bf16",
        parallel=f"fsdp={chips}",
        batch=row.whole("sequences_per_chip"),
        seq=row.whole("tokens"),
        recompute=policy,
        keep=modules("kept_in_hbm") if policy != "none" else (),
        offload=modules("offloaded_to_host"),
    )
    config = load_config(chip, _ROOMY | _TPU_FITS.get(chip, {}))
    simulate = partial(_named_step_ms, model, options, config)
    return Case(f"{model} on {chips} {chip}", 1e3 * row.number("step_s"), simulate, row.is_fitted)


def _training(**settings: Any) -> Options:
    return Options(train=True, weights=False, optimizer="adamw", clip_grad_norm=1.0, **settings)


def _named_step_ms(model: str, options: Options, chip: Config) -> float:
    from npucc.tools.studies.validation.language_models import shape_named  # which imports torch

    if module := shape_named(model):
        return _step_ms(module, model, options, chip)
    return 1e3 * seconds_of(capture_named(model, options), chip)


@without_garbage_collection()
def _step_ms(module: Any, name: str, options: Options, chip: Config) -> float:
    from npucc.tools.workloads.capture import capture
    from npucc.tools.workloads.llm.loading import next_token_model

    model = next_token_model(module, {"batch": options.batch or 1, "seq": options.seq or 1})
    return 1e3 * seconds_of(capture(model, name, options), chip)


def megatron_cases(file: Path) -> list[Case]:
    return [_megatron_case(row) for row in read_measurements(file)]


def _megatron_case(row: Measured) -> Case:
    """Megatron-LM keeps attention's scores in DRAM, so the compiler must not recompute them."""
    policy = row.choice("recompute", ("full", "selective"))
    (tp, pp), batch = map(row.whole, ("tp", "pp")), row.whole("batch")
    topology = {
        "kind": "switch",
        "chips": 8,
        "machines": -(-tp * pp // 8),
        "link": {"bandwidth": 300e9 * _LINK_EFFICIENCY},
        "nics": {"count": 8, "bandwidth": 25e9 * _LINK_EFFICIENCY},
    }
    options = _training(
        dtype="fp16",
        parallel={"tp": tp, "pp": pp},
        topology=topology,
        interleave=row.whole("interleave"),
        batch=batch,
        seq=2048,
        micro_batches=batch // row.whole("micro_batch"),
        recompute=policy,
        disable="recompute",
        sequence_parallel=policy == "selective" and tp > 1,
    )
    sizes = tuple(map(row.whole, ("hidden", "heads", "layers")))
    name = f"{row.text('model')}, {policy}"
    return Case(name, 1e3 * row.number("step_s"), partial(_gpt_ms, sizes, options), row.is_fitted)


def _gpt_ms(sizes: tuple[int, ...], options: Options) -> float:
    import torch

    from npucc.tools.studies.validation.language_models import Gpt

    with torch.device("meta"):
        module = Gpt(sizes[0], sizes[1], sizes[2], vocabulary=51_200, is_fused=False)
    return _step_ms(module, "GPT", options, load_config(_A100, _ROOMY))
