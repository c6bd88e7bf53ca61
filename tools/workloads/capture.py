"""From a PyTorch model to a workload."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from npucc import progress
from npucc.compiler.codegen.link import Metadata
from npucc.compiler.frontend.export import export
from npucc.compiler.frontend.importer import Imported, import_program
from npucc.compiler.frontend.tensors import to_array
from npucc.compiler.frontend.user_code import named_tensors, tensors_of
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.ir.isa import MAX_ARGUMENT
from npucc.ir.manifest import TENSOR_AXIS, Mesh, MeshAxis, Shard, Work
from npucc.tools.checking.reference import ModuleReference, StackedReference
from npucc.tools.run.options import ModelOptions, Options
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.system import data_ranks, degrees_for
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.batches import (
    batch_size,
    batches_of_ranks,
    micro_batches_of,
    whole_inputs,
)
from npucc.tools.workloads.dynamic import size_names, with_dynamic_axes
from npucc.tools.workloads.formats import rules_of, with_formats
from npucc.tools.workloads.layout import with_layout
from npucc.tools.workloads.llm.capacity import require_fits
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.paging import Paging
from npucc.tools.workloads.precision import with_dtype
from npucc.tools.workloads.request import Model
from npucc.tools.workloads.training.reference import StepReference
from npucc.tools.workloads.training.step import TrainingStep
from npucc.tools.workloads.training.tracing import import_step, trace_step
from npucc.tools.workloads.warned import keeps_warnings

Rebuild = Callable[[int], Model]  # builds the model again, with that seed
_HEAD_AXIS = 1  # of a language model's cache


@keeps_warnings
def build_and_capture(
    spec: str, options: Options, chip: Config | None, paging: Paging | None = None
) -> Workload:
    """Build the model that `spec` names, and capture it. It has no layout or formats yet."""
    chips = 1 if options.train else degrees_for(options)["tp"]

    def built(seed: int) -> Model:
        with progress.task("Building the model"):
            given: dict[str, Any] = options.of(ModelOptions) | {"seed": seed}
            given |= {"chips": chips, "train": options.train, "paging": paging}
            given |= {"prefers_step": options.prefers_step, "has_layout": bool(options.parallel)}
            return load_model(spec, **given)

    model = built(options.seed)
    if chip and isinstance(model.module, LanguageStep) and not options.parallel:
        require_fits(model.module, chips, chip, spec, [*model.formats, *rules_of(options)])
    return _unquantized(model, spec, options, built)


def capture(model: Model, name: str, options: Options, rebuild: Rebuild | None = None) -> Workload:
    """Capture a model's forward pass, or its training step if the options say so."""
    return with_formats(with_layout(_unquantized(model, name, options, rebuild)))


@keeps_warnings
def _unquantized(model: Model, name: str, options: Options, rebuild: Rebuild | None) -> Workload:
    has_values = not any(t.is_meta for t in tensors_of((model.module, model.inputs, model.kwargs)))
    options = replace(options, weights=options.weights and has_values, **model.options)
    if model.dynamic_shapes is not None and options.train:
        raise Error("Dynamic axes are for a forward pass. Give fixed shapes.")
    if options.train and not options.dynamic:
        return _with_skew(_training_step(model, name, options, rebuild))
    return _with_skew(_forward_pass(model, name, options, rebuild))


def _with_skew(workload: Workload) -> Workload:
    """Let the drawn routing of experts favour some of them, if the options say so."""
    graph, skew = workload.graph, workload.options.routing_skew
    if skew is None:
        return workload
    assert isinstance(graph, Graph)
    bounds = (bound for op in graph.ops() for bound in op.bounds if bound.live_entries)
    routed = {bound.table.value.name for bound in bounds if bound.table}
    if workload.options.weights or not routed:
        raise Error(
            "--routing-skew is for a mixture of experts without weights, whose routing is drawn. "
            + ("Add --no-weights." if routed else "Leave it out.")
        )
    draws = (d.model_copy(update={"skew": skew}) if d.name in routed else d for d in graph.draws)
    return replace(workload, graph=replace(graph, draws=tuple(draws)))


