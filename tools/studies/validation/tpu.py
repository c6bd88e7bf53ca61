"""Workloads measured on real TPUs, compiled with `--mimic xla` and timed on the chips' presets."""

from functools import partial
from pathlib import Path

from npucc.configs.load import load_config
from npucc.tools.studies.validation.comparison import Case, seconds_of
from npucc.tools.studies.validation.measurements import read_measurements


def v3_cases(file: Path) -> list[Case]:
    """Return the cases of the TPU v3, which are measured in cycles."""
    return _cases(file, "tpuv3-core", "fp32", in_cycles=True)


def v6e_cases(file: Path) -> list[Case]:
    """Return cases of the TPU v6e, in nanoseconds, since its clock is not published."""
    return _cases(file, "tpuv6e", "bf16", in_cycles=False)


def _cases(file: Path, preset: str, dtype: str, in_cycles: bool) -> list[Case]:
    return [
        Case(
            name=row.text("workload"),
            reference=row.whole("reference"),
            simulate=partial(_time, row.text("workload"), preset, dtype, in_cycles),
            is_fitted=row.is_fitted,
        )
        for row in read_measurements(file)
    ]


def _time(workload: str, preset: str, dtype: str, in_cycles: bool) -> float:
    from npucc.tools.studies.validation.workloads import captured  # which imports torch

    config = load_config(preset)
    seconds = seconds_of(captured(workload, dtype=dtype, mimic="xla"), config)
    return round(seconds * config.clock_hz) if in_cycles else seconds * 1e9
