"""A first-order model of a design's area and energy. `docs/reference/energy.md` has its sources."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

from npucc.configs.costs import Area, Energy
from npucc.configs.units import Section

if TYPE_CHECKING:
    from npucc.configs.schema import Config

_SectionT = TypeVar("_SectionT", bound=Section)

_KIB, _MIB, _PICO = 2**10, 2**20, 1e-12

# By node in nm. Ratios are to 7 nm, at which all other constants here hold.
_LOGIC_AREA_RATIO = {3: 0.43, 5: 0.71, 7: 1, 16: 3.2, 28: 6.4, 45: 17, 65: 35}
_ENERGY_RATIO = {3: 0.65, 5: 0.85, 7: 1, 16: 2, 45: 2.6, 65: 3.8}
_SRAM_CELL_UM2 = {3: 0.021, 5: 0.021, 7: 0.027, 16: 0.074, 28: 0.127, 65: 0.52}

_PE_UM2 = {"int8": 190, "bf16": 670, "fp16": 770, "fp32": 1570}  # for one MAC a cycle
# The narrower formats' are estimates, from the widths of their multipliers and adders.
_PE_UM2 |= {"fp8": 300, "int4": 70, "mxfp8": 320, "mxfp4": 110, "nvfp4": 120}
_SELECTOR_SHARE = 0.1  # what choosing operands, for sparsity or for zeros, adds to a PE
_FURTHER_TYPE_SHARE = 0.1  # what a PE's other types add to its largest, whose multipliers they use
_ALU_MM2 = 0.004
_MAC_PJ = {"int8": 0.1, "bf16": 0.59, "fp16": 0.72, "fp32": 1.69}
_MAC_PJ |= {"fp8": 0.22, "int4": 0.04, "mxfp8": 0.24, "mxfp4": 0.06, "nvfp4": 0.07}
_VECTOR_OP_PJ = 0.845

_BANK_BYTES_PER_CYCLE = 32
_SRAM_AREA_PER_CELL_AREA = 2
_BANK_PERIPHERY_BYTES = 48 * _KIB  # a bank's decoders and amplifiers take the area of these cells
_WIRE_PJ_PER_BYTE_MM = 0.3
_HOP_PJ_PER_BYTE = 0.15
_ACTIVATION_PJ_PER_ROW_BYTE = 909 / (2 * _KIB)

_NOMINAL_VOLTS, _LEAST_VOLTS, _MOST_VOLTS = 0.54, 0.45, 1.0
_RETICLE_MM2 = 858
_MOST_WATTS_PER_MM2 = 1.5


def derived_tables(config: "Config") -> tuple[Area, Energy]:
    """Return the config's tables, with a value that follows the design for each key left out."""
    area = _filled(config.area, _area_table(config))
    die_mm2 = sum(area_by_part_mm2(config, area).values())
    return area, _filled(config.energy, _energy_table(config, die_mm2))


def area_by_part_mm2(config: "Config", table: Area) -> dict[str, float]:
    kinds = [each.config for each in config.by_kind()]
    pes = sum(x.cores * x.array.count * x.array.rows * x.array.cols for x in kinds)
    scratchpad_bytes = sum(x.cores * x.scratchpad.size_bytes for x in kinds)
    return {
        "arrays": pes * table.pe_mm2,
        "vector": sum(x.cores * x.vector.lanes * x.vector.alus for x in kinds) * table.alu_mm2,
        "scratchpad": scratchpad_bytes / _MIB * table.sram_mib_mm2,
        "shared_memory": config.shared_memory.size_bytes / _MIB * table.sram_mib_mm2,
        "dram_interface": config.dram.channels * table.channel_mm2,
    }


def why_unbuildable(config: "Config", watts: float) -> str:
    """Name each limit of today's manufacturing and cooling that the chip exceeds, if any."""
    total_mm2 = sum(area_by_part_mm2(config, config.area).values())
    die_mm2, volts, reasons = total_mm2 / config.network.chiplets, _volts_needed(config), []
    if die_mm2 > _RETICLE_MM2:
        reasons.append(f"a die of {die_mm2:,.0f} mm² exceeds the largest, {_RETICLE_MM2} mm²")
    if volts > (most_volts := min(config.technology.volts or _MOST_VOLTS, _MOST_VOLTS)) + 1e-9:
        reasons.append(f"its clock needs {volts:.2f} V, and it has at most {most_volts:.2f} V")
    if total_mm2 and (density := watts / total_mm2) > _MOST_WATTS_PER_MM2:
        reasons.append(
            f"{density:,.1f} W/mm² is more than liquid cooling removes, {_MOST_WATTS_PER_MM2} W/mm²"
        )
    return "; ".join(reasons)


