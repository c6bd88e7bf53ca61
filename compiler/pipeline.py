"""The passes, in order."""

from npucc.compiler.codegen.link import Provenance, link
from npucc.compiler.context import Context, Pass
from npucc.compiler.graph_passes.bufferize import Bufferize
from npucc.compiler.graph_passes.dead_code import RemoveDeadCode
from npucc.compiler.graph_passes.fold_constants import FoldConstants
from npucc.compiler.graph_passes.fuse import Fuse
from npucc.compiler.graph_passes.schedule import ChooseSchedules
from npucc.compiler.tile_passes.allocate import AllocateDram, AllocateScratchpad
from npucc.compiler.tile_passes.lower import Lower
from npucc.compiler.tile_passes.synchronize import Synchronize
from npucc.configs.schema import Config
from npucc.ir.binary import Binary
from npucc.ir.graph import Graph
from npucc.ir.tile import TileProgram

PASSES: tuple[Pass, ...] = (
    FoldConstants(),
    RemoveDeadCode(),
    Fuse(),
    Bufferize(),
    ChooseSchedules(),
    Lower(),
    Synchronize(),
    AllocateScratchpad(),
    AllocateDram(),
)


def compile_graph(graph: Graph, config: Config, provenance: Provenance | None = None) -> Binary:
    context = Context(config)
    program: Graph | TileProgram = graph
    for each in PASSES:
        program = each.run(program, context)
    assert isinstance(program, TileProgram)
    return link(program, config, provenance or Provenance())
