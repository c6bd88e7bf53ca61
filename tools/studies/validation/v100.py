"""PyTorch's DDP benchmark on V100s, against `npucc ddp` on a chip that is as fast without DDP.

Two constants are fitted, on the ResNets alone (`python benchmarks/ddp.py fit`): the `issue_time` of
the topology, and `SPREAD`.
"""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.tools.run.options import Options, Parallelism
from npucc.tools.run.system import System
from npucc.tools.run.workload import Workload
from npucc.tools.studies.scaling import study
from npucc.tools.studies.scaling.variation import Variation
from npucc.tools.studies.validation.comparison import Case, Claim
from npucc.tools.studies.validation.measurements import DATA, read_measurements
from npucc.tools.workloads.layout import with_layout

FILE, TOPOLOGY = "ddp_v100.csv", "dgx-1v"
SPREAD = 0.021
NO_DDP = "no ddp"

_PRESET = "tpuv3-core"
_MEMORY = {
    "dram.model": "ideal",
    "dram.bandwidth": "900GB/s",
    "dram.capacity": "32GiB",
    "network.link_bytes_per_cycle": 16384,  # so that a slow clock does not hold the DRAM back
}
_BUCKET_MIB, _SMALL_BUCKET_MIB = 25, 1
_CLOCK_TOLERANCE, _CLOCK_TRIALS = 5e-4, 8


def rows() -> list[dict[str, str]]:
    columns = ("model", "row", "gpus", "seconds", "fitted")
    return [{name: row.text(name) for name in columns} for row in read_measurements(DATA / FILE)]


def cases(path: Path) -> list[Case]:
    """Return the cases, which are measured in microseconds."""
    if path != DATA / FILE:
        raise Error("v100-ddp takes no --data. Compare a run of your own with `npucc diff`.")
    return [
        Case(
            name=f"{row['model']} {row['row']}",
            reference=round(float(row["seconds"]) * 1e6),
            simulate=partial(_microseconds, row, _BUCKET_MIB),
            is_fitted=row["fitted"] == "yes",
        )
        for row in rows()
    ]


def claims() -> Iterator[Claim]:
    """Yield the claims that small buckets are slower.

    The benchmark's README gives only the differences for small buckets; all are negative.
    """
    most = max(int(row["gpus"]) for row in rows())
    for row in rows():
        if int(row["gpus"]) == most:
            name = f"{row['model']} {row['row']}"
            label = f"{name} is slower with {_SMALL_BUCKET_MIB} MB buckets"
            yield Claim(label, name, partial(_microseconds, row, _SMALL_BUCKET_MIB))


def _microseconds(row: dict[str, str], bucket_mib: float) -> float:
    step, chips = timed(row, bucket_mib).iteration, int(row["gpus"])
    return median(Variation(spread=SPREAD).measurements(step, chips, 1, 0)) * 1e6


def timed(row: dict[str, str], bucket_mib: float = _BUCKET_MIB) -> study.Timed:

    chip, alone = _calibrated(row["model"])
    if row["row"] == NO_DDP:
        return alone
    system = System.of(chip, Parallelism(topology=TOPOLOGY, chips=int(row["gpus"])))
    return study.time_step(_binary(row["model"], bucket_mib), system)


@cache
def _calibrated(model: str) -> tuple[Config, study.Timed]:
    """Return the chip at the clock that gives the measured time without DDP, found by secants."""

    (wanted,) = (float(r["seconds"]) for r in rows() if (r["model"], r["row"]) == (model, NO_DDP))
    binary = _binary(model, None)
    period, before = 1 / binary.config.clock_hz, (0.0, 0.0)
    for _ in range(_CLOCK_TRIALS):
        chip = load_config(binary.config, {"clock": f"{round(1 / period)}Hz"})
        alone = study.time_step(binary, System(chip))
        if abs((seconds := sum(alone.iteration)) / wanted - 1) < _CLOCK_TOLERANCE:
            break
        slope, before = (seconds - before[1]) / (period - before[0]), (period, seconds)
        period = max(period + (wanted - seconds) / slope, period / 4)
    return chip, alone


@cache
def _binary(model: str, bucket_mib: float | None) -> Binary:
    step = _step(model)
    if bucket_mib:
        step = with_layout(step.tuned(topology=TOPOLOGY, bucket_size=bucket_mib))
    return _compiler()(step)


@cache
def _step(model: str) -> Workload:

    return study.benchmark_step(model, Options(batch=study.BATCH, cache=False))


@cache
def _compiler() -> Any:

    return study.compiler(load_config(_PRESET, _MEMORY))
