"""What one MATMUL or VECTOR command costs and counts."""

import numpy as np

from npucc.backend_sim.dram.state import NONE, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import EXTENTS, QUEUE
from npucc.backend_sim.timing.state import CUSTOM, LAST_CYCLE, MATRIX, ROLES
from npucc.ir import cycles
from npucc.ir.isa import Role

_BATCH, _M, _N, _K = map(ROLES.index, (Role.BATCH, Role.M, Role.N, Role.K))
ALL_LOOPS = -1
_MOST_CYCLES = 2.0 * LAST_CYCLE  # so many end the run, but must not overflow first

_matmul_cycles = jit_inner(cycles.matmul_cycles)
_vector_cycles = jit_inner(cycles.vector_cycles)
_port_cycles = jit_inner(cycles.port_cycles)


@jit_inner
def perform(site: Record, operation: Record, slot: Record, counters: Record) -> tuple[int, int]:
    """Count a command. Returns how long it holds its unit, and how long until it is done."""
    command, repeats = slot["command"], slot["repeats"]
    points = count_points(operation, command, ALL_LOOPS)
    if points == 0:
        return 0, 0
    moved_bytes = 0
    for operand in range(operation["operands"]):
        elements = count_points(operation, command, operation["operand_loops"][operand])
        moved_bytes += elements * operation["operand_bytes"][operand]
    counters["scratchpad_bytes"] += repeats * moved_bytes
    counters["vector_operations"] += repeats * points * operation["operations_per_point"]
    if operation["mac_dtype"] != NONE:
        counters["macs"][operation["mac_dtype"]] += repeats * int(points * operation["density"])
    counters["unit_femtojoules"] += int(repeats * points * operation["point_femtojoules"])

    busy, latency = cost(site, operation, command)
    port_cycles = min(_port_cycles(moved_bytes, site["port_bytes_per_cycle"]), _MOST_CYCLES)
    if port_cycles > busy:
        busy = port_cycles
        counters["port_cycles"][command[QUEUE]] += repeats * int(busy)
    counters["expansion_cycles"] += repeats * int(busy) * operation["is_expansion"]
    return int(busy), int(busy + latency)


@jit_inner
def cost(site: Record, operation: Record, command: np.ndarray) -> tuple[float, float]:
    """Return a command's cycles on its unit, the scratchpad's rate apart, and its latency."""
    points = count_points(operation, command, ALL_LOOPS)
    if points == 0:
        return 0.0, 0.0
    if command[QUEUE] == MATRIX and not site["arrays"]:
        return _MOST_CYCLES, 0.0
    if command[QUEUE] == MATRIX:
        busy, latency = _array_cycles(site, operation, command)
    elif command[QUEUE] == CUSTOM:
        busy, latency = np.ceil(points / operation["rate"]), float(operation["latency_cycles"])
    else:
        busy = _vector_cycles(points, operation["slots_per_point"], site["lanes"], site["alus"])
        latency = float(site["vector_latency_cycles"]) if busy else 0.0
    scale = site["chip_cycles"]
    return min(np.ceil(busy * scale), _MOST_CYCLES), np.ceil(latency * scale)


@jit_inner
def _array_cycles(site: Record, operation: Record, command: np.ndarray) -> tuple[float, float]:
    role_loops = operation["role_loops"]
    return _matmul_cycles(
        count_points(operation, command, role_loops[_BATCH]),
        count_points(operation, command, role_loops[_M]),
        count_points(operation, command, role_loops[_N]),
        count_points(operation, command, role_loops[_K]) * operation["density"],
        site["rows"],
        site["cols"],
        site["arrays"],
        site["dataflow"],
        site["overlap_loads"] != 0,
        operation["rate"],
    )


@jit_inner
def count_points(operation: Record, command: np.ndarray, loops: int) -> int:
    """Return the product of the extents of the loops whose bits are set."""
    points = 1
    for loop in range(operation["loops"]):
        if loops >> loop & 1:
            points *= command[EXTENTS + loop]
    return points
