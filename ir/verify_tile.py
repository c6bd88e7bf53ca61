"""What makes a tile program well formed, on any chip.

Whether its waits are enough is for the simulator's hazard checker, which follows every iteration.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TypeVar

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.faults import (
    MAX_MAGNITUDE,
    Fault,
    faults_of,
    port_faults,
    repeated,
    step_faults,
    update_faults,
    value_faults,
)
from npucc.ir.space import Space
from npucc.ir.tile import (
    GIVEN_INDICES,
    SCRATCHPAD_ALIGNMENT_BYTES,
    Alloc,
    Block,
    Buffer,
    For,
    Function,
    KernelLaunch,
    Statement,
    TileProgram,
    names_defined,
    walk,
)
from npucc.ir.verify_code import instruction_faults
from npucc.ir.view import Value

Thing = TypeVar("Thing")

_ARITHMETIC: dict[isa.Arithmetic, Callable[[int, int], int]] = {
    isa.Arithmetic.ADD: operator.add,
    isa.Arithmetic.MIN: min,
    isa.Arithmetic.MAX: max,
    isa.Arithmetic.DIV: operator.floordiv,
    isa.Arithmetic.MOD: operator.mod,
    isa.Arithmetic.MUL: operator.mul,
    isa.Arithmetic.READ: lambda *_: 0,  # the data are not known, and every table may hold this
    isa.Arithmetic.WITHIN: min,
}


def tile_faults(program: TileProgram) -> Iterator[Fault]:
    """Take only the first: later checks assume that earlier ones passed."""
    yield from _buffer_faults(program)
    checkers: dict[str, _FunctionChecker] = {}
    for function in program.functions:
        if function.name in checkers:
            yield Fault(function, f"@{function.name} is defined twice")
        checkers[function.name] = _FunctionChecker(function)
        yield from checkers[function.name].faults()
    values = {buffer.name: buffer.value for buffer in program.buffers}
    for launch in program.launches:
        if launch.function not in checkers:
            yield Fault(launch, f"there is no function @{launch.function}")
        yield from faults_of(
            launch, _launch_faults(launch, checkers[launch.function], values, program)
        )
    yield from _unwritten_faults(program, checkers)
    for loop in program.while_loops:
        condition = values.get(loop.condition)
        if not 0 < loop.first <= loop.last < len(program.launches):
            yield Fault(program, "a while loop needs launches of its own, after some other")
        if condition is None or condition.size != 1 or condition.dtype.is_float:
            yield Fault(program, f"%{loop.condition} must be a buffer of one integer")
        if any(loop.first < other.first <= loop.last < other.last for other in program.while_loops):
            yield Fault(program, "while loops must nest, or not overlap")


def _buffer_faults(program: TileProgram) -> Iterator[Fault]:
    values: dict[str, Value] = {}
    for buffer in program.buffers:
        yield from faults_of(buffer, value_faults(buffer.value))
        if buffer.name in values:
            yield Fault(buffer, f"%{buffer.name} is defined twice")
        values[buffer.name] = buffer.value
        address, size_bytes = buffer.address or 0, buffer.value.dtype.size_bytes
        if not 0 <= address < MAX_MAGNITUDE or address % size_bytes:
            yield Fault(buffer, f"the address must be a multiple of {size_bytes}, from 0 to 2^56")
        is_on_chip = buffer.value in program.constants and buffer.value.space is not Space.DRAM
        if is_on_chip and buffer.address is None:
            yield Fault(buffer, "a constant must lie in DRAM, unless it has an address on chip")
    in_dram = [buffer for buffer in program.buffers if buffer.value.space is Space.DRAM]
    yield from _placement_faults(in_dram, "the buffers in DRAM")
    ports = (*program.inputs, *program.outputs)
    for subject, value in (
        *((v, v) for v in program.constants),
        *((p, p.view.value) for p in ports),
    ):
        if values.get(value.name) != value:
            yield Fault(subject, f"there is no buffer %{value.name} of this type")
    yield from port_faults(program.inputs, "input")
    yield from port_faults(program.outputs, "output")
    yield from update_faults(program.inputs, program.outputs)
    buffers = {port.name: port.view.value for port in program.inputs}
    for port in program.outputs:
        if port.updates and port.view.value != buffers[port.updates]:
            yield Fault(port, f"an update must be in the buffer of '{port.updates}'")
    given = set(program.constants)
    for port in program.inputs:
        if port.view.value in given:
            yield Fault(port, "an input needs a buffer of its own, which is not a constant")
        given.add(port.view.value)


def _placement_faults(things: Sequence[Alloc | Buffer], what: str) -> Iterator[Fault]:
    if any(thing.address is not None for thing in things):
        cause = f"either all {what} have addresses, or none has and the compiler places them"
        yield from (Fault(thing, cause) for thing in things if thing.address is None)


@dataclass(frozen=True)
class _Use:
    """One operand that names a parameter."""

    operand: isa.Operand
    space: Space
    is_write: bool


@dataclass
class _FunctionChecker:
    function: Function
    uses: list[_Use] = field(default_factory=list)
    reach_bytes: dict[str, int] = field(default_factory=dict)  # into each parameter, at least
    _allocs: dict[str, Alloc] = field(default_factory=dict)

    def faults(self) -> Iterator[Fault]:
        function = self.function
        names = {*GIVEN_INDICES, *function.parameters}
        if repeated((*GIVEN_INDICES, *function.parameters)):
            yield Fault(function, "parameters need names of their own, not %core or %argument")
        for statement in walk(function.body):
            for name in names_defined(statement):
                if name in names:
                    yield Fault(statement, f"%{name} is already a name in this function")
                names.add(name)
        yield from self._block_faults(
            function.body, set(GIVEN_INDICES), set(function.parameters), depth=1
        )
        yield from _placement_faults(list(self._allocs.values()), "the tiles of a function")
        for at_last in (False, True):
            yield from self._sample(function.body, dict.fromkeys(GIVEN_INDICES, 0), at_last)

    def _block_faults(
        self, block: Block, indices: set[str], buffers: set[str], depth: int
    ) -> Iterator[Fault]:
        indices, buffers = set(indices), set(buffers)
        for statement in block:
            yield from faults_of(statement, _name_faults(statement, indices, buffers))
            if isinstance(statement, Alloc):
                yield from faults_of(statement, _alloc_faults(statement))
                self._allocs.update(dict.fromkeys(names_defined(statement), statement))
                buffers.update(names_defined(statement))
            elif isinstance(statement, For):
                if statement.step < 1 or depth >= isa.MAX_NESTING:
                    limit = isa.MAX_NESTING - 1
                    yield Fault(
                        statement, f"loops need positive steps, and nest {limit} deep at most"
                    )
                inside = indices | {statement.counter}
                yield from self._block_faults(statement.body, inside, buffers, depth + 1)
            else:
                if isinstance(statement, isa.Vector):
                    dtypes = [each.dtype for each in statement.inputs]
                    yield from step_faults(statement.body, dtypes, len(statement.ramps))
                yield from faults_of(statement, instruction_faults(statement))
                indices.update(names_defined(statement))
            if isinstance(statement, isa.Command):
                yield from faults_of(statement, self._operand_faults(statement))

    def _operand_faults(self, command: isa.Command) -> Iterator[str]:
        for number, operand in enumerate(command.operands):
            space = Space.SCRATCHPADS
            if isinstance(command, isa.Transfer) and number == 0:
                space = command.space
            elif isinstance(command, isa.Vector) and number == command.in_dram:
                space = Space.DRAM
            if not (alloc := self._allocs.get(operand.buffer)):
                self.uses.append(_Use(operand, space, any(w is operand for w in command.writes)))
            elif space is not Space.SCRATCHPADS:
                yield f"%{alloc.name} is a tile, and this transfer's tensor lies in {space.value}"
            elif alloc.dtype is not operand.dtype:
                yield f"%{alloc.name} holds {alloc.dtype.value}, not {operand.dtype.value}"
        if isinstance(command, isa.Vector):
            for output, result in zip(command.outputs, command.body.results, strict=True):
                if (made := command.body.steps[result].dtype).compute is not output.dtype.compute:
                    yield f"the body yields {made.value} for %{output.buffer}"

    def _sample(self, block: Block, numbers: dict[str, int], at_last: bool) -> Iterator[Fault]:
        """Follow core 0 through the first iteration of every loop, or the last."""
        for statement in block:
            match statement:
                case For(counter, start, stop, step, body):
                    if counts := range(_number(start, numbers), _number(stop, numbers), step):
                        numbers[counter] = counts[-at_last]
                        yield from self._sample(body, numbers, at_last)
                case isa.Set(target, arithmetic, left, right):
                    divisor = _number(right, numbers)
                    if not divisor and arithmetic in (isa.Arithmetic.DIV, isa.Arithmetic.MOD):
                        yield Fault(statement, "this divides by 0")
                    numbers[target] = _ARITHMETIC[arithmetic](_number(left, numbers), divisor)
                    if abs(numbers[target]) >= MAX_MAGNITUDE:
                        yield Fault(statement, f"%{target} grows too large")
                case _ if isinstance(statement, isa.Command):
                    yield from faults_of(statement, self._reach_faults(statement, numbers))

    def _reach_faults(self, command: isa.Command, numbers: Mapping[str, int]) -> Iterator[str]:
        for operand, lowest, stop in _spans(command, numbers):
            name, alloc = operand.buffer, self._allocs.get(operand.buffer)
            if lowest % operand.dtype.size_bytes:
                yield f"the offset into %{name} is not a whole number of elements"
            if alloc and isinstance(command, isa.Transfer) and operand is command.tensor:
                continue  # it may mean that tile on another core
            size_bytes = prod(alloc.shape) * alloc.dtype.size_bytes if alloc else MAX_MAGNITUDE
            if lowest < 0 or stop > size_bytes:
                has = f", which has {size_bytes:,}" if alloc else ""
                yield f"this touches bytes {lowest:,} to {stop - 1:,} of %{name}{has}"
            self.reach_bytes[name] = max(self.reach_bytes.get(name, 0), stop)


def _number(total: Affine, numbers: Mapping[str, int]) -> int:
    return total.constant + sum(numbers[name] * coefficient for name, coefficient in total.terms)


def _spans(
    command: isa.Command, numbers: Mapping[str, int]
) -> Iterator[tuple[isa.Operand, int, int]]:
    """Yield each operand, with the first byte that it touches and the one after its last."""
    whole = [range(_number(extent, numbers)) for extent in command.extents]
    for number, operand in enumerate(command.operands):
        positions, strides = whole, operand.strides
        if isinstance(command, isa.Transfer) and number == 0:
            positions = [_unpadded(axis, numbers) for axis in command.axes]
            if command.gather:
                positions, strides = (
                    [*positions, range(command.gather.limit)],
                    (*strides, command.gather.stride),
                )
        if all(positions):
            ends = [(p[0] * s, p[-1] * s) for p, s in zip(positions, strides, strict=True)]
            start, size = _number(operand.address, numbers), operand.dtype.size_bytes
            yield (
                operand,
                start + size * sum(map(min, ends)),
                start + size * (sum(map(max, ends)) + 1),
            )


def _unpadded(axis: isa.Axis, numbers: Mapping[str, int]) -> range:
    start = _number(axis.start, numbers)
    stop = min(start + _number(axis.extent, numbers) * axis.step, axis.limit)
    return range(start % axis.step if start < 0 else start, stop, axis.step)


def _name_faults(statement: Statement, indices: set[str], buffers: set[str]) -> Iterator[str]:
    sums: list[Affine] = []
    operands: list[isa.Operand] = []
    if isinstance(statement, For):
        sums += (statement.start, statement.stop)
    elif not isinstance(statement, Alloc):
        isa.map_fields(statement, _keeping(sums), _keeping(operands))
    for total in (*sums, *(operand.address for operand in operands)):
        yield from (f"%{n} is not an index here" for n in total.variables if n not in indices)
        if any(abs(n) >= MAX_MAGNITUDE for n in (total.constant, *dict(total.terms).values())):
            yield "a number is too large"
    yield from (f"%{o.buffer} is not a buffer here" for o in operands if o.buffer not in buffers)


def _keeping(kept: list[Thing]) -> Callable[[Thing], Thing]:
    def keep(thing: Thing) -> Thing:
        kept.append(thing)
        return thing

    return keep


def _alloc_faults(alloc: Alloc) -> Iterator[str]:
    if alloc.depth < 1 + bool(alloc.previous):
        yield "a ring needs a slot, and two if it names the previous one"
    if alloc.address is not None and (
        alloc.address < 0 or alloc.address % SCRATCHPAD_ALIGNMENT_BYTES
    ):
        yield f"a tile's address must be a multiple of {SCRATCHPAD_ALIGNMENT_BYTES}, from 0"


def _launch_faults(
    launch: KernelLaunch,
    checker: _FunctionChecker,
    values: Mapping[str, Value],
    program: TileProgram,
) -> Iterator[str]:
    parameters = checker.function.parameters
    if len(launch.arguments) != len(parameters):
        yield f"@{launch.function} takes {len(parameters)} buffers, not {len(launch.arguments)}"
    yield from (f"there is no buffer %{name}" for name in launch.arguments if name not in values)
    given = {p: values[name] for p, name in zip(parameters, launch.arguments, strict=True)}
    for use in checker.uses:
        parameter = use.operand.buffer
        value = given[parameter]
        passed = f"%{value.name}, passed as %{parameter},"
        if value.space is not use.space:
            yield f"{passed} lies in {value.space.value} and is used as if in {use.space.value}"
        if value.dtype is not use.operand.dtype:
            yield f"{passed} holds {value.dtype.value} and is used as {use.operand.dtype.value}"
        if use.is_write and value in program.constants:
            yield f"{passed} is a constant and is written"
        reach_bytes = checker.reach_bytes.get(parameter, 0)
        if value.space is Space.DRAM and reach_bytes > value.size_bytes:
            yield f"{passed} has {value.size_bytes:,} bytes and is used up to byte {reach_bytes:,}"


def _unwritten_faults(
    program: TileProgram, checkers: Mapping[str, _FunctionChecker]
) -> Iterator[Fault]:
    filled = {value.name for value in (*program.constants, *(p.view.value for p in program.inputs))}
    filled.update(buffer.name for buffer in program.buffers if not buffer.value.size)
    for launch in program.launches:
        checker = checkers[launch.function]
        given = dict(zip(checker.function.parameters, launch.arguments, strict=True))
        filled.update(given[use.operand.buffer] for use in checker.uses if use.is_write)
        filled.update(() if checker.function.body else launch.arguments)  # by the host
        for name in (given[use.operand.buffer] for use in checker.uses):
            if name not in filled:
                yield Fault(launch, f"this reads %{name}, which nothing has written")
    for port in program.outputs:
        if port.view.value.name not in filled:
            yield Fault(port, f"nothing writes %{port.view.value.name}")
