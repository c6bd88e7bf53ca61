"""From a model to a graph, once; and from there to a program for any number of chips."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from npucc import progress
from npucc.compiler.codegen.link import Provenance
from npucc.compiler.context import Pass
from npucc.compiler.frontend.buckets import with_averaging
from npucc.compiler.frontend.export import export, runnable
from npucc.compiler.frontend.importer import Imported, import_program
from npucc.compiler.frontend.tensors import to_array
from npucc.compiler.frontend.user_code import named_tensors, tensors_of
from npucc.compiler.pipeline import Observer, compile_graph
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.ir.manifest import Origin
from npucc.ir.view import View
from npucc.tools.checking.compare import Check, Fault
from npucc.tools.checking.faults.search import Search
from npucc.tools.checking.outputs import check_outputs
from npucc.tools.run.compilation import context_for
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.run.replicas import program_of
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.workloads.ir_text.capture import TextCapture, capture_text, is_ir_file
from npucc.tools.workloads.llm.capacity import require_fits
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.precision import (
    export_int8,
    int8_activations,
    refuse_unquantized,
    with_dtype,
)
from npucc.tools.workloads.request import Model
from npucc.tools.workloads.training.batches import batches_of_ranks, stacked_inputs
from npucc.tools.workloads.training.reference import check_step
from npucc.tools.workloads.training.step import TrainingStep
from npucc.tools.workloads.training.tracing import import_step, trace_step


@dataclass(frozen=True, repr=False)
class Capture:
    model: Model  # as it was exported, so in the dtype asked for
    graph: Graph
    provenance: Provenance
    output_spec: Any  # torch's own account of how the outputs nest
    host_seconds: HostSeconds
    options: Options
    exported: ExportedProgram | None = None
    views: Mapping[str, View] = field(default_factory=dict)  # of the exported graph's nodes
    step: TrainingStep | None = None  # if it trains
    # By parameter, as they become ready: the whole, dense values from which alone it is updated.
    gradients: Mapping[str, View] = field(default_factory=dict)
    reseeded: Callable[[int], Model] | None = None  # builds the model again, with that seed
    other_parts: Sequence[Graph] = ()  # `graph` with the weights and state of each further chip

    @cached_property
    def example_inputs(self) -> Sequence[np.ndarray] | None:
        """What `check` expects the program to have run on. None if there are no values."""
        example = self.provenance.example_inputs
        if example is None or not self.step or len(self._batches) == 1:
            return example
        return stacked_inputs(self._batches)

    @cached_property
    def _batches(self) -> list[Model]:
        return batches_of_ranks(self.model, self.options, self.reseeded)

    def replicated(self, **cluster: Any) -> "Capture":
        """This step of one chip, with its gradients averaged over the chips of these options."""
        tuned = self.tuned(**cluster)
        graph = with_averaging(self.graph, self.gradients, tuned.options.bucket_size)
        return replace(tuned, graph=graph)

    def tuned(self, **changes: Any) -> "Capture":
        """The same graph under other optimisation options."""
        options, origin = replace(self.options, **changes), self.provenance.origin
        recorded = origin.options | {name: options.to_dict()[name] for name in changes}
        origin = origin.model_copy(update={"options": recorded})
        return replace(self, options=options, provenance=replace(self.provenance, origin=origin))

    def compile(
        self, config: Config, observe: Observer | None = None, choices: dict[Any, Any] | None = None
    ) -> Program:
        """Compilations that share `choices` search each layer's schedule only once."""
        context = context_for(config, self.options)
        context = context if choices is None else replace(context, choices=choices)
        seconds = dict(self.host_seconds)
        with timed("compile", seconds), progress.task("Compiling"):
            binary = compile_graph(self.graph, context, self.provenance, observe)
            for graph in self.other_parts:
                binary = binary.with_part(compile_graph(graph, context, self.provenance))
        return program_of(binary, seconds, self.output_spec, int8_activations(self.graph))

    def check(
        self, outputs: Sequence[np.ndarray], watched: Mapping[str, np.ndarray] | None = None
    ) -> Check:
        """Judge what a program made of the example inputs."""
        if self.step:
            return check_step(self.step, self.graph, outputs, self._batches)
        model, inputs = self.model, enumerate(self.graph.inputs)
        places = {port.name: port.name if port.is_state else n for n, port in inputs}
        updated = {port.name: places[port.updates] for port in self.graph.outputs if port.updates}
        return check_outputs(model.module, model.inputs, outputs, model.kwargs, watched, updated)

    def locate_fault(self, program: Program, failed: Check) -> Fault | None:
        """Find where `program` goes wrong on the example inputs, by compiling it again."""
        inputs = self.provenance.example_inputs
        if self.exported is None or inputs is None or self.other_parts:
            return None
        graphs: list[tuple[str, Graph]] = []

        def keep(each: Pass, result: object) -> None:
            if isinstance(result, Graph):
                graphs.append((each.name, result))

        with progress.task("Locating the fault"):
            self.compile(program.binary.config, keep)
            search = Search(self.exported, self.views, self.graph, inputs, failed)
            return search.run(graphs, program.binary, self.check)


