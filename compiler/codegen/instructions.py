"""Functions and launches become one instruction stream: names turn into registers and addresses."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace

from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.exchanges import exchange_spans
from npucc.ir.graph import ARGUMENTS
from npucc.ir.isa import Arithmetic
from npucc.ir.tile import CORE, Alloc, Block, For, Function, LaunchLoop, TileProgram, walk

_FIRST_ARGUMENT_REGISTER = 1
MAX_ROUNDS = 10_000  # of a while loop


def generate_code(
    program: TileProgram, addresses: Mapping[str, int], scratchpad_bytes: int
) -> tuple[isa.Instruction, ...]:
    """Generate the layers' calls, then each function once. Arguments are addresses, from r1 up."""
    ends = _layer_ends(program, addresses)
    # A loop's test belongs to the layer before it. Inner loops end before outer ones.
    for loop in program.while_loops:
        ends[loop.last].append(isa.End())
    for loop in program.while_loops:
        ends[loop.first - 1] += _loop_head(program, loop, addresses[loop.condition])
    launch_length = sum(len(launch.arguments) + 2 for launch in program.launches) + 1
    launch_length += sum(map(len, ends))
    entries: dict[str, int] = {}
    functions: list[isa.Instruction] = []
    for function in program.functions:
        entries[function.name] = launch_length + len(functions)
        functions += [
            *_FunctionWriter(function, scratchpad_bytes).block(function.body),
            isa.Return(),
        ]
    launches: list[isa.Instruction] = []
    for number, launch in enumerate(program.launches):
        launches.append(isa.Layer(number))
        for register, name in enumerate(launch.arguments, _FIRST_ARGUMENT_REGISTER):
            address = Affine(addresses[name])
            launches.append(isa.Set(isa.register_name(register), Arithmetic.ADD, address, Affine()))
        launches += [isa.Call(entries[launch.function]), *ends[number]]
    return (*launches, isa.Return(), *functions)


def _loop_head(program: TileProgram, loop: LaunchLoop, address: int) -> list[isa.Instruction]:
    """Open a while loop. Between kernels no tile is live, and no function's register."""
    dtype = next(each.value.dtype for each in program.buffers if each.name == loop.condition)
    register = isa.register_name(_FIRST_ARGUMENT_REGISTER)
    tensor = isa.Operand(loop.condition, Affine(address), dtype, ())
    return [
        isa.Loop(register, Affine(), Affine(MAX_ROUNDS + 1)),
        isa.Load((), tensor, isa.Operand("condition", Affine(), dtype, ()), None, to_table=True),
        isa.Set(register, Arithmetic.READ, Affine(), Affine()),
        isa.Barrier(),
        isa.Break(Affine.of(register)),
    ]


def _layer_ends(program: TileProgram, addresses: Mapping[str, int]) -> list[list[isa.Instruction]]:
    """List what ends each layer: collectives that start or are awaited there, or a barrier."""
    ends: list[list[isa.Instruction]] = [[] for _ in program.launches]
    values, spans = {b.name: b.value for b in program.buffers}, exchange_spans(program)
    for exchange, span in zip(program.exchanges, spans, strict=True):
        names = exchange.values
        tensors = tuple(isa.Operand(n, Affine(addresses[n]), values[n].dtype, ()) for n in names)
        live = exchange.size and exchange.size.substitute(_ARGUMENT_REGISTERS)
        sizes = tuple(live or Affine(values[name].size) for name in names)
        ends[span.starts_after].append(
            isa.Collective(
                exchange.pattern, tensors, sizes, exchange.ranks, exchange.averages, exchange.axes
            )
        )
    done, starts = 0, [span.starts_after for span in spans]
    for launch, needed in sorted({s.awaited_after: n for n, s in enumerate(spans, 1)}.items()):
        if needed > done:
            started, done = bisect_right(starts, launch), needed
            ends[launch].append(isa.Await(started - needed))
    return [end or [isa.Barrier()] for end in ends]


