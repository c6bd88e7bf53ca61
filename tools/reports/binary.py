"""Tables about a binary."""

from collections import Counter

from rich.console import Group, RenderableType

from npucc.backend_sim.launch import Launch
from npucc.ir import isa
from npucc.ir.assembly.values import spell_enum
from npucc.ir.binary import Binary
from npucc.ir.manifest import Allocation, Manifest
from npucc.ir.space import Space
from npucc.quantities import percent, size
from npucc.tools.reports.terminal import facts, table


def memory_map(manifest: Manifest) -> RenderableType:
    inputs, outputs = ({p.address for p in ports} for ports in (manifest.inputs, manifest.outputs))
    end = len(manifest.layers)

    def role(tensor: Allocation) -> str:
        if tensor.space is not Space.DRAM:
            return "on chip"
        if tensor.address < manifest.constant_bytes:
            return "constant"
        if tensor.first_layer < 0 and tensor.address in inputs:
            return "input"
        return "output" if tensor.last_layer >= end and tensor.address in outputs else "temporary"

    def layer(number: int) -> str:
        return "start" if number < 0 else "end" if number >= end else manifest.layers[number].name

    ordered = sorted(
        manifest.allocations, key=lambda a: (list(Space).index(a.space), a.address, a.first_layer)
    )
    rows = [
        (
            spell_enum(each.space),
            f"{each.address:#x}",
            f"{each.size_bytes:,}",
            each.name,
            role(each),
            layer(each.first_layer),
            layer(each.last_layer),
        )
        for each in ordered
    ]
    totals = {
        "DRAM": f"{size(manifest.dram_bytes)}, of which {size(manifest.constant_bytes)} constants",
        "Scratchpad": f"{size(manifest.scratchpad_bytes)} at most on a core",
        "Shared": size(manifest.shared_bytes),
    }
    headings = ("Space", "Address", "Bytes", "Tensor", "Role", "Live from", "To")
    return Group(table(headings, rows, numeric=(1, 2)), "", facts(totals))


def histogram(binary: Binary) -> RenderableType:
    from npucc.backend_sim.census import executed_counts  # this imports numba

    stored = Counter(map(type, binary.code))
    executed: Counter[type] = Counter()
    for instruction, count in zip(binary.code, executed_counts(Launch(binary)), strict=True):
        executed[type(instruction)] += count
    total = executed.total()
    rows = [
        (
            kind.__name__.lower(),
            f"{stored[kind]:,}",
            f"{executed[kind]:,}",
            percent(executed[kind] / total),
        )
        for kind in isa.INSTRUCTIONS
        if stored[kind]
    ]
    rows.append(("all", f"{len(binary.code):,}", f"{total:,}", percent(1)))
    return table(("Instruction", "Stored", "Executed", "Share"), rows, numeric=(1, 2, 3))
