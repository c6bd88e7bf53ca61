"""What MATMUL and VECTOR cost. The compiler's estimate and the simulator share these formulas.

The functions over numbers call nothing but numpy, so that they take arrays of candidates in the
compiler and can be handed to numba in the simulator.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding, Format
from npucc.ir.isa import Unit
from npucc.ir.scalar import OPERATIONS, Body, Combiner

DATAFLOWS = ("ws", "os", "is")
WEIGHT_STATIONARY, OUTPUT_STATIONARY, INPUT_STATIONARY = range(3)


def array_rate(config: Config, kind: DType | Format) -> float:
    """Return the MACs per processing element per cycle, for operands of this type or format."""
    rates = config.array.rates
    if kind.rate_key not in rates:
        raise Error(
            f"The array of '{config.name}' cannot multiply {kind.label}; it has "
            f"{', '.join(rates)}. Use one of those, or give the chip a rate under array.rates."
        )
    return rates[kind.rate_key]


class Multiplication(NamedTuple):
    """How an array takes a product."""

    kind: DType | Format  # of its slower side
    rate: float  # at its peak
    density: float  # the share of the terms that it does not skip

    @property
    def dense_rate(self) -> float:
        return self.rate / self.density


def multiplication(config: Config, dtype: DType, encoding: Encoding | None) -> Multiplication:
    """Find how the array takes sides of `dtype` that were expanded from `encoding`."""
    if not encoding:
        return Multiplication(dtype, array_rate(config, dtype), 1.0)
    direct = [each for each in encoding.formats if each.rate_key in config.array.rates]
    sides: list[DType | Format] = [*[dtype] * (len(direct) < 2), *direct]
    kind = min(sides, key=lambda side: array_rate(config, side))
    return Multiplication(kind, array_rate(config, kind), _density(config, encoding))


def _density(config: Config, encoding: Encoding) -> float:
    return config.array.density_of(*encoding.sparsity) if encoding.sparsity else 1.0


def is_in_array(config: Config, encoding: Encoding | None) -> bool:
    """Say whether the array takes this encoding as it is stored, so that expanding it is free."""
    if not encoding or any(each.rate_key not in config.array.rates for each in encoding.formats):
        return False
    return not encoding.sparsity or _density(config, encoding) < 1


def unit_rate(config: Config, unit: Unit) -> float:
    """Return the points in a cycle of one core's unit, or of those beside all the channels."""
    return unit.points_per_kilocycle / 1000 * (1 if unit.in_dram is None else config.dram.channels)


def matmul_cycles(
    batch: Any,
    m: Any,
    n: Any,
    k: Any,
    rows: int,
    cols: int,
    arrays: int,
    dataflow: int,
    overlap: bool,
    rate: float,
) -> tuple[Any, Any]:
    """Return cycles for which a MATMUL holds the arrays, and further cycles until its result is
    whole.

    A fold is one array-sized block of the stationary operand, with the third dimension streamed
    through it. Alone it also pays to load, fill and drain. With `overlap` the next fold loads
    meanwhile, so that only the last one's fill and drain show, as latency. Several arrays share
    out the folds, or parts of each fold's stream, whichever ends sooner.
    """
    if dataflow == WEIGHT_STATIONARY:
        down, across, streamed = k, n, m
    elif dataflow == INPUT_STATIONARY:
        down, across, streamed = k, m, n
    else:
        down, across, streamed = m, n, k
    folds = batch * np.ceil(down / rows) * np.ceil(across / cols)
    load_cycles = np.ceil(rows / rate)
    overhead_cycles = rows + cols - 2 + (0.0 if dataflow == OUTPUT_STATIONARY else load_cycles)
    busy_cycles = folds * 0.0 + 1e30
    total_cycles = busy_cycles
    parts = 1
    # A stream of K cannot be cut: its parts would have to be added across arrays.
    while parts <= (1 if dataflow == OUTPUT_STATIONARY else arrays):
        rounds = np.ceil(folds / (arrays // parts))
        stream_cycles = np.ceil(np.ceil(streamed / parts) / rate)
        alone_cycles = stream_cycles + overhead_cycles
        period_cycles = np.maximum(stream_cycles, load_cycles) if overlap else alone_cycles
        busy_cycles = np.minimum(busy_cycles, rounds * period_cycles)
        total_cycles = np.minimum(total_cycles, (rounds - 1) * period_cycles + alone_cycles)
        parts *= 2
    return busy_cycles, np.maximum(total_cycles - busy_cycles, 0.0)


def vector_cycles(points: Any, slots_per_point: float, lanes: int, alus: int) -> Any:
    """Return cycles for which a VECTOR holds the unit; its result comes `vector.latency_cycles`
    later.
    """
    return np.ceil(np.ceil(points / lanes) * slots_per_point / alus)


def port_cycles(operand_bytes: Any, bytes_per_cycle: float) -> Any:
    """Return the time to move each element of the operands once, which no command can beat."""
    return np.ceil(operand_bytes / bytes_per_cycle)


def vector_slots(
    config: Config,
    body: Body,
    combiners: Sequence[Combiner | None],
    strides: Sequence[Sequence[int]],
) -> float:
    """Count the ALU slots of one point of a VECTOR. `strides` has the outputs', then the inputs'.

    The lanes run along the fastest loop of the operand that spans the most loops. Reducing that
    loop crosses lanes, and an operand that is laid out along another must be transposed.
    """
    costs = config.vector.costs
    kinds = [OPERATIONS[step.operation].cost for step in body.steps]
    kinds += [OPERATIONS[combiner.value].cost for combiner in combiners if combiner]
    slots = sum(getattr(costs, kind) for kind in kinds if kind != "free")
    lane_loop = _fastest_loop(max(strides, key=lambda operand: sum(map(bool, operand))))
    if lane_loop is not None:
        for operand in strides:
            if operand[lane_loop] and abs(operand[lane_loop]) > min(abs(s) for s in operand if s):
                slots += costs.transpose
        for combiner, output in zip(combiners, strides, strict=False):
            if combiner and not output[lane_loop]:
                slots += costs.cross_lane
    return max(slots, costs.simple)  # a plain move passes through an ALU too


def _fastest_loop(strides: Sequence[int]) -> int | None:
    moving = [(abs(stride), loop) for loop, stride in enumerate(strides) if stride]
    return min(moving)[1] if moving else None
