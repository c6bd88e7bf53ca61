"""One sentence on how far a run's chip and options have been compared with measurements."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from npucc.configs.load import load_config
from npucc.configs.schema import Config


class Evidence(NamedTuple):
    """The mean error of a suite's rows. The long tests hold it against `npucc validate`."""

    preset: str
    dtype: str
    mimic: str | None
    what: str
    suite: str
    mean: str
    percent: int


EVIDENCE = (
    Evidence("tpuv3-core", "fp32", "xla", "layers and models", "tpuv3", "all", 10),
    Evidence("tpuv4", "bf16", "xla", "language models", "tpu-models", "TPU v4, unfitted", 10),
    Evidence("tpuv6e", "bf16", "xla", "GEMMs", "tpuv6e-gemm", "all", 6),
    Evidence("tpuv6e", "bf16", "xla", "language models", "tpu-models", "TPU v6e", 13),
    Evidence("tpuv6e", "bf16", "xla", "decoder layers", "tpuv6e-decoder", "all", 18),
    Evidence("tpu7x", "bf16", "xla", "GEMMs, copies and all-gathers", "tpu7x", "all", 10),
    Evidence("wormhole", "bf16", None, "GEMMs", "wormhole", "in DRAM", 5),
    Evidence("gemmini", "int8", "gemmini", "layers", "gemmini", "all", 22),
)
_MEASURED_WITHOUT = ("train", "chips", "parallel", "weight_dtype", "kv_dtype", "sparsity", "plugin")


def validation_note(chip: Config, options: Mapping[str, Any]) -> str:
    found = [each for each in EVIDENCE if each.preset == chip.name]
    if not found or chip != load_config(chip.name):
        return "This chip is compared with no measurement; `npucc validate` runs those that are."
    errors = ", ".join(f"{each.percent}% on {each.what}" for each in found)
    dtype, mimic = found[0].dtype, found[0].mimic
    is_alike = (options.get("dtype") or "fp32", options.get("mimic")) == (dtype, mimic)
    if is_alike and not any(map(options.get, (*_MEASURED_WITHOUT, "enable", "disable"))):
        return f"Against the real chip, these options have a mean error of {errors}."
    flags = f"--dtype {dtype}" + f" --mimic {mimic}" * bool(mimic)
    return f"These options are not validated. Inference with {flags} is off by {errors}."