def _forward_pass(model: Model, name: str, options: Options, rebuild: Rebuild | None) -> Workload:
    is_step = isinstance(model.module, LanguageStep)
    if (options.chips or options.topology) and not (is_step or options.parallel):
        raise Error(
            "Several chips share a model's work in training, and in a language model's prefill or "
            "decode. Add --train or --phase, or give a layout with --parallel."
        )
    whole = with_dynamic_axes(with_dtype(model, options.dtype), name, options)
    parts = partial(micro_batches_of, count=options.micro_batches or 1)
    reseeded = rebuild and (lambda seed: with_dtype(rebuild(seed), options.dtype))
    batches, model = cache(lambda: batches_of_ranks(whole, options, reseeded)), parts(whole)[-1]
    seconds: HostSeconds = {}
    with timed("export", seconds):
        module = model.parts.of(0) if model.parts else model.module
        exported = export(module, model.inputs, model.kwargs, model.dynamic_shapes)
    with timed("compile", seconds):
        names = size_names(model)
        imported = import_program(exported, model.argument, None, names, model.state)
        others = map(model.parts.of, range(1, model.parts.chips)) if model.parts else ()
        rank_graphs = [
            import_program(exported, model.argument, named_tensors(part), names, model.state).graph
            for part in (others if options.weights else ())
        ]

    metadata = _metadata(model, options, imported)
    if is_step and options.has_links:
        metadata = _tensor_parallel(metadata, model, imported)
    reference = ModuleReference(
        model.module, model.inputs, model.kwargs, exported.graph_module, imported
    )

    def last_calls() -> list[tuple[Any, Any]]:
        return [(last.inputs, last.kwargs) for *_, last in map(parts, batches())]

    return Workload(
        name,
        options,
        imported.graph,
        metadata,
        seconds,
        rank_graphs,
        reference=StackedReference(reference, last_calls) if data_ranks(options) > 1 else reference,
        draw_inputs=(lambda: whole_inputs(batches())) if options.has_links else None,
        output_spec=exported.call_spec.out_spec,
        own_formats=model.formats,
        checkpoint=model.checkpoint,
    )


def _tensor_parallel(metadata: Metadata, model: Model, imported: Imported) -> Metadata:
    """Say that each chip holds its own weights, and some heads of the cache."""
    if model.parts is None:
        return replace(metadata, mesh=Mesh(axes=(MeshAxis(name=TENSOR_AXIS, size=1),)))
    axis = MeshAxis(name=TENSOR_AXIS, size=model.parts.chips)
    heads = Shard(mesh_axis=axis.name, axis=_HEAD_AXIS, parts=model.parts.cache_parts)
    ports = (*imported.graph.inputs, *imported.graph.outputs)
    shardings = {port.name: (heads,) for port in ports if port.is_state or port.updates}
    return replace(metadata, mesh=Mesh(axes=(axis,), has_weights_by_rank=True), shardings=shardings)


def _training_step(model: Model, name: str, options: Options, rebuild: Rebuild | None) -> Workload:
    if options.phase:
        raise Error(f"{name} runs as prefill or decode, which cannot train. Leave --train out.")
    whole, options = TrainingStep.of(model, options), options.with_training_defaults()
    count = options.micro_batches or 1
    step = replace(whole, model=micro_batches_of(whole.model, count)[-1])
    reseeded = rebuild and (lambda seed: TrainingStep.of(rebuild(seed), options).model)
    seconds: HostSeconds = {}
    with timed("export", seconds), progress.task("Tracing the training step"):
        traced = trace_step(step)
    with timed("compile", seconds):
        imported, gradients = import_step(traced)
    batches = cache(lambda: batches_of_ranks(whole.model, options, reseeded))
    return Workload(
        name,
        options,
        imported.graph,
        _metadata(step.model, options, imported),
        seconds,
        gradients=gradients,
        reference=StepReference(step, batches, traced.module, imported, count),
        draw_inputs=(lambda: whole_inputs(batches())) if options.has_links else None,
    )


def _metadata(model: Model, options: Options, imported: Imported) -> Metadata:
    leaves = tree_leaves((model.inputs, dict(model.kwargs)))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    work: dict[str, Any] = {"batch": options.batch, "passes": options.accumulate or 1}
    if (count := options.micro_batches or 1) > 1:
        work["batch"] = count * (batch_size(model) or 1)
    work |= {"phase": options.phase, "context": options.context, "positions": options.positions}
    work["seq"] = model.inputs[0].shape[1] if options.phase else options.seq
    return Metadata(
        input_nesting=imported.input_nesting,
        output_nesting=imported.output_nesting,
        example_inputs=[to_array(tensor) for tensor in tensors] if options.weights else None,
        has_weights=options.weights,
        most_argument=options.context - work["seq"] if options.phase else MAX_ARGUMENT,
        work=Work.model_validate(work),
        casts_inputs=options.dtype is not None,
    )