def _area_table(config: "Config") -> dict[str, float]:
    logic_ratio = _at_node(_LOGIC_AREA_RATIO, config)
    by_type_um2 = [_PE_UM2[dtype] * rate for dtype, rate in config.array.rates.items()]
    pe_um2 = max(by_type_um2) + _FURTHER_TYPE_SHARE * (sum(by_type_um2) - max(by_type_um2))
    pe_um2 *= 1 + _SELECTOR_SHARE * (bool(config.array.sparsity) + bool(config.array.zeros))
    scratchpad, shared, dram = config.scratchpad, config.shared_memory, config.dram
    sram_mm2 = config.cores * _sram_mm2(config, scratchpad.size_bytes, scratchpad.bytes_per_cycle)
    if shared.size_bytes:
        sram_mm2 += _sram_mm2(config, shared.size_bytes, shared.bytes_per_cycle)
    sram_mib = (config.cores * scratchpad.size_bytes + shared.size_bytes) / _MIB
    # Bandwidth beyond the standard's is charged as further channels.
    standard_bytes_per_second = dram.channels * dram.device.peak_bytes_per_second
    overdrive = max(1, dram.peak_bytes_per_second / standard_bytes_per_second)
    return {
        "pe_mm2": pe_um2 * 1e-6 * logic_ratio,
        "alu_mm2": _ALU_MM2 * logic_ratio,
        "sram_mib_mm2": sram_mm2 / sram_mib,
        "channel_mm2": dram.device.interface_mm2 * overdrive,
    }


def _energy_table(config: "Config", die_mm2: float) -> dict[str, Any]:
    technology, scratchpad, shared = config.technology, config.scratchpad, config.shared_memory
    voltage_ratio = ((technology.volts or _volts_needed(config)) / _NOMINAL_VOLTS) ** 2
    joules_per_pj = _PICO * _at_node(_ENERGY_RATIO, config) * voltage_ratio
    # Two places in a square are two thirds of its side apart on average, along the axes.
    hops = 2 / 3 * math.sqrt(config.cores) if config.network.topology != "crossbar" else 1
    network_pj = hops * _HOP_PJ_PER_BYTE + _wire_pj(die_mm2)
    return {
        "mac": {dtype: pj * joules_per_pj for dtype, pj in _MAC_PJ.items()},
        "vector_op": _VECTOR_OP_PJ * joules_per_pj,
        "scratchpad_byte": joules_per_pj
        * _sram_pj(config, scratchpad.size_bytes, scratchpad.bytes_per_cycle),
        "shared_byte": joules_per_pj * _sram_pj(config, shared.size_bytes, shared.bytes_per_cycle),
        "network_byte": network_pj * joules_per_pj,
        "dram_activation": _ACTIVATION_PJ_PER_ROW_BYTE * config.dram.device.row_bytes * _PICO,
        "dram_bit": config.dram.device.bit_joules,
        "static_per_core": technology.static_watts_per_mm2 * voltage_ratio * die_mm2 / config.cores,
    }


def _volts_needed(config: "Config") -> float:
    clock_hz = max(each.config.clock_hz for each in config.by_kind())
    return max(_LEAST_VOLTS, 0.33 + 0.2 * clock_hz / 1e9)


def _banks(bytes_per_cycle: float) -> float:
    return max(1, bytes_per_cycle / _BANK_BYTES_PER_CYCLE)


def _sram_mm2(config: "Config", size_bytes: int, bytes_per_cycle: float) -> float:
    periphery_bytes = _banks(bytes_per_cycle) * _BANK_PERIPHERY_BYTES
    cells = 8 * (_SRAM_AREA_PER_CELL_AREA * size_bytes + periphery_bytes)
    return cells * _at_node(_SRAM_CELL_UM2, config) * 1e-6


def _sram_pj(config: "Config", size_bytes: int, bytes_per_cycle: float) -> float:
    """Return the energy of a byte: in its bank, and on the wire from there to the memory's edge."""
    bank_kib = size_bytes / _banks(bytes_per_cycle) / _KIB
    in_bank_pj = (6.9 + 0.22 * math.sqrt(bank_kib)) / 8
    return in_bank_pj + _wire_pj(_sram_mm2(config, size_bytes, bytes_per_cycle))


def _wire_pj(square_mm2: float) -> float:
    return _WIRE_PJ_PER_BYTE_MM * math.sqrt(square_mm2) / 2


def _at_node(table: Mapping[int, float], config: "Config") -> float:
    """Interpolate between the table's nodes, on logarithmic axes."""
    node_nm = config.technology.node_nm
    low, high = next(pair for pair in pairwise(table) if node_nm <= pair[1])
    share = math.log(node_nm / low) / math.log(high / low)
    return float(table[low] * (table[high] / table[low]) ** share)


def _filled(given: _SectionT, derived: Mapping[str, Any]) -> _SectionT:
    """Fill in the keys that were left out, and keep the record of which were given."""
    values: dict[str, Any] = {}
    for name, value in derived.items():
        own = getattr(given, name)
        if isinstance(own, Section):
            values[name] = _filled(own, value)
        elif name in given.model_fields_set:
            values[name] = own
        else:
            # Rounded and within the key's limit, a printed config loads to an equal one.
            bounds = (getattr(each, "le", None) for each in type(given).model_fields[name].metadata)
            values[name] = min(float(f"{value:.4g}"), *(b for b in bounds if b is not None))
    return given.model_construct(given.model_fields_set, **values)
