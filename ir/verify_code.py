"""What makes code well formed. The simulator's compiled loops rely on it, and check no bounds."""

from collections.abc import Iterator, Sequence

from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.formats import encoding_fault
from npucc.ir.scalar import body_faults
from npucc.ir.space import Space

_REGISTERS = frozenset(map(isa.register_name, range(isa.REGISTER_COUNT)))


class CodeError(Error):
    def __init__(self, pc: int, cause: str) -> None:
        super().__init__(f"Instruction {pc} is ill-formed: {cause}.")
        self.pc, self.cause = pc, cause


def verify_code(
    code: Sequence[isa.Instruction], layer_count: int, entry_pcs: Sequence[int] = ()
) -> None:
    """Raise a CodeError for the first fault."""
    if len(code) > isa.MAX_INSTRUCTIONS:
        raise CodeError(isa.MAX_INSTRUCTIONS, f"the limit is {isa.MAX_INSTRUCTIONS:,} instructions")
    depths = _loop_depths(code)
    for pc, instruction in enumerate(code):
        for cause in instruction_faults(instruction):
            raise CodeError(pc, cause)
        for name in variables(instruction):
            if name not in _REGISTERS:
                raise CodeError(pc, f"there is no register {name}")
        match instruction:
            case isa.Call(target) if not 0 <= target < len(code) or depths[target]:
                raise CodeError(pc, f"{target} is not an instruction outside every loop")
            case isa.Return() if depths[pc]:
                raise CodeError(pc, "RETURN cannot leave a loop")
            case isa.Break() if not depths[pc]:
                raise CodeError(pc, "BREAK has no LOOP")
            case isa.Layer(number) if not 0 <= number < layer_count:
                raise CodeError(pc, f"the manifest has no layer {number}")
    if not code or not isinstance(code[-1], isa.Return):
        raise CodeError(max(len(code) - 1, 0), "the code must end with RETURN")
    for pc in entry_pcs:
        if pc >= len(code) or depths[pc]:
            cause = f"the entry at {pc} is not an instruction outside every loop"
            raise CodeError(min(pc, len(code) - 1), cause)


def _loop_depths(code: Sequence[isa.Instruction]) -> list[int]:
    depths: list[int] = []
    open_loops: list[int] = []
    for pc, instruction in enumerate(code):
        depths.append(len(open_loops))
        if isinstance(instruction, isa.Loop):
            open_loops.append(pc)
        elif isinstance(instruction, isa.End):
            if not open_loops:
                raise CodeError(pc, "END has no LOOP")
            open_loops.pop()
    if open_loops:
        raise CodeError(open_loops[-1], "LOOP has no END")
    return depths


def variables(instruction: isa.Instruction) -> Iterator[str]:
    """Return the registers that an instruction reads or writes."""
    fields: list[Affine] = []
    match instruction:
        case isa.Set(name, _, first, second) | isa.Loop(name, first, second):
            fields = [Affine.of(name), first, second]
        case isa.Break(stays):
            fields = [stays]
        case isa.Collective(tensors=tensors, sizes=sizes):
            fields = [*sizes, *(each.address for each in tensors)]
        case isa.Load() | isa.Store() | isa.Matmul() | isa.Vector():
            fields = [*instruction.extents, *(each.address for each in instruction.operands)]
            if not isinstance(instruction, isa.Matmul):
                fields += instruction.starts
            if not isinstance(instruction, isa.Transfer):
                fields.append(instruction.accumulate)
    return (name for field in fields for name in field.variables)


def instruction_faults(instruction: isa.Instruction) -> Iterator[str]:
    """Yield what is wrong with one instruction on its own, at the tile level or in code."""
    if isinstance(instruction, isa.Command):
        rank = len(instruction.extents)
        if rank > isa.MAX_LOOPS or len(instruction.operands) > isa.MAX_OPERANDS:
            yield f"the limits are {isa.MAX_LOOPS} loops and {isa.MAX_OPERANDS} operands"
        if any(len(operand.strides) != rank for operand in instruction.operands):
            yield f"each operand needs one stride for each of the {rank} loops"
        if any(abs(number) >= isa.MAX_MAGNITUDE for number in _pitches(instruction)):
            yield "strides, steps and limits must be below 2^56"
    if isinstance(instruction, isa.Matmul | isa.Vector):
        yield from filter(None, [encoding_fault(instruction.encoding)])
    match instruction:
        case isa.Load() | isa.Store():
            yield from _transfer_faults(instruction)
        case isa.Matmul():
            yield from _matmul_faults(instruction)
        case isa.Vector():
            yield from _vector_faults(instruction)
        case isa.Collective():
            yield from _collective_faults(instruction)
        case isa.Await(lag) if lag < 0:
            yield "AWAIT takes a lag of 0 or more"
        case isa.Loop(step=step) if step < 1:
            yield "a loop's step must be positive"
        case isa.Signal(counter) if not isa.FIRST_SIGNAL <= counter < isa.COUNTER_COUNT:
            yield f"SIGNAL takes a counter from {isa.FIRST_SIGNAL} to {isa.COUNTER_COUNT - 1}"
        case isa.Wait(counter=counter) if not 0 <= counter <= isa.COUNTER_COUNT:
            yield f"WAIT takes a counter from 0 to {isa.COUNTER_COUNT}"
        case isa.Wait(lag=lag) if not 0 <= lag <= isa.MAX_LAG:
            yield f"WAIT takes a lag from 0 to {isa.MAX_LAG}"


