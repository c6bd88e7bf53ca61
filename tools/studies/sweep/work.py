"""What a worker does. It needs npucc but neither torch nor the user's files.

Graphs and binaries travel as pickles, which a worker opens once for all the points that share them.
"""

import pickle
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from npucc.compiler import pipeline
from npucc.compiler.codegen.link import Provenance
from npucc.compiler.context import Context
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.manifest import Origin
from npucc.tools.run.program import Program
from npucc.tools.studies.single_run import time_program
from npucc.version import VERSION

_opened = lru_cache(maxsize=4)(pickle.loads)


@dataclass(frozen=True)
class Source:
    graph: pipeline.Program
    origin: Origin


def packed_source(graph: pipeline.Program, origin: Origin) -> bytes:
    """Without the values of its weights, which timing does not need."""
    inputs = tuple(replace(port, initial=None) for port in graph.inputs)
    bare = replace(graph, inputs=inputs, constants=dict.fromkeys(graph.constants))
    return pickle.dumps(Source(bare, origin))


def compile_source(source: bytes, context: Context) -> bytes | Error:
    opened = _opened(source)
    try:
        provenance = Provenance(opened.origin, has_weights=False)
        return pickle.dumps(pipeline.compile_graph(opened.graph, context, provenance))
    except Error as error:
        return error


def time_binary(binary: bytes, chip: Config) -> dict[str, Any] | Error:
    """The figures of a row."""
    try:
        report = time_program(Program(_opened(binary)), chip).to_dict()
    except Error as error:
        return error
    dram, energy = report["dram"], report["energy"]
    return {
        "cycles": report["cycles"],
        "seconds": report["seconds"],
        "seconds_per_inference": report["seconds"] / (report["options"].get("batch") or 1),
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


def version() -> str:
    return VERSION
