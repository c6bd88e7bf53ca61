"""Workloads measured on real TPUs, compiled with `--mimic xla` and timed on the chips' presets."""

from functools import partial

from npucc.configs.load import load_config
from npucc.tools.studies.single_run import time_program
from npucc.tools.studies.validation.comparison import Case, measured_rows


def v3_cases() -> list[Case]:
    """Return the cases of the TPU v3, which are measured in cycles."""
    return _cases("tpuv3.csv", "tpuv3-core", "fp32", in_cycles=True)


def v6e_cases(file: str) -> list[Case]:
    """Return cases of the TPU v6e, in nanoseconds, since its clock is not published."""
    return _cases(file, "tpuv6e", "bf16", in_cycles=False)


def _cases(file: str, preset: str, dtype: str, in_cycles: bool) -> list[Case]:
    return [
        Case(
            name=row["workload"],
            reference=int(row["reference"]),
            simulate=partial(_time, row["workload"], preset, dtype, in_cycles),
            is_fitted=row["fitted"] == "yes",
        )
        for row in measured_rows(file)
    ]


def _time(workload: str, preset: str, dtype: str, in_cycles: bool) -> float:
    from npucc.tools.studies.validation.workloads import captured  # which imports torch

    config = load_config(preset)
    cycles = time_program(captured(workload, dtype).compile(config), config).cycles
    return cycles if in_cycles else cycles / config.clock_hz * 1e9
