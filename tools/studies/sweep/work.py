"""What a worker does. It needs npucc but neither torch nor the user's files.

Workloads and binaries travel as bytes, which a worker opens once for the points that use them.
"""

import pickle
from dataclasses import replace
from functools import lru_cache
from typing import Any

from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.run.cache import codec
from npucc.tools.run.program import Program
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.studies.serving.options import ServingStudy
from npucc.tools.studies.serving.study import Arrivals, serve_workload
from npucc.tools.studies.single_run import time_program
from npucc.tools.studies.sweep.results import SERVING_FIGURES
from npucc.version import VERSION

_workload = lru_cache(maxsize=4)(codec.decode)
_binary = lru_cache(maxsize=4)(pickle.loads)


def compile_workload(workload: bytes, chip: Config, topology: Any) -> bytes | Error:
    try:
        binary = _workload(workload).tuned(topology=topology).compile(chip).binary
        return pickle.dumps(replace(binary, unit_functions={}))
    except Error as error:
        return error


def time_binary(binary: bytes, chip: Config, options: SimulationOptions) -> dict[str, Any] | Error:
    """Give the figures of a row."""
    program = Program(_binary(binary))
    try:
        report = time_program(program, chip, options=options).to_dict()
    except Error as error:
        return error
    dram, energy = report["dram"], report["energy"]
    return {
        "cycles": report["cycles"],
        "seconds": report["seconds"],
        "seconds_per_inference": report["seconds"] / program.binary.manifest.work.samples,
        "macs": report["macs"],
        "mac_utilization": report["mac_utilization"],
        "dram_bytes": dram["read_bytes"] + dram["write_bytes"],
        "dram_gb_per_s": dram["gb_per_s"],
        "total_joules": energy["total_joules"],
        "joules_per_inference": energy["joules_per_inference"],
        "average_watts": energy["average_watts"],
        "area_mm2": report["area"]["total_mm2"],
        "limit": report["limit"]["resource"],
    }


def serve(
    workload: bytes, chip: Config, topology: Any, arrivals: Arrivals, exact: bool
) -> dict[str, Any] | Error:
    """Give the figures of a row, in which a request counts as an inference."""
    try:
        step = _workload(workload).tuned(topology=topology)
        report = serve_workload(step, chip, arrivals, ServingStudy(), exact).to_dict()
    except Error as error:
        return error
    if not (completed := report["completed"]):
        return Error(report["warnings"][-1])
    stages, energy, seconds = report["stages"], report["energy"], report["mean_e2el_ms"] / 1000
    totals = {k: sum(s[k] for s in stages.values()) for k in ("macs", "dram_bytes", "area_mm2")}
    return {
        "cycles": round(seconds * chip.clock_hz),
        "seconds": seconds,
        "seconds_per_inference": report["duration"] / completed,
        **totals,
        "dram_gb_per_s": totals["dram_bytes"] / report["duration"] / 1e9,
        "joules_per_inference": energy["total_joules"] / completed,
        **{name: energy[name] for name in ("total_joules", "average_watts")},
        **{name: stages["decode"][name] for name in ("mac_utilization", "limit")},
        **{name: report.get(name) for name in SERVING_FIGURES},
    }


def version() -> str:
    return VERSION
