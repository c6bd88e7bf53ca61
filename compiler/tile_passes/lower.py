from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.keep_on_chip import tile_capacities
from npucc.compiler.scheduling.division import Divider, Piece
from npucc.compiler.scheduling.least_work import LeastWork, WorkCounter
from npucc.compiler.scheduling.structure import Structure, anonymous
from npucc.compiler.tile_passes.emit import emit_kernel, emit_pieces
from npucc.compiler.tile_passes.packing import Packer
from npucc.errors import Error
from npucc.ir.graph import Exchange, Graph, Kernel, Port
from npucc.ir.isa import Pattern
from npucc.ir.manifest import Layer
from npucc.ir.signature import kernel_signature
from npucc.ir.tile import Buffer, Function, KernelLaunch, LaunchLoop, TileProgram
from npucc.ir.view import Value

_OPEN = Function("from_host", ("out0",), ())


@dataclass(frozen=True)
class Lower:
    """Turn scheduled kernels into functions over buffers. Equal kernels share one function."""

    name: ClassVar[str] = "lower"

    def run(self, graph: Graph, context: Context) -> TileProgram:
        storage, packer = _shared_storage(graph), Packer(graph.constants)
        inputs = [port.view.value for port in graph.inputs]
        counter, divider = WorkCounter(graph, context.chip), Divider(graph, context)
        schedules: dict[Hashable, str] = {}
        functions: dict[Hashable, Function] = {}
        firsts: dict[Hashable, tuple[Structure, tuple[Value, ...], bool]] = {}  # of each function
        launches: list[KernelLaunch] = []
        loop_ranges = graph.loop_ranges()
        used, task = dict[Value, None](), 0
        fetched = {x.values[0] for x in graph.exchanges if x.pattern is Pattern.FROM_HOST}
        rooms = tile_capacities(graph, context.config)
        for name, kernel, room in zip(graph.layer_names(), graph.kernels, rooms, strict=True):
            task = max(task, kernel.location.task)  # a pass may have put a copy at the end
            if kernel.schedule is None:
                raise Error(f"{kernel.location} has no schedule. Run the pass 'schedule' first.")
            if (result := kernel.results[0]).name in fetched:  # the exchange makes this copy
                functions[_OPEN.name], used[result] = _OPEN, None
                layer = Layer(name=name, phase=kernel.location.phase, task=task)
                launches.append(KernelLaunch(_OPEN.name, (result.name,), layer))
                continue
            signature, own = kernel_signature(kernel)
            signature = signature, context.whole_chip and room
            if signature not in functions:
                shared, _ = anonymous(kernel)
                pieces = divider.pieces(shared, room)
                firsts[signature] = Structure(kernel), own, pieces[0].kernel is shared
                schedules[signature] = _described(pieces, context)
                functions[signature] = Function(
                    name="_".join([*kernel.location.operators[:1], "kernel", str(len(functions))]),
                    parameters=tuple(value.name for value in shared.parameters),
                    body=emit_pieces(pieces, context.chip.cores)
                    if context.whole_chip
                    else emit_kernel(shared, kernel.schedule, context.config.cores),
                )
            function, (structure, first, is_whole) = functions[signature].name, firsts[signature]
            renamed = dict(zip(first, own, strict=True))
            packed = packer.pack(structure, kernel.schedule, renamed) if is_whole else {}
            values = [packed.get(value) or storage.get(value, value) for value in kernel.parameters]
            used.update(dict.fromkeys(values))
            is_variable = bool(kernel.bounds) or any(len(launches) in span for span in loop_ranges)
            is_variable |= any(op.unit or op.nonzero for op in kernel.stages)
            work = counter.least_work(kernel, function)
            layer = _layer(name, kernel, schedules[signature], work, is_variable, task)
            launches.append(KernelLaunch(function, tuple(v.name for v in values), layer))
        outputs = tuple(_in_storage(port, storage) for port in graph.outputs)
        used.update(dict.fromkeys(port.view.value for port in outputs))
        constants = {value: data for value, data in packer.constants.items() if value in used}
        values = list(dict.fromkeys([*constants, *inputs, *used]))
        return TileProgram(
            inputs=graph.inputs,
            outputs=outputs,
            constants=constants,
            buffers=tuple(Buffer(value, graph.addresses.get(value)) for value in values),
            functions=tuple(functions.values()),
            launches=tuple(launches),
            exchanges=_exchanges(graph, storage),
            sizes=graph.sizes,
            draws=graph.draws,
            while_loops=tuple(
                LaunchLoop(span[0], span[-1], loop.condition.after)
                for span, loop in zip(loop_ranges, graph.while_loops, strict=True)
            ),
        )


def _shared_storage(graph: Graph) -> dict[Value, Value]:
    """Map each value that is updated in place to the value whose buffer its whole chain uses."""
    storage = graph.updates
    carried = {value.name: value for value in graph.carried_values()}
    for loop in graph.while_loops:
        storage |= {carried[each.inside]: carried[each.after] for each in loop.carries}
    for op in reversed(list(graph.ops())):
        if op.init:
            storage[op.init] = storage.get(op.result, op.result)
    return {value: owner for value, owner in storage.items() if value != owner}


def _exchanges(graph: Graph, storage: Mapping[Value, Value]) -> tuple[Exchange, ...]:
    moved = {value.name: owner.name for value, owner in storage.items()}
    exchanges = graph.exchanges
    if any(each.axes or each.pattern.is_with_host for each in exchanges):  # each starts when it can
        made = {op.result.name: n for n, k in enumerate(graph.kernels) for op in k.stages}
        exchanges = tuple(sorted(exchanges, key=lambda x: max(made[name] for name in x.values)))
    return tuple(
        replace(each, values=tuple(moved.get(name, name) for name in each.values))
        for each in exchanges
    )


def _in_storage(port: Port, storage: Mapping[Value, Value]) -> Port:
    value = port.view.value
    return replace(port, view=replace(port.view, value=storage.get(value, value)))


def _described(pieces: Sequence[Piece], context: Context) -> str:
    if not context.whole_chip:
        return str(pieces[0].kernel.schedule)
    names = {kind.numbers: kind.name for kind in context.chip.by_kind()}
    return "; ".join(f"{names[piece.cores]}: {piece.kernel.schedule}" for piece in pieces)


def _layer(
    name: str, kernel: Kernel, schedule: str, work: LeastWork, has_variable_work: bool, task: int
) -> Layer:
    return Layer(
        name=name,
        operators=tuple({each: None for op in kernel.stages for each in op.location.operators}),
        source=kernel.location.source,
        phase=kernel.location.phase,
        task=task,
        schedule=schedule,
        array_steps=work.array_steps,
        vector_slots=work.vector_slots,
        least_dram_bytes=work.dram_bytes,
        has_variable_work=has_variable_work,
        encoded_array_cycles=work.encoded_array_cycles,
    )
