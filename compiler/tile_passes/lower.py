from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.scheduling.structure import anonymous
from npucc.compiler.tile_passes.emit import emit_kernel
from npucc.errors import Error
from npucc.ir.graph import Graph, Kernel, Port
from npucc.ir.manifest import Layer
from npucc.ir.tile import Buffer, Function, Launch, TileProgram
from npucc.ir.view import Value


@dataclass(frozen=True)
class Lower:
    """Turn scheduled kernels into functions over buffers. Equal kernels share one function."""

    name: ClassVar[str] = "lower"

    def run(self, graph: Graph, context: Context) -> TileProgram:
        homes = _homes(graph)
        functions: dict[Kernel, Function] = {}
        launches = []
        names_used: Counter[str] = Counter()
        for kernel in graph.kernels:
            if kernel.schedule is None:
                raise Error(f"{kernel.location} has no schedule. Run the pass 'schedule' first.")
            shared, names = anonymous(kernel)
            values = (*kernel.operands, *kernel.results)
            if shared not in functions:
                functions[shared] = Function(
                    name="_".join([*kernel.location.operators[:1], "kernel", str(len(functions))]),
                    parameters=tuple(names[value].name for value in values),
                    body=emit_kernel(shared, kernel.schedule, context.config.cores),
                )
            arguments = tuple(homes.get(value, value).name for value in values)
            launches.append(Launch(functions[shared].name, arguments, _layer(kernel, names_used)))
        stored = [*graph.constants, *(port.view.value for port in graph.inputs)]
        stored += [value for kernel in graph.kernels for value in kernel.results]
        return TileProgram(
            inputs=graph.inputs,
            outputs=tuple(_at_home(port, homes) for port in graph.outputs),
            constants=graph.constants,
            buffers=tuple(Buffer(value) for value in stored if value not in homes),
            functions=tuple(functions.values()),
            launches=tuple(launches),
        )


def _homes(graph: Graph) -> dict[Value, Value]:
    """For each value that is updated in place, the input or last value of its chain of updates."""
    homes = graph.updates
    for op in reversed(list(graph.ops())):
        if op.init:
            homes[op.init] = homes.get(op.result, op.result)
    return {value: home for value, home in homes.items() if value != home}


def _at_home(port: Port, homes: Mapping[Value, Value]) -> Port:
    value = port.view.value
    return replace(port, view=replace(port.view, value=homes.get(value, value)))


def _layer(kernel: Kernel, names_used: Counter[str]) -> Layer:
    location = kernel.location
    name = location.module or location.operator or "kernel"
    names_used[name] += 1
    return Layer(
        name=name if names_used[name] == 1 else f"{name}#{names_used[name]}",
        operators=tuple({name: None for op in kernel.stages for name in op.location.operators}),
        source=location.source,
        schedule=str(kernel.schedule),
    )
