from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.keep_on_chip import tile_capacities
from npucc.compiler.scheduling.division import Divider, Piece
from npucc.compiler.scheduling.least_work import LeastWork, WorkCounter
from npucc.compiler.scheduling.structure import Structure, anonymous
from npucc.compiler.tile_passes.emit import emit_kernel, emit_pieces
from npucc.compiler.tile_passes.neighbours import launched_together
from npucc.compiler.tile_passes.packing import Packer
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.dtypes import DType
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
        if unscheduled := [kernel for kernel in graph.kernels if kernel.schedule is None]:
            place = unscheduled[0].location
            raise Error(f"{place} has no schedule. Run the pass 'schedule' first.")
        storage, writer = _shared_storage(graph), _FunctionWriter(graph, context)
        inputs = [port.view.value for port in graph.inputs]
        counter, names = WorkCounter(graph, context.chip), list(graph.layer_names())
        launches: list[KernelLaunch] = []
        loop_ranges, rooms = graph.loop_ranges(), tile_capacities(graph, context.config)
        used, task = dict[Value, None](), 0
        fetched = {x.values[0] for x in graph.exchanges if x.pattern is Pattern.FROM_HOST}
        for run in launched_together(graph, context, writer.divider, rooms, storage):
            kernels, name = graph.kernels[run], " + ".join(names[run])
            kernel = _joined(kernels)
            task = max(task, kernel.location.task)  # a pass may have put a copy at the end
            if (result := kernel.results[0]).name in fetched:  # the exchange makes this copy
                writer.functions[_OPEN.name], used[result] = _OPEN, None
                layer = Layer(name=name, phase=kernel.location.phase, task=task)
                launches.append(KernelLaunch(_OPEN.name, (result.name,), layer))
                continue
            function, schedule, packed = writer.function_of(kernels, min(rooms[run]))
            values = [packed.get(value) or storage.get(value, value) for value in kernel.parameters]
            used.update(dict.fromkeys(values))
            is_variable = bool(kernel.bounds) or any(len(launches) in span for span in loop_ranges)
            is_variable |= any(op.unit or op.nonzero for op in kernel.stages)
            work = [counter.least_work(each, (function, n)) for n, each in enumerate(kernels)]
            layer = _layer(name, kernel, schedule, work, is_variable, task)
            launches.append(KernelLaunch(function, tuple(v.name for v in values), layer))
        outputs = tuple(_in_storage(port, storage) for port in graph.outputs)
        used.update(dict.fromkeys(port.view.value for port in outputs))
        constants = {
            value: data for value, data in writer.packer.constants.items() if value in used
        }
        values = list(dict.fromkeys([*constants, *inputs, *used]))
        return TileProgram(
            inputs=graph.inputs,
            outputs=outputs,
            constants=constants,
            buffers=tuple(Buffer(value, graph.addresses.get(value)) for value in values),
            functions=tuple(writer.functions.values()),
            launches=tuple(launches),
            exchanges=_exchanges(graph, storage),
            sizes=graph.sizes,
            draws=graph.draws,
            while_loops=tuple(
                LaunchLoop(span[0], span[-1], loop.condition.after)
                for span, loop in zip(loop_ranges, graph.while_loops, strict=True)
            ),
        )


class _FunctionWriter:
    """Writes one function for all the launches whose kernels are equal."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.functions: dict[Hashable, Function] = {}
        self.divider, self.packer = Divider(graph, context), Packer(graph.constants)
        self._context, self._schedules = context, dict[Hashable, str]()
        self._packing: dict[Hashable, tuple[Structure, tuple[Value, ...]]] = {}  # of its first use

    def function_of(
        self, kernels: Sequence[Kernel], room_bytes: int
    ) -> tuple[str, str, Mapping[Value, Value]]:
        """Give the function's name, its schedule in words, and the weights that it takes packed."""
        kernel, chip = _joined(kernels), self._context.chip
        signature, own = kernel_signature(kernel)
        is_plain = len(kernels) == 1 and not chip.kinds
        key = signature, is_plain or (room_bytes, *(len(each.stages) for each in kernels))
        if key not in self.functions:
            shared, _ = anonymous(kernel)
            if len(kernels) > 1:
                pieces = self.divider.side_by_side(list(_apart(shared, kernels)), room_bytes)
            else:
                pieces = self.divider.pieces(shared, room_bytes)
            if pieces[0].kernel is shared:
                self._packing[key] = Structure(kernel), own
            parameters = tuple(value.name for value in shared.parameters)
            if is_plain and kernel.schedule:
                body = emit_kernel(shared, kernel.schedule, chip.cores)
            else:
                body = emit_pieces(pieces, parameters, chip.cores)
            name = "_".join([*kernel.location.operators[:1], "kernel", str(len(self.functions))])
            self.functions[key] = Function(name, parameters, body)
            self._schedules[key] = _described(pieces, chip)
        packed: Mapping[Value, Value] = {}
        if key in self._packing and kernel.schedule:
            structure, first = self._packing[key]
            renamed = dict(zip(first, own, strict=True))
            packed = self.packer.pack(structure, kernel.schedule, renamed)
        return self.functions[key].name, self._schedules[key], packed


def _joined(kernels: Sequence[Kernel]) -> Kernel:
    """Give all the stages and results as one record, by which a launch's parameters are named."""
    if len(kernels) == 1:
        return kernels[0]
    stages = tuple(op for kernel in kernels for op in kernel.stages)
    return Kernel(stages, tuple(value for kernel in kernels for value in kernel.results))


def _apart(joined: Kernel, like: Sequence[Kernel]) -> Iterator[Kernel]:
    stages, results = iter(joined.stages), iter(joined.results)
    for kernel in like:
        own = tuple(islice(stages, len(kernel.stages)))
        yield Kernel(own, tuple(islice(results, len(kernel.results))))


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


def _described(pieces: Sequence[Piece], chip: Config) -> str:
    if not chip.kinds:
        return "; beside it, ".join(str(piece.kernel.schedule) for piece in pieces)
    names = {kind.numbers: kind.name for kind in chip.by_kind()}
    return "; ".join(f"{names[piece.cores]}: {piece.kernel.schedule}" for piece in pieces)


def _layer(
    name: str,
    kernel: Kernel,
    schedule: str,
    works: Sequence[LeastWork],
    has_variable_work: bool,
    task: int,
) -> Layer:
    return Layer(
        name=name,
        operators=tuple({each: None for op in kernel.stages for each in op.location.operators}),
        source=kernel.location.source,
        phase=kernel.location.phase,
        task=task,
        schedule=schedule,
        array_steps=dict(sum((Counter(work.array_steps) for work in works), Counter[DType]())),
        vector_slots=sum(work.vector_slots for work in works),
        least_dram_bytes=sum(work.dram_bytes for work in works),
        has_variable_work=has_variable_work,
        encoded_array_cycles=sum(work.encoded_array_cycles for work in works),
    )
