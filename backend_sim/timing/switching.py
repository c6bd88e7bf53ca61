"""A context switch, as a program: it saves what a job keeps in its scratchpads, and restores it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Layer
from npucc.ir.space import Space


@dataclass(frozen=True)
class Switch:
    binary: Binary
    # For each of the job's binaries, the bytes on each core that are live as each layer begins.
    live_bytes: Sequence[Sequence[int]]
    # Where to enter the code, by the bytes to move.
    save_pcs: Mapping[int, int]
    restore_pcs: Mapping[int, int]


def switch_for(binaries: Sequence[Binary]) -> Switch:
    """Write the program that saves and restores a job's state, in DRAM behind all that it uses."""
    live_bytes = [_live_bytes(binary) for binary in binaries]
    sizes = sorted({size for each in live_bytes for size in each})
    first_address = max(binary.manifest.dram_bytes for binary in binaries)
    code: list[isa.Instruction] = []
    pcs: dict[type, dict[int, int]] = {isa.Store: {}, isa.Load: {}}
    for size in sizes:
        axes = (isa.Axis(Affine(size), Affine(), 1, size),)
        address = Affine.of(isa.CORE_REGISTER) * size + first_address
        tensor, tile = (isa.Operand("state", at, DType.I8, (1,)) for at in (address, Affine()))
        for kind, entries in pcs.items():
            entries[size] = len(code)
            code += [kind(axes, tensor, tile, None), isa.Return()]
    manifest = binaries[0].manifest.model_copy(
        update={
            "layers": (Layer(name="context switch"),),
            "dram_bytes": first_address + sizes[-1] * binaries[0].config.cores,
        }
    )
    return Switch(Binary(manifest, tuple(code)), live_bytes, pcs[isa.Store], pcs[isa.Load])


def _live_bytes(binary: Binary) -> list[int]:
    layers = len(binary.manifest.layers)
    changes = [0] * (layers + 1)
    for each in binary.manifest.allocations:
        first, last = max(each.first_layer, -1), min(each.last_layer, layers - 1)
        if each.space in (Space.SCRATCHPADS, Space.DISTRIBUTED) and first < last:
            changes[first + 1] += each.size_bytes
            changes[last + 1] -= each.size_bytes
    return [-(-total // binary.config.cores) for total in accumulate(changes[:-1])]
