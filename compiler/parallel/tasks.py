"""Dividing a graph into the tasks of a pipeline, each of which one stage runs as a whole."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

import numpy as np

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.parallel.blocks import block_finder
from npucc.compiler.parallel.cuts import weight_sources
from npucc.errors import Error
from npucc.ir.graph import Generic, Graph, Kernel, Location, Port
from npucc.ir.manifest import Pipeline, Step
from npucc.ir.view import Value, View

_LOSS = "step.loss"


def with_tasks(graph: Graph, pipeline: Pipeline) -> Graph:
    """Give each op its task, and put the ops in that order. The blocks are dealt out evenly."""
    count = pipeline.chunks
    blocks, block_of = block_finder(graph, count)
    if count > max(len(blocks), 1):
        raise Error(
            f"The model has {len(blocks)} blocks with products, too few for {count} parts of a "
            "pipeline. Use a smaller pp or --interleave."
        )
    chunk_of = {name: number * count // len(blocks) for number, name in enumerate(blocks)}
    ops, updates = list(graph.ops()), graph.updates
    changed = {
        updates[op.result] for op in ops if op.result in updates and op.location.phase != "update"
    }
    leaves = {*graph.constants, *(port.view.value for port in graph.inputs if port.is_state)}
    weights, chunks = weight_sources(ops, leaves - changed), dict[Value, int]()
    tasks: dict[Value, int] = {}
    chunk = 0
    for op in (op for op in ops if op.location.phase != "update"):
        is_backward = op.location.phase == "backward"
        chunk = (min if is_backward else max)(chunk, chunk_of.get(block_of(op) or "", chunk))
        step = (
            Step.PREPARE if op.result in weights else Step.BACKWARD if is_backward else Step.FORWARD
        )
        tasks[op.result] = pipeline.task(step, chunk)
        for value in (*op.reads(), op.result):
            chunks.setdefault(value, chunk)
    tasks |= _update_tasks([op for op in ops if op.location.phase == "update"], chunks, pipeline)
    for op in ops:  # a cast of a cast stays with the first, which may lie on a later stage
        tasks[op.result] = max(tasks.get(value, 0) for value in (*op.reads(), op.result))
    ops = [op.renamed({}, replace(op.location, task=tasks[op.result])) for op in ops]
    if pipeline.micro_batches > 1:
        ops = _with_state_read_once(graph, ops, changed)
    return _in_order(graph, ops)


def _update_tasks(
    ops: list[Generic], chunks: dict[Value, int], pipeline: Pipeline
) -> dict[Value, int]:
    """Update each parameter where it lies. What concerns all, such as a norm, comes between."""
    tasks, is_needed = {}, set[Value]()
    by_parameter: dict[str, int] = {}
    for op in ops:
        for value in (v for v in op.reads() if v in chunks and v.size > 1):
            by_parameter.setdefault(op.location.module, chunks[value])
    for op in reversed(ops):
        is_shared = op.location.module == "optimizer"
        if is_shared or op.result in is_needed:
            is_needed.update(op.reads())
        step = Step.REDUCE if op.result in is_needed else Step.UPDATE
        own = pipeline.task(step, by_parameter.get(op.location.module, 0))
        tasks[op.result] = pipeline.task(Step.SHARE, 0) if is_shared else own
    return tasks


def _with_state_read_once(graph: Graph, ops: list[Generic], changed: set[Value]) -> list[Generic]:
    """Let a micro-batch copy and change state in one task, since others overtake its later ones."""
    b, updates = Builder.after(graph), graph.updates
    firsts = {
        v: op.location for op in sorted(ops, key=lambda x: -x.location.task) for v in op.reads()
    }
    copies: dict[Value, Value] = {}
    for op in ops:
        for value in (v for v in op.reads() if v in changed and v not in copies):
            b.location, b.name_stem = firsts[value], f"{value.name}.before"
            copies[value] = b.copy(View.of(value)).value
        if (old := updates.get(op.result)) in copies and {*op.reads()} == {old}:  # a counter
            op = op.renamed({}, firsts[old])
        b.ops.append(op.renamed(copies) if copies.keys() & {*op.reads()} else op)
    return b.ops


def with_accumulation(
    graph: Graph, gradients: dict[str, Value], pipeline: Pipeline, averaged: Container[str]
) -> Graph:
    """Add each micro-batch's share of the gradients and the loss to state.

    The update begins with a copy of those gradients that chips have still to average.
    """
    b, names = Builder.after(graph), {value: name for name, value in gradients.items()}
    inputs, outputs, means = list(graph.inputs), list(graph.outputs), dict[Value, Value]()
    updating = (op for op in reversed(list(graph.ops())) if op.location.phase == "update")
    readers = {value: op.location for op in updating for value in op.reads() if value in names}
    names[loss := outputs[0].view.value] = _LOSS
    readers[loss] = Location(_LOSS, "mean", phase="update", task=pipeline.task(Step.SHARE, 0))
    for op in graph.ops():
        b.ops.append(op.renamed(means) if op.location.phase == "update" else op)
        if (name := names.get(value := op.result)) is None:
            continue
        b.location, b.name_stem = op.location, pipeline.SUMS + name
        before = b.new(value.shape, value.dtype)
        total = b.pointwise(
            lambda a, g: a + g * (1 / pipeline.micro_batches),
            before,
            View.of(value),
            dtype=value.dtype,
        )
        zeros = partial(np.zeros, value.shape, value.dtype.numpy)
        inputs.append(Port(b.name_stem, before, is_state=True, initial=zeros))
        outputs.append(Port(f"{b.name_stem}.new", total, updates=b.name_stem))
        b.location, b.name_stem = readers[value], f"{name}.grad"
        means[value] = (b.copy(total) if name == _LOSS or name in averaged else total).value
    gradients.update({name: means[value] for name, value in gradients.items()})
    outputs[0] = replace(outputs[0], view=replace(outputs[0].view, value=means[loss]))
    return _in_order(replace(graph, inputs=tuple(inputs), outputs=tuple(outputs)), b.ops)


def _in_order(graph: Graph, ops: list[Generic]) -> Graph:
    return replace(
        graph, kernels=tuple(map(Kernel.of, sorted(ops, key=lambda op: op.location.task)))
    )
