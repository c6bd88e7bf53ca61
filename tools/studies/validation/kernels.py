"""Single kernels that were measured on a TPU7x, on a Wormhole, and on Gemmini's RTL."""

from functools import partial
from pathlib import Path
from typing import Any

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.ir.assembly.assemble import assemble
from npucc.ir.text.source import Source
from npucc.tools.run.program import Program
from npucc.tools.studies.single_run import time_program
from npucc.tools.studies.validation.comparison import Case, seconds_of
from npucc.tools.studies.validation.measurements import Measured, read_measurements

_TPU7X_CORE = {"cores": 1, "network.chiplets": 1, "dram.channels": 128}
_ALL_GATHER = """
.version 2
.config tpu7x
.manifest mesh={{axes=[{{name="fsdp", size=4}}]}}
.output x, i8, [{size_bytes}]
collective all_gather, [x:i8[]], [{size_bytes}], axes=[0]
await 0
return
"""

# The cycles in which a Wormhole's core multiplies two tiles of 32 x 32. The preset is at HiFi2.
_TILE_CYCLES = {"lofi": 16, "hifi2": 32, "hifi3": 48, "hifi4": 64}


def _seconds(name: str, chip: Config, **options: Any) -> float:
    from npucc.tools.studies.validation.workloads import captured  # which imports torch

    return seconds_of(captured(name, **options), chip)


def tpu7x_cases(file: Path) -> list[Case]:
    def case(row: Measured) -> Case:
        op, size = row.choice("op", ("gemm", "copy", "all_gather")), row.whole("size", 2)
        name = f"{op} {size}" + f" in {row.text('scope')}" * (op == "all_gather")
        return Case(name, 1e3 * row.number("time_us"), partial(_tpu7x_ns, op, size), row.is_fitted)

    return list(map(case, read_measurements(file)))


def _tpu7x_ns(op: str, size: int) -> float:
    if op == "all_gather":
        chip = load_config("tpu7x")  # each of whose cores gathers `size` from every chip
        text = _ALL_GATHER.format(size_bytes=4 * chip.cores * size)
        return 1e9 * time_program(Program(assemble(Source("all-gather", text))), chip).seconds
    name = f"gemm_{size}x{size}x{size}" if op == "gemm" else f"copy_{size // 2}"
    return 1e9 * _seconds(name, load_config("tpu7x", _TPU7X_CORE), dtype="bf16", mimic="xla")


def wormhole_cases(file: Path) -> list[Case]:
    def case(row: Measured) -> Case:
        name = "gemm_" + "x".join(str(row.whole(side)) for side in "mkn")
        fidelity = row.choice("fidelity", _TILE_CYCLES)
        place = row.choice("input_and_output_in", ("dram", "sram"))
        simulate = partial(_wormhole_ns, name, _TILE_CYCLES[fidelity])
        return Case(f"{name} {fidelity} {place}", row.number("time_ns"), simulate, row.is_fitted)

    return list(map(case, read_measurements(file)))


def _wormhole_ns(name: str, tile_cycles: int) -> float:
    """What the preset's efficiency loses is taken as a cost for each tile, at any fidelity."""
    usual, efficiency = _TILE_CYCLES["hifi2"], load_config("wormhole").array.efficiency
    lost_cycles = usual / efficiency - usual
    efficiency = tile_cycles / (tile_cycles + lost_cycles)
    array = {"rates": {"bf16": usual / tile_cycles}, "efficiency": efficiency}
    return 1e9 * _seconds(name, load_config({"extends": "wormhole", "array": array}), dtype="bf16")


def gemmini_cases(file: Path) -> list[Case]:
    def case(row: Measured) -> Case:
        sizes = [row.whole("in_channels"), row.whole("out_channels")]
        if (op := row.choice("op", ("conv", "gemm"))) == "gemm":
            sizes.insert(0, row.whole("rows"))
        else:
            window = [row.whole("kernel"), row.whole("stride"), row.whole("padding", 0)]
            sizes = [1, *[row.whole("in_size")] * 2, *sizes, *window]
        name = f"{op}_{'x'.join(map(str, sizes))}"
        return Case(name, row.whole("cycles"), partial(_gemmini_cycles, name), row.is_fitted)

    return list(map(case, read_measurements(file)))


def _gemmini_cycles(name: str) -> float:
    chip = load_config("gemmini")
    return _seconds(f"int8_{name}", chip, mimic="gemmini") * chip.clock_hz