def argument_register(name: str) -> int:
    return isa.register_number(isa.ARGUMENT_REGISTER) - ARGUMENTS.index(name)


_ARGUMENT_REGISTERS = {
    name: Affine.of(isa.register_name(argument_register(name))) for name in ARGUMENTS
}


class _FunctionWriter:
    def __init__(self, function: Function, scratchpad_bytes: int) -> None:
        self._function_name, self._parameters = function.name, function.parameters
        self._own_scratchpad = Affine.of(isa.CORE_REGISTER) * scratchpad_bytes
        self._next_register = _FIRST_ARGUMENT_REGISTER
        self._indices = {CORE: Affine.of(isa.CORE_REGISTER), **_ARGUMENT_REGISTERS}
        self._bases = {name: Affine.of(self._new_register()) for name in function.parameters}
        # A ring's slots all carry its own label, which is how the hazard checker knows a buffer.
        self._rings = {a.previous: a.name for a in walk(function.body) if isinstance(a, Alloc)}

    def block(self, block: Block) -> Iterator[isa.Instruction]:
        for statement in block:
            match statement:
                case Alloc():
                    yield from self._alloc(statement)
                case For(counter, start, stop, step, body):
                    start, stop = self._field(start), self._field(stop)
                    yield isa.Loop(self._define(counter), start, stop, step)
                    yield from self.block(body)
                    yield isa.End()
                case isa.Set(target, arithmetic, left, right):
                    left, right = self._field(left), self._field(right)
                    yield isa.Set(self._define(target), arithmetic, left, right)
                case isa.Signal() | isa.Wait():
                    yield statement
                case _:
                    yield self._command(statement)

    def _command(self, command: isa.Command) -> isa.Command:
        command = isa.map_fields(command, self._field, self._operand)
        if not isinstance(command, isa.Transfer):
            return command
        # A tile's address counts from this core's scratchpad, and a tensor's from the first core's.
        tensor, tile = command.tensor, command.tile
        if tensor.buffer not in self._parameters:
            tensor = replace(tensor, address=tensor.address + self._own_scratchpad)
        if tile.buffer in self._parameters:
            tile = replace(tile, address=tile.address - self._own_scratchpad)
        return replace(command, tensor=tensor, tile=tile)

    def _alloc(self, alloc: Alloc) -> Iterator[isa.Instruction]:
        if alloc.address is None:
            raise Error(f"'{alloc.name}' has no address. Run the pass 'allocate-scratchpad' first.")
        self._bases[alloc.name] = Affine(alloc.address)
        if alloc.previous:
            self._bases[alloc.previous] = Affine(alloc.address)
        if alloc.depth > 1:
            # A ring may start at any slot, so its register needs no first value.
            slot = self._new_register()
            self._bases[alloc.name] += Affine.of(slot) * alloc.slot_bytes
            if alloc.previous:
                before = self._new_register()
                self._bases[alloc.previous] += Affine.of(before) * alloc.slot_bytes
                yield isa.Set(before, Arithmetic.MOD, Affine.of(slot), Affine(alloc.depth))
            yield isa.Set(slot, Arithmetic.MOD, Affine.of(slot) + 1, Affine(alloc.depth))

    def _field(self, field: Affine) -> Affine:
        return field.substitute(self._indices)

    def _operand(self, operand: isa.Operand) -> isa.Operand:
        address = self._bases[operand.buffer] + self._field(operand.address)
        label = self._rings.get(operand.buffer, operand.buffer)
        return replace(operand, buffer=label, address=address)

    def _define(self, name: str) -> str:
        register = self._new_register()
        self._indices[name] = Affine.of(register)
        return register

    def _new_register(self) -> str:
        if self._next_register == argument_register(ARGUMENTS[-1]):
            raise Error(
                f"'{self._function_name}' needs more than {self._next_register} registers. "
                "Split it into smaller functions."
            )
        self._next_register += 1
        return isa.register_name(self._next_register - 1)
