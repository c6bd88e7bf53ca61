"""What a model is at each point of its compilation."""

from contextlib import suppress

from npucc.compiler.context import Pass
from npucc.compiler.pipeline import IR
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.graph import Graph
from npucc.tools.run.workload import Workload

IMPORT = "import"  # stands for a pass, to name the program before the first one

Snapshot = tuple[str, IR | Binary]


class _FarEnough(Exception):
    """Ends a compilation whose later stages nobody asked for."""


def snapshots(
    workload: Workload, config: Config, stage: str | None, after: str | None
) -> list[Snapshot]:
    """Give the program after each pass, up to the pass `after` or else to the end of `stage`."""
    taken: list[Snapshot] = [(IMPORT, workload.graph)]
    if workload.verifier:
        workload.verifier.before(config)
    is_graph = isinstance(workload.graph, Graph)
    stage = stage or ("graph" if is_graph and after is None else "tile")
    if stage == "graph" and not is_graph:
        raise Error("A tile-level file has no graph stage. Use --stage tile or --stage isa.")

    def keep(each: Pass, program: IR) -> None:
        if stage == "graph" and not isinstance(program, Graph):
            raise _FarEnough
        taken.append((each.name, program))
        if each.name == after:
            raise _FarEnough

    with suppress(_FarEnough):
        if after != IMPORT:
            binary = workload.compile(config, keep).binary
            taken += [("link", binary)] if stage == "isa" else []
    if after not in (None, taken[-1][0]):
        ran = ", ".join(name for name, _ in taken)
        raise Error(f"The pass '{after}' does not run here. Use one of {ran}.")
    return taken
