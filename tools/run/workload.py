"""What is to be compiled, and the one call that compiles it. None of this needs torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from npucc import progress
from npucc.compiler import pipeline
from npucc.compiler.codegen.link import Metadata
from npucc.compiler.formats.choice import Checkpoint, Rule
from npucc.compiler.graph_passes.reorder import reordered
from npucc.compiler.optimizations import Optimization
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary, DoesNotFit, check_fits_dram
from npucc.ir.graph import Graph
from npucc.ir.manifest import Origin
from npucc.ir.tile import TileProgram
from npucc.ir.view import View
from npucc.tools.checking.value_check import ValueCheck
from npucc.tools.run.cache.searches import stored_searches
from npucc.tools.run.compilation import context_for
from npucc.tools.run.options import ModelOptions, Options
from npucc.tools.run.plugins.compiling import with_units
from npucc.tools.run.program import Program
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.system import System

if TYPE_CHECKING:
    from npucc.tools.checking.reference import Reference


class Verifier(Protocol):
    """Checks IR that a user wrote, which unlike captured IR may be ill-formed at any stage."""

    def before(self, chip: Config) -> None: ...

    def after_pass(self, name: str, program: Graph | TileProgram, chip: Config) -> None: ...

    def after(self, binary: Binary) -> None: ...


@dataclass(frozen=True, repr=False)
class Workload:
    """A model as IR, ready to be compiled for any chip.

    Inference, a training step and a language model's step differ only in how this is made.
    """

    name: str  # MODEL, as the user gave it
    options: Options  # with the model's own defaults filled in
    graph: Graph | TileProgram
    metadata: Metadata
    host_seconds: HostSeconds = field(default_factory=dict)
    rank_graphs: Sequence[Graph] = ()  # `graph` with the weights and state of each further chip
    # By parameter, as they become ready: the whole, dense values from which alone it is updated.
    gradients: Mapping[str, View] = field(default_factory=dict)
    reference: "Reference | None" = None  # without one, the graph is taken to be right
    draw_inputs: Callable[[], Sequence[np.ndarray]] | None = (
        None  # if chips or micro-batches have their own
    )
    output_spec: Any = None  # torch's own account of how the outputs nest
    verifier: Verifier | None = None
    digest: str = ""  # of its graph and metadata, if the cache holds it
    own_formats: Sequence[Rule] = ()  # that the model came with
    checkpoint: Checkpoint = field(default_factory=dict)  # its weights' codes, if it came with any
    unquantized: Sequence[Graph] = ()  # each chip's graph as it was captured, if it has formats now

    advise: Callable[[Config], str] | None = None  # names a layout that such chips could hold

    @cached_property
    def example_inputs(self) -> Sequence[np.ndarray] | None:
        """The whole inputs that the reference expects. None if there are no values."""
        of_one_chip = self.metadata.example_inputs
        return self.draw_inputs() if self.draw_inputs and of_one_chip is not None else of_one_chip

    def tuned(self, **changes: Any) -> "Workload":
        """Give the same graph under other options, of those that do not change it."""
        return replace(self, options=replace(self.options, **changes))

    def compile(
        self,
        chip: Config,
        observe: pipeline.PassObserver | None = None,
        choices: dict[Any, Any] | None = None,
    ) -> Program:
        """Compile for a system of such chips, showing `observe` what each pass makes.

        Compilations that share `choices` search each layer's schedule only once.
        """
        try:
            return self._compile(chip, observe, {} if choices is None else choices)
        except DoesNotFit as error:
            if not self.advise:
                raise
            raise Error(
                f"{self.name} needs {error.needed_bytes:,} bytes of DRAM on a chip, and "
                f"'{chip.name}' has {chip.dram.capacity_bytes:,}. {self.advise(chip)}"
            ) from None

    def _compile(
        self, chip: Config, observe: pipeline.PassObserver | None, choices: dict[Any, Any]
    ) -> Program:
        verifier = self.verifier
        metadata, seconds = self._metadata_on(System.of(chip, self.options)), {**self.host_seconds}
        label = self.name, self.options.of(ModelOptions), self.options.train
        searches = (
            stored_searches(label, chip, choices) if self.options.cache else nullcontext(choices)
        )

        def after_pass(done: pipeline.Pass, program: Graph | TileProgram) -> None:
            if verifier:
                verifier.after_pass(done.name, program, chip)
            if observe:
                observe(done, program)

        with timed("compile", seconds), progress.task("Compiling"), searches as choices:
            context = replace(context_for(chip, self.options), choices=choices)
            if verifier:
                verifier.before(chip)
            binary = pipeline.compile_graph(self.graph, context, metadata, after_pass)
            check_fits_dram(binary.chip_dram_bytes, chip)
            first = binary
            for graph in self.rank_graphs:
                if graph.constants == self.graph.constants:  # only the state is another
                    state = {p.name: p.initial().copy() for p in graph.inputs if p.initial}
                    binary = binary.with_rank(replace(first, initial_state=state))
                else:
                    binary = binary.with_rank(pipeline.compile_graph(graph, context, metadata))
        if verifier:
            verifier.after(binary)
        return Program(with_units(binary, self.options.plugin), seconds, self.output_spec)

    def value_check(self, program: Program) -> ValueCheck | None:
        """Prepare the check of a program's first run on the example inputs.

        There is none without values, or for tile IR, where only the program says what they are.
        """
        inputs = self.example_inputs
        if inputs is None or not isinstance(self.graph, Graph):
            return None

        def passes() -> list[tuple[str, Graph]]:
            made: list[tuple[str, Any]] = []
            one_rank = replace(self, rank_graphs=())
            one_rank.compile(program.binary.config, lambda done, ir: made.append((done.name, ir)))
            return [(name, ir) for name, ir in made if isinstance(ir, Graph)]

        graphs = [self.graph, *self.rank_graphs]
        # Another order rounds in other places, so it is judged against PyTorch, as a lowering is.
        if Optimization.REORDER in context_for(program.binary.config, self.options).enabled:
            graphs = list(map(reordered, graphs))
        return ValueCheck(graphs, self.reference, program.binary, inputs, passes, self.unquantized)

    def _metadata_on(self, system: System) -> Metadata:
        recorded = self.options.to_dict() | system.to_options()
        named = system.named_topology
        links = {"topology": named and named.to_dict(), "algorithm": system.algorithm}
        return replace(
            self.metadata,
            origin=Origin(model=self.name, options=recorded, seed=self.options.seed),
            mesh=self.metadata.mesh.model_copy(update=links),
        )
