"""Joins the compiler to what it cannot import: the simulator, for autotuning, and users' files."""

from functools import partial

from npucc import files, progress
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.job import Job
from npucc.compiler.codegen.link import Metadata
from npucc.compiler.context import Context, Pass
from npucc.compiler.gather_scatter import parse_rules
from npucc.compiler.graph_passes.schedule import ChooseSchedules
from npucc.compiler.mapping import mapping_text, read_mapping
from npucc.compiler.mimic.heuristics import with_heuristics
from npucc.compiler.mimic.switches import enabled_switches
from npucc.compiler.pipeline import IR, PassObserver, compile_graph
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.tools.run.options import CompileOptions
from npucc.tools.run.plugins.compiling import with_plugins
from npucc.tools.run.simulation import simulate
from npucc.tools.run.system import System


def context_for(config: Config, options: CompileOptions) -> Context:
    context = Context(
        config,
        enabled=enabled_switches(options.optimize, options.enable, options.disable, options.mimic),
        gather_scatter=parse_rules(options.gather_scatter),
        mapping=None if options.mapping is None else read_mapping(options.mapping),
        measure=partial(_measure, config) if options.autotune else None,
    )
    return with_plugins(with_heuristics(context), options.plugin)


def _measure(config: Config, graph: Graph) -> int:
    with progress.reporting(None):
        binary = compile_graph(graph, config, Metadata(has_weights=False))
        return simulate(System(config), [Job(Launch(binary))]).cycles


def mapping_saver(path: files.PathLike | None) -> PassObserver | None:
    """Give an observer that writes the schedules to `path` once they are chosen."""
    if path is None:
        return None
    is_saved = False

    def save(done: Pass, program: IR) -> None:
        nonlocal is_saved
        if isinstance(done, ChooseSchedules) and isinstance(program, Graph):
            files.write_text(path, mapping_text(program))
            is_saved = True
        elif not is_saved and not isinstance(program, Graph):
            raise Error("Tile-level IR has no schedules to save. Leave out --save-mapping.")

    return save
