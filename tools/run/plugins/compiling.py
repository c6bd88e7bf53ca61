"""Putting plugins' passes and units into a compilation, and their functions into its binary."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.offload import Offload
from npucc.compiler.pipeline import PASSES
from npucc.compiler.verify import verify
from npucc.errors import Error, suggestion
from npucc.ir import isa
from npucc.ir.binary import Binary
from npucc.ir.graph import Graph
from npucc.tools.run.plugins.extensions import Pass, Unit
from npucc.tools.run.plugins.loading import Plugin, defined, guarded, place_of


@dataclass(frozen=True)
class _UsersPass:
    name: str
    own: Pass

    def run(self, graph: Graph, context: Context) -> Graph:
        subject, place = f"The pass '{self.name}'", place_of(self.own.run)
        made = guarded(subject, self.own.run)(graph, context.config.to_dict())
        if not isinstance(made, Graph):
            raise Error(f"{subject} at {place} gives {type(made).__name__}. Return the graph.")
        try:
            verify(made, context.config, f"<after {self.name}>")
        except Exception as error:  # its records may hold anything
            raise Error(f"{subject} at {place} makes an ill-formed graph: {error}") from error
        return made


def with_plugins(context: Context, plugins: Iterable[Plugin]) -> Context:
    if not (plugins := tuple(plugins)):
        return context
    pipeline = context.pipeline or PASSES
    for unit in reversed(defined(plugins, Unit)):
        pipeline = pipeline.insert_after("reorder", _offload(unit))
    for own in defined(plugins, Pass):
        names = [each.name for each in pipeline]
        if own.before not in (places := names[: names.index("bufferize") + 1]):
            raise Error(
                f"The pass '{own.name}' cannot run before {own.before!r}."
                f"{suggestion(str(own.before), places)} Use one of {', '.join(places)}."
            )
        pipeline = pipeline.insert_before(own.before, _UsersPass(own.name, own))  # type: ignore[arg-type]
    return replace(context, pipeline=pipeline)


def _offload(unit: Unit) -> Offload:
    costs = unit.rate * 1e3, unit.latency_cycles, unit.joules * 1e18, unit.area_mm2 * 1e6
    takes = guarded(f"The unit '{unit.name}'", unit.when or (lambda *_: True))
    described = isa.Unit(unit.name, *map(round, costs))
    return Offload(described, tuple(unit.operators), unit.place == "dram", takes)


def with_units(binary: Binary, plugins: Iterable[Plugin]) -> Binary:
    """Give a binary the functions that executing its units takes."""
    units = defined(plugins, Unit)
    functions = {each.name: guarded(f"the unit '{each.name}'", each.function) for each in units}
    return replace(binary, unit_functions=functions) if functions else binary
