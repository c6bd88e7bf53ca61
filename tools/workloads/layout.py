"""Giving a captured workload the layout that its options ask for. This needs no torch."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from npucc import progress
from npucc.compiler.frontend.sparse_updates import with_sparse_updates
from npucc.compiler.parallel.demands import Demands
from npucc.compiler.parallel.layout import Choices, LaidOut
from npucc.compiler.parallel.moves import POSITION
from npucc.configs.schema import Config
from npucc.configs.topology import MAX_CHIPS, chip_topology
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.ir.manifest import TENSOR_AXIS, Mesh, MeshAxis, Pipeline, Shard
from npucc.tools.run.layout_words import styles_of
from npucc.tools.run.options import Layout, Options
from npucc.tools.run.system import degrees_for
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.formats import with_formats
from npucc.tools.workloads.layouts import least_memory, meshes

RANDOM_SEED = (
    "random.seed"  # each batch's is one more than the last, so that its dropout is its own
)
_USUAL_CAPACITY = 1.25  # as in Fedus et al., "Switch Transformers", 2021


_MOST_TRIALS = 3  # layouts that are compiled to find one that fits


def with_layout(workload: Workload) -> Workload:
    """Lay the workload out. If it is too large for a chip, compiling it names another layout."""
    options, laid_out = workload.options, _laid_out(workload)
    if options.train and laid_out.graph is workload.graph and isinstance(workload.graph, Graph):
        laid_out = replace(laid_out, graph=with_sparse_updates(workload.graph))
    is_advised = (options.train or options.parallel) and isinstance(workload.graph, Graph)
    return replace(laid_out, advise=partial(_advice, workload)) if is_advised else laid_out


def _advice(workload: Workload, chip: Config) -> str:
    """Find a layout that fits, on as few chips as may be, and compile it to be sure."""
    options, graph, trials = workload.options, workload.graph, 0
    assert isinstance(graph, Graph)
    demands, count = Demands(graph, workload.gradients, chip), options.micro_batches or 1
    metadata, own = replace(workload.metadata, has_weights=False), degrees_for(options)
    kept: dict[str, Any] = {
        "chips": None,
        "topology": None,
        "algorithm": None,
        "interleave": None,
        "tp_plan": (),
        "expert_capacity": None,
    }
    plain = replace(
        options, **kept, keep=(), offload=(), recompute=None, weights=False, accumulate=None
    )
    chips, is_split = prod(own.values()), bool(workload.metadata.mesh.axes)
    while chips <= MAX_CHIPS and trials < _MOST_TRIALS:
        topology = chip_topology(chip, chips)
        found = [
            least_memory(demands, degrees, [count], (count, 1), chip, topology, plain)
            for degrees in meshes(demands, chips // (own["tp"] if is_split else 1), options.train)
            if degrees["tp"] == 1 or not is_split
        ]
        fitting = [
            x for x in found if x.memory_bytes <= chip.dram.capacity_bytes * (1 - trials / 8)
        ]
        if not fitting:
            chips *= 2
            continue
        best, trials = (
            max(fitting, key=lambda x: x.samples / max(x.guess_seconds, 1e-12)),
            trials + 1,
        )
        if is_split:
            degrees = {**best.division.degrees, "tp": own["tp"]}
            best = replace(best, division=replace(best.division, degrees=degrees))
        with suppress(Error):
            changed = replace(
                workload, options=replace(plain, **best.options), metadata=metadata, rank_graphs=()
            )
            with_formats(_laid_out(changed)).compile(chip)
            return f"It fits on {chips:,} chip(s) with {best.flags}; npucc plan lists others."
    return "Use a smaller --batch or --seq, more --micro-batches, or a larger dram.capacity."


def _laid_out(workload: Workload) -> Workload:
    options, graph, metadata = workload.options, workload.graph, workload.metadata
    is_split = bool(metadata.mesh.axes)
    is_settled = is_split and not (options.parallel or options.micro_batches)
    if is_settled or not (options.has_links or options.recompute):
        return workload
    assert isinstance(graph, Graph)
    mesh = mesh_of(options) if options.has_links else Mesh()
    _refuse_unfit(workload, graph, mesh)
    choices = Choices(
        *(options.recompute or "none", options.keep, options.offload, options.sequence_parallel),
        styles_of(options.tp_plan),
        options.expert_capacity or (mesh.chips if options.weights else _USUAL_CAPACITY),
        options.bucket_size,
        is_split,
    )
    gradients = {name: view.value for name, view in workload.gradients.items()}
    with progress.task("Dividing the work"):
        done = LaidOut(graph, gradients, mesh, choices)
    if (
        options.algorithm not in (None, "ring")
        and not done.replicates
        and any(x.axes for x in done.graph.exchanges)
    ):
        raise Error("--algorithm is for plain replicas. A layout goes round rings along its axes.")
    parts = [graph, *workload.rank_graphs]
    is_by_rank = bool(done.cuts) or metadata.mesh.has_weights_by_rank
    ranks = range(mesh.chips if is_by_rank and options.weights else 1)
    first, *others = (done.of_rank(rank, parts[rank % len(parts)]) for rank in ranks)
    work = metadata.work.model_copy(update={"distinct_mac_share": done.distinct_mac_share})
    metadata = replace(
        metadata,
        mesh=mesh.model_copy(update={"has_weights_by_rank": is_by_rank}),
        shardings=_shardings(workload, done, mesh),
        work=work,
    )
    said = f"{workload.digest}{options.of(Layout)}{choices}"
    digest = workload.digest and hashlib.sha256(said.encode()).hexdigest()
    return replace(workload, graph=first, rank_graphs=others, metadata=metadata, digest=digest)


def mesh_of(options: Options) -> Mesh:
    degrees, micro_batches = degrees_for(options), options.micro_batches or 1
    stages, pipeline = degrees.pop("pp"), None
    if stages > 1 or micro_batches > 1:
        pipeline = Pipeline(
            stages=stages, interleave=options.interleave or 1, micro_batches=micro_batches
        )
    axes = [MeshAxis(name=name, size=size) for name, size in degrees.items() if size > 1]
    return Mesh(axes=tuple(axes) or (MeshAxis(name="dp", size=1),), pipeline=pipeline)


def _refuse_unfit(workload: Workload, graph: Graph, mesh: Mesh) -> None:
    name, options = workload.name, workload.options
    if graph.while_loops or graph.sizes or any(port.sizes for port in graph.outputs):
        raise Error(
            f"{name} has a while loop or dynamic shapes, which no layout takes. Use one chip."
        )
    if workload.metadata.mesh.axes and (options.tp_plan or options.sequence_parallel):
        raise Error(
            "A language model's step is split by its own plan. "
            "Leave out --tp-plan and --sequence-parallel."
        )
    if workload.checkpoint and (
        mesh.chips > mesh.data_ranks or {"ep", "fsdp"} & {x.name for x in mesh.axes}
    ):
        raise Error(f"The codes of {name} cannot be split. Add --no-weights.")
    changed = graph.updates.values()
    if mesh.pipeline and any(
        port.view.value in changed for port in graph.inputs if not port.is_state
    ):
        raise Error(f"{name} changes an input in place, which a pipeline cannot. Let it copy that.")
    if mesh.micro_batches > 1 and not options.train:
        rows = (workload.metadata.work.batch or 0) // mesh.micro_batches
        if changed or any(port.view.shape[:1] != (rows,) for port in graph.outputs):
            raise Error(
                "In inference, --micro-batches needs a model without state or a cache, whose "
                "results have the batch as their first axis. Leave it out."
            )


def _shardings(workload: Workload, done: LaidOut, mesh: Mesh) -> dict[str, tuple[Shard, ...]]:
    """Stack what differs from one batch to another. Plain replicas each show all of their state."""
    axes = [axis.name for axis in mesh.axes if axis.name != TENSOR_AXIS and axis.size > 1]
    found = {}
    for port in (*done.graph.inputs, *done.graph.outputs):
        name = getattr(port, "updates", "") or port.name
        is_shared = name in workload.gradients or name.startswith(("optimizer.", "scaler."))
        cuts = (*workload.metadata.shardings.get(name, ()), *done.shards.get(name, ()))
        if name.startswith(Pipeline.SUMS):  # each chip's own
            cuts = tuple(Shard(mesh_axis=axis.name) for axis in mesh.axes)
        elif (done.replicates or not is_shared) and not name.startswith(POSITION):
            cuts += tuple(Shard(mesh_axis=x, adds_position=name == RANDOM_SEED) for x in axes)
        found[port.name] = cuts
    return found
