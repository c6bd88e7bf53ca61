"""The passes, in order."""

from collections.abc import Callable, Iterable, Sequence

from npucc.compiler.codegen.link import Metadata, link
from npucc.compiler.context import Context, Pass, Pipeline
from npucc.compiler.graph_passes.apply_mapping import ApplyMapping
from npucc.compiler.graph_passes.bufferize import Bufferize
from npucc.compiler.graph_passes.choose_indexing import ChooseIndexing
from npucc.compiler.graph_passes.dead_code import RemoveDeadCode
from npucc.compiler.graph_passes.filters import LayOutFilters
from npucc.compiler.graph_passes.fold_constants import FoldConstants
from npucc.compiler.graph_passes.fuse import Fuse
from npucc.compiler.graph_passes.interleave import Interleave
from npucc.compiler.graph_passes.keep_on_chip import KeepOnChip
from npucc.compiler.graph_passes.match_array import MatchTypes, SkipZeros
from npucc.compiler.graph_passes.recompute import Recompute
from npucc.compiler.graph_passes.rematerialize import Rematerialize
from npucc.compiler.graph_passes.reorder import Reorder
from npucc.compiler.graph_passes.schedule import ChooseSchedules
from npucc.compiler.graph_passes.split_products import SplitProducts
from npucc.compiler.graph_passes.split_reductions import SplitReductions
from npucc.compiler.tile_passes.allocate import AllocateDram, AllocateScratchpad
from npucc.compiler.tile_passes.lower import Lower
from npucc.compiler.tile_passes.synchronize import Synchronize
from npucc.compiler.verify import verify
from npucc.configs.schema import Config
from npucc.garbage import without_garbage_collection
from npucc.ir.binary import Binary
from npucc.ir.graph import Graph
from npucc.ir.tile import TileProgram

PASSES = Pipeline(
    (
        Reorder(),
        ChooseIndexing(),
        Interleave(),
        Rematerialize(),
        Recompute(),
        MatchTypes(),
        LayOutFilters(),
        SplitProducts(),
        FoldConstants(),
        SkipZeros(),
        RemoveDeadCode(),
        Fuse(),
        SplitReductions(),
        Bufferize(),
        ApplyMapping(),
        KeepOnChip(),
        ChooseSchedules(),
        Lower(),
        Synchronize(),
        AllocateScratchpad(),
        AllocateDram(),
    )
)


# The test suite turns this on, so that a pass which breaks the IR is named at once.
verifies_every_pass = False

IR = Graph | TileProgram
PassObserver = Callable[[Pass, IR], None]


def run_passes(
    program: IR,
    passes: Iterable[Pass],
    target: Context | Config,
    observe: PassObserver | None = None,
) -> IR:
    """Run `passes` in order, but for those switched off, showing `observe` what each one makes."""
    context = _context(target)
    config = context.config
    if verifies_every_pass:
        verify(program, config, "<before the passes>")
    for each in passes:
        if hasattr(each, "switches") and context.enabled.isdisjoint(each.switches):
            continue
        program = each.run(program, context)
        if verifies_every_pass:
            verify(program, config, f"<after {each.name}>")
        if observe:
            observe(each, program)
    return program


def passes_left(program: IR, passes: Sequence[Pass] = PASSES) -> tuple[Pass, ...]:
    """Return those of `passes` that `program` has still to go through.

    A graph whose kernels all have schedules is decided, and is not optimised again.
    """
    lowering = next(number for number, each in enumerate(passes) if isinstance(each, Lower))
    if isinstance(program, TileProgram):
        return tuple(passes[lowering + 1 :])
    if program.kernels and all(kernel.schedule for kernel in program.kernels):
        return (Bufferize(), ApplyMapping(), ChooseSchedules(), *passes[lowering:])
    return tuple(passes)


def _context(target: Context | Config) -> Context:
    return (target if isinstance(target, Context) else Context(target)).on_main_cores()


@without_garbage_collection()
def compile_graph(
    graph: IR,
    target: Context | Config,
    metadata: Metadata | None = None,
    observe: PassObserver | None = None,
) -> Binary:
    """Compile from either level, at any point between two passes."""
    context = _context(target)
    program = run_passes(graph, passes_left(graph, context.pipeline or PASSES), context, observe)
    assert isinstance(program, TileProgram)
    return link(program, context.chip, metadata or Metadata())
