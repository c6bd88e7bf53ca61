"""Every suite that `npucc validate` runs, with its targets. A new suite is one more entry."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

from npucc.errors import Error, suggestion
from npucc.tools.reports.report import Report
from npucc.tools.studies.validation import dram, inference, kernels, pods, tpu, v100, vllm
from npucc.tools.studies.validation.comparison import Case, Mean, Suite, compare
from npucc.tools.studies.validation.views import VALIDATION


def _is_peer_reported(case: Case) -> bool:
    return not case.name.startswith(("layernorm", "softmax"))


def _fitted_and_held_out(target: float, regression_bound: float | None = None) -> tuple[Mean, ...]:
    return (
        Mean("fitted", lambda case: case.is_fitted),
        Mean("held out", lambda case: not case.is_fitted),
        Mean("all", target=target, regression_bound=regression_bound),
    )


SUITES = (
    Suite(
        "ramulator",
        "DRAM against Ramulator 2",
        "DRAM cycles",
        "",
        dram.cases,
        (Mean("all", target=0.04, worst_target=0.25),),
    ),
    Suite(
        "tpuv3",
        "TPU v3",
        "cycles",
        "tpuv3.csv",
        tpu.v3_cases,
        (
            Mean(
                "PyTorchSim's, less the unexplained",
                lambda case: _is_peer_reported(case) and case.is_fitted,
                target=0.08,
            ),
            Mean("PyTorchSim's", _is_peer_reported, target=0.09, regression_bound=0.11),
            Mean("all"),
        ),
    ),
    Suite(
        "tpuv6e-gemm",
        "TPU v6e, GEMMs",
        "ns",
        "tpuv6e_gemm.csv",
        tpu.v6e_cases,
        _fitted_and_held_out(0.06),
    ),
    Suite(
        "tpuv6e-layers",
        "TPU v6e, feed-forward and attention",
        "ns",
        "tpuv6e_layers.csv",
        tpu.v6e_cases,
        _fitted_and_held_out(0.10, regression_bound=0.12),
    ),
    Suite(
        "tpu-models",
        "Whole language models on TPUs",
        "µs",
        "tpu_models.csv",
        inference.model_cases,
        (
            Mean("TPU v4, unfitted", lambda case: "v4" in case.name, 0.10, regression_bound=0.12),
            Mean("TPU v6e, held out", lambda case: "v6e" in case.name and not case.is_fitted),
            Mean("TPU v6e", lambda case: "v6e" in case.name, 0.10, regression_bound=0.14),
        ),
    ),
    Suite(
        "tpuv6e-decoder",
        "TPU v6e, decoder layers",
        "µs",
        "tpuv6e_decoder.csv",
        inference.layer_cases,
        (
            Mean("dense", lambda case: case.name.startswith(("llama3", "qwen3_8b", "gemma"))),
            Mean("decode", lambda case: "decode" in case.name),
            *_fitted_and_held_out(0.07, regression_bound=0.19),
        ),
    ),
    Suite(
        "tpuv6e-paged",
        "TPU v6e, paged attention",
        "ns",
        "tpuv6e_paged.csv",
        inference.paged_cases,
        (Mean("decode", lambda case: " x 1 of" in case.name), Mean("all")),
    ),
    Suite(
        "tpuv5e-inference",
        "Llama 3.1 70B decoding on 16 TPU v5e",
        "µs",
        "tpuv5e_inference.csv",
        inference.decode_cases,
        (Mean("batch 8", lambda case: "batch 8 " in case.name), Mean("all")),
    ),
    Suite(
        "tpu7x",
        "TPU7x, GEMMs, copies and all-gathers",
        "ns",
        "tpu7x.csv",
        kernels.tpu7x_cases,
        _fitted_and_held_out(0.10),
    ),
    Suite(
        "wormhole",
        "Wormhole, GEMMs",
        "ns",
        "wormhole.csv",
        kernels.wormhole_cases,
        (
            Mean("in DRAM", lambda case: "dram" in case.name, 0.15),
            Mean("in DRAM, held out", lambda case: "dram" in case.name and not case.is_fitted),
            Mean("on chip", lambda case: "sram" in case.name),
        ),
    ),
    Suite(
        "gemmini",
        "Gemmini's RTL",
        "cycles",
        "gemmini.csv",
        kernels.gemmini_cases,
        _fitted_and_held_out(0.20, regression_bound=0.23),
    ),
    Suite(
        "v100-ddp",
        "Data-parallel training on V100s",
        "µs",
        v100.FILE,
        v100.cases,
        (
            Mean("ResNets, fitted", lambda case: case.is_fitted and v100.NO_DDP not in case.name),
            Mean("ResNeXts, held out", lambda case: not case.is_fitted, target=0.015),
        ),
        v100.claims,
    ),
    Suite(
        "tpu-training",
        "Training with MaxText on TPU pods",
        "ms",
        "tpu_training.csv",
        pods.maxtext_cases,
        _fitted_and_held_out(0.10),
    ),
    Suite(
        "megatron",
        "Training with Megatron-LM on A100s",
        "ms",
        "megatron.csv",
        pods.megatron_cases,
        _fitted_and_held_out(0.05),
    ),
    Suite(
        "vllm",
        "Mean latencies of vLLM",
        "µs",
        "vllm",
        vllm.cases,
        (
            Mean("RTX 4090", lambda case: case.name.startswith("rtx4090"), worst_target=0.01),
            Mean("RTX PRO 6000", lambda case: case.name.startswith("rtxpro"), worst_target=0.04),
            Mean("TPU v6e, compiled", lambda case: case.name.startswith("tpu")),
        ),
    ),
)


def validate(
    names: Sequence[str] = (), patterns: Sequence[str] = (), data: str | None = None
) -> Report:
    """Run the suites named, on the rows that match a pattern; by default, all of both."""
    known = {suite.name: suite for suite in SUITES}
    for name in names:
        if name.lower() not in known:
            raise Error(
                f"There is no suite '{name}'.{suggestion(name, known)} Use {', '.join(known)}."
            )
    suites = [known[name] for name in dict.fromkeys(map(str.lower, names or list(known)))]
    if data is not None:
        if len(suites) > 1:
            raise Error("--data holds the measurements of one suite. Name that one.")
        suites = [suites[0].with_data(data)]
    rows = [case.name for suite in suites for case in suite.cases]
    for pattern in patterns:
        if not any(_matches(row, [pattern]) for row in rows):
            raise Error(
                f"No row matches '{pattern}'.{suggestion(pattern, rows)} "
                f"Give a row's name, such as {rows[0]}; * stands for any text."
            )
    results = (compare(suite, partial(_matches, patterns=patterns or ["*"])) for suite in suites)
    parts = [result for result in results if result["rows"]]
    verdicts = [each["passed"] for part in parts for each in (*part["means"], *part["claims"])]
    return Report(
        VALIDATION.header | {"passed": False not in verdicts, "suites": parts}, VALIDATION
    )


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
