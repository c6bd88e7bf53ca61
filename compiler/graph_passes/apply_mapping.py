from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.keep_on_chip import scheduled_bytes
from npucc.compiler.mapping import LayerMapping, schedule_of
from npucc.compiler.scheduling.legality import schedule_faults
from npucc.errors import Error, suggestion
from npucc.ir.graph import Graph, Kernel


@dataclass(frozen=True)
class ApplyMapping:
    """Give the layers that a mapping file names the schedules that it gives."""

    name: ClassVar[str] = "apply-mapping"

    def run(self, graph: Graph, context: Context) -> Graph:
        if context.mapping is None:
            return graph
        kernels, path = (
            dict(zip(graph.layer_names(), graph.kernels, strict=True)),
            context.mapping.path,
        )
        seen: set[str] = set()
        for entry in context.mapping.layers:
            if entry.name not in kernels:
                hint = suggestion(entry.name, kernels)
                raise Error(
                    f"{path}: the model has no layer '{entry.name}'.{hint} "
                    "--save-mapping FILE lists the layers for these options."
                )
            if entry.name in seen:
                raise Error(f"{path}: layer '{entry.name}' is given twice. Keep one.")
            seen.add(entry.name)
            try:
                kernels[entry.name] = _mapped(entry, kernels[entry.name], graph, context)
            except Error as error:
                end = "" if str(error).endswith("?") else "."
                raise Error(f"{path}: layer '{entry.name}': {error}{end}") from error
        return replace(graph, kernels=tuple(kernels.values()))


def _mapped(entry: LayerMapping, kernel: Kernel, graph: Graph, context: Context) -> Kernel:
    config, schedule = context.config, schedule_of(entry, kernel)
    for fault in schedule_faults(kernel, schedule, config, graph.constants):
        raise Error(fault)
    kernel = replace(kernel, schedule=schedule)
    if (needed_bytes := scheduled_bytes(kernel, config)) > config.scratchpad.size_bytes:
        raise Error(
            f"its tiles need {needed_bytes:,} bytes of scratchpad and "
            f"{config.scratchpad.size_bytes:,} are available. Use smaller tiles or a lower depth, "
            "or retain less"
        )
    return kernel