def _pitches(command: isa.Command) -> Iterator[int]:
    for operand in command.operands:
        yield from operand.strides
    if isinstance(command, isa.Transfer):
        for axis in command.axes:
            yield from (axis.step, axis.limit)
        if command.gather:
            yield from (command.gather.stride, command.gather.limit)


def _transfer_faults(transfer: isa.Load | isa.Store) -> Iterator[str]:
    if transfer.tensor.dtype != transfer.tile.dtype:
        yield "a transfer cannot change the element type"
    if any(axis.step < 1 or axis.limit < 0 for axis in transfer.axes):
        yield "each axis needs a positive step, and a limit that is not negative"
    if transfer.gather and transfer.gather.indices.dtype not in (DType.I32, DType.I64):
        yield "indices must be i32 or i64"
    if transfer.gather and transfer.gather.limit < 1:
        yield "a gather's limit must be positive"
    if isinstance(transfer, isa.Load) and transfer.to_table and transfer.tile.dtype.is_float:
        yield "the table holds integers"
    if (transfer.block_bytes > 0) != (
        transfer.space is Space.DISTRIBUTED
    ) or transfer.block_bytes < 0:
        yield "block_bytes is positive for a distributed tensor, and else 0"
    if isinstance(transfer, isa.Load) and (sharers := transfer.sharers):
        ends = [
            1,
            *(stride * count for stride, count in zip(sharers[::2], sharers[1::2], strict=False)),
        ]
        is_apart = min(sharers) > 0 and not any(
            s % end for s, end in zip(sharers[::2], ends, strict=False)
        )
        if len(sharers) % 2 or len(sharers) > 2 * isa.MAX_SHARED_DIGITS or not is_apart:
            yield (
                f"sharers are up to {isa.MAX_SHARED_DIGITS} pairs of a stride and a count, "
                "for digits in rising order"
            )
        if transfer.gather or transfer.to_table:
            yield "cores cannot share a gather, or a load to the table"


def _collective_faults(collective: isa.Collective) -> Iterator[str]:
    dtypes, ranks = {each.dtype for each in collective.tensors}, collective.ranks
    if len(dtypes) != 1 or len(collective.sizes) != len(collective.tensors):
        yield "a collective needs tensors of one type, and a size for each"
    if any(each.strides for each in collective.tensors):
        yield "a collective's tensors are dense, and take no strides"
    if len(set(ranks)) < len(ranks) or min(ranks, default=0) < 0:
        yield "ranks count from 0, and each is named once"
    axes, pattern = collective.axes, collective.pattern
    if list(axes) != sorted(set(axes)) or min(axes, default=0) < 0 or (axes and ranks):
        yield "mesh axes count from 0 and are given in order, in place of ranks"
    if (pattern is isa.Pattern.ALL_TO_ALL and not axes) or (
        pattern is isa.Pattern.BROADCAST and axes
    ):
        yield "an all-to-all needs mesh axes, and a broadcast takes none"
    if pattern.is_with_host and (axes or ranks or len(collective.tensors) != 1):
        yield "a transfer with the host has one tensor, and no group"
    if collective.averages and not (collective.pattern.reduces and all(d.is_float for d in dtypes)):
        yield "only sums of floats can be averaged"


def _matmul_faults(matmul: isa.Matmul) -> Iterator[str]:
    if len(matmul.roles) != len(matmul.extents):
        yield "each loop needs one role"
    if matmul.lhs.dtype != matmul.rhs.dtype or matmul.result.dtype != matmul.lhs.dtype.accumulator:
        yield "the two sides must have one type, and the result its accumulator type"
    for operand, role in zip(matmul.operands, (isa.Role.K, isa.Role.N, isa.Role.M), strict=True):
        if any(s and r is role for s, r in zip(operand.strides, matmul.roles, strict=False)):
            yield f"'{operand.buffer}' cannot move along a loop of role {role.value}"


def _vector_faults(vector: isa.Vector) -> Iterator[str]:
    if not 0 < len(vector.outputs) == len(vector.combiners) == len(vector.body.results):
        yield "it needs an output, and for each output one result and one combiner or none"
    if len(vector.ramps) > isa.MAX_LOOPS:
        yield f"the limit is {isa.MAX_LOOPS} ramps"
    if any(len(ramp.slopes) != len(vector.extents) for ramp in vector.ramps):
        yield "each ramp needs one slope for each loop"
    yield from body_faults(vector.body, [each.dtype for each in vector.inputs], len(vector.ramps))
    if vector.unit:
        yield from unit_faults(vector.unit, len(vector.extents), len(vector.inputs))
        if len(vector.outputs) > 1:
            yield "a unit has one output"


def unit_faults(unit: isa.Unit, loop_count: int, input_count: int) -> Iterator[str]:
    costs = (unit.latency_cycles, unit.point_attojoules, unit.area_um2)
    if unit.points_per_kilocycle < 1 or not all(0 <= each < 2**48 for each in costs):
        yield "a unit needs a positive rate, and costs from 0 to 2^48"
    if not 0 <= unit.whole <= loop_count or unit.in_dram not in (None, *range(input_count)):
        yield "a unit names a loop or an input that is not there"