def capture_named(
    spec: str, options: Options, config: Config | None = None
) -> Capture | TextCapture:
    """Capture MODEL, as the command line takes it. A language model must fit a given `config`."""
    if is_ir_file(spec):
        return capture_text(spec, options)
    chips = 1 if options.train else options.with_cluster_defaults().chips or 1

    def built(seed: int) -> Model:
        with progress.task("Building the model"):
            return load_model(
                spec,
                batch=options.batch,
                seq=options.seq,
                seed=seed,
                weights=options.weights,
                dtype=options.dtype,
                phase=options.phase,
                context=options.context,
                weight_dtype=options.weight_dtype,
                chips=chips,
            )

    model = built(options.seed)
    if config and isinstance(model.module, LanguageStep):
        require_fits(model.module, chips, config, spec)
    return replace(capture(model, spec, options), reseeded=built)


def capture(model: Model, name: str, options: Options) -> Capture:
    if options.train and "phase" in model.options:
        raise Error(f"{name} runs as prefill or decode, which cannot train. Leave --train out.")
    has_values = not any(t.is_meta for t in tensors_of((model.module, model.inputs, model.kwargs)))
    options = replace(options, weights=options.weights and has_values).with_cluster_defaults()
    if options.has_cluster and not options.train and "phase" not in model.options:
        raise Error(
            "Several chips share a model's work in training, and in a language model's prefill or "
            "decode. Add --train or --phase."
        )
    if options.train:
        step = _capture_step(
            TrainingStep.of(model, options), name, options.with_training_defaults()
        )
        return step.replicated() if options.has_cluster else step
    model = with_dtype(model, options.dtype)
    seconds: HostSeconds = {}
    is_int8 = options.dtype == "int8"
    with timed("export", seconds):
        if is_int8:
            exported = export_int8(model, options.weights)
        else:
            module = model.parts.of(0) if model.parts else model.module
            exported = export(module, model.inputs, model.kwargs)
    with timed("compile", seconds):
        imported = import_program(exported, model.argument)
        others = map(model.parts.of, range(1, model.parts.chips)) if model.parts else ()
        other_parts = [
            import_program(exported, model.argument, named_tensors(part)).graph
            for part in (others if options.weights else ())
        ]
    if is_int8:
        refuse_unquantized(imported.graph)
        if options.weights:
            model = replace(model, module=runnable(exported))
    provenance = _provenance(model, name, options, imported)
    spec = exported.call_spec.out_spec
    first = Capture(
        model, imported.graph, provenance, spec, seconds, options, exported, imported.views
    )
    return replace(first, other_parts=other_parts)


def _capture_step(step: TrainingStep, name: str, options: Options) -> Capture:
    seconds: HostSeconds = {}
    with timed("export", seconds), progress.task("Tracing the training step"):
        traced = trace_step(step)
    with timed("compile", seconds):
        imported, gradients = import_step(traced)
    provenance = _provenance(step.model, name, options, imported)
    return Capture(
        step.model,
        imported.graph,
        provenance,
        None,
        seconds,
        options,
        step=step,
        gradients=gradients,
    )


def _provenance(model: Model, name: str, options: Options, imported: Imported) -> Provenance:
    leaves = tree_leaves((model.inputs, dict(model.kwargs)))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return Provenance(
        origin=Origin(
            model=name, options=options.to_dict() | dict(model.options), seed=options.seed
        ),
        input_nesting=imported.input_nesting,
        output_nesting=imported.output_nesting,
        example_inputs=[to_array(tensor) for tensor in tensors] if options.weights else None,
        has_weights=options.weights,
        state_parts=model.parts.cache_parts if model.parts else 0,
    )
