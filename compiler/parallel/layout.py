"""Laying one chip's graph out on a mesh: the passes of this folder, in their order."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from npucc.compiler.frontend.optimizers import MOMENTS, moment_name
from npucc.compiler.parallel import offloading
from npucc.compiler.parallel.buckets import with_averaging
from npucc.compiler.parallel.cuts import Cut
from npucc.compiler.parallel.demands import likely_macs
from npucc.compiler.parallel.experts import ExpertPartitioner, expert_cuts
from npucc.compiler.parallel.moves import POSITION
from npucc.compiler.parallel.partition import Axis, Partitioner
from npucc.compiler.parallel.saving import Saving
from npucc.compiler.parallel.tasks import with_accumulation, with_tasks
from npucc.compiler.parallel.tensor_plan import tensor_cuts
from npucc.configs.topology import MAX_RING_CHIPS
from npucc.errors import Error
from npucc.ir.evaluate import stored_array, view_array
from npucc.ir.graph import Graph, LazyArray, Port
from npucc.ir.manifest import TENSOR_AXIS, Mesh, Shard
from npucc.ir.view import Value


@dataclass(frozen=True)
class Choices:
    """What a layout decides beside its mesh. The options of the same names explain them."""

    recompute: str = "none"
    keep: tuple[str, ...] = ()
    offload: tuple[str, ...] = ()
    sequence_parallel: bool = False
    tp_plan: Mapping[str, str] = field(default_factory=dict)
    expert_capacity: float = 1.0
    bucket_mib: float | None = None
    is_split_already: bool = False  # along the tensor axis, by the model's own plan


class LaidOut:
    """The graph that every chip runs, and how its weights and state were cut."""

    def __init__(
        self, graph: Graph, gradients: Mapping[str, Value], mesh: Mesh, choices: Choices
    ) -> None:
        self.graph, self._mesh, self._choices = graph, mesh, choices
        self._gradients = dict(gradients)
        self._numbers = {axis.name: number for number, axis in enumerate(mesh.axes)}
        self.cuts: dict[str, list[tuple[int, Cut]]] = defaultdict(list)  # by leaf, with mesh axes
        self.shards: dict[str, tuple[Shard, ...]] = defaultdict(tuple)  # by port
        self.distinct_mac_share = 1.0
        self._run()

    @property
    def replicates(self) -> bool:
        """Whether each chip runs the whole model, as under PyTorch's DistributedDataParallel."""
        is_plain = not (self._mesh.pipeline or self._choices.offload)
        return is_plain and list(self._numbers) == ["dp"] and self._mesh.chips <= MAX_RING_CHIPS

    def _run(self) -> None:
        choices, pipeline = self._choices, self._mesh.pipeline
        offloaded: set[Value] = set()
        if choices.recompute != "none" or choices.offload:
            saving = Saving(self.graph)
            offloaded = saving.named(choices.offload, "--offload")
            if choices.recompute != "none":
                kept = saving.with_statistics(saving.named(choices.keep, "--keep")) | offloaded
                self.graph = saving.recomputed(choices.recompute, kept)
        if pipeline:
            self.graph = with_tasks(self.graph, pipeline)
        if offloaded:
            self.graph = offloading.with_copies(self.graph, offloaded)
        for name in (each for each in (TENSOR_AXIS, "ep", "fsdp") if each in self._numbers):
            self._split(name)
        if choices.offload:
            self.graph = offloading.with_transfers(self.graph)
            if not any(each.pattern.is_with_host for each in self.graph.exchanges):
                raise Error("The backward pass needs nothing that --offload names. Leave it out.")
        averaged = self._averaged()
        if self._gradients and self._mesh.micro_batches > 1 and pipeline:
            self.graph = with_accumulation(self.graph, self._gradients, pipeline, averaged)
        if averaged:
            wanted = {self._gradients[name]: axes for name, axes in averaged.items()}
            self.graph = with_averaging(self.graph, wanted, choices.bucket_mib)

    def _split(self, name: str) -> None:
        graph, number = self.graph, self._numbers[name]
        size, is_tensor = self._mesh.axes[number].size, name == TENSOR_AXIS
        if is_tensor and self._choices.is_split_already:
            if len(self._numbers) > 1 or self._mesh.pipeline:
                exchanges = tuple(replace(each, axes=(number,)) for each in graph.exchanges)
                self.graph = replace(graph, exchanges=exchanges)
            return
        ports = {port.name: port for port in graph.inputs if port.is_state}
        stored = self._stored_cuts(name, size, ports)
        for parameter in (each for each in self._gradients if ports[each].view.value in stored):
            moments = (ports.get(moment_name(moment, parameter)) for moment in MOMENTS)
            stored |= {x.view.value: stored[ports[parameter].view.value] for x in moments if x}
        axis = Axis(
            name, number, size, not is_tensor, is_tensor and self._choices.sequence_parallel
        )
        arguments = graph, axis, stored, self._gradients
        if name == "ep":
            self.graph = ExpertPartitioner(*arguments, self._choices.expert_capacity).run()
        else:
            self.graph = Partitioner(*arguments).run()
        if is_tensor:
            self.distinct_mac_share = min(_macs(graph) / max(size * _macs(self.graph), 1), 1)
        for value, cut in stored.items():
            self.cuts[value.name].append((number, cut))
        for port in ports.values():
            if own := stored.get(port.view.value):
                at = own.axis_of(port.view)
                assert at is not None
                sections = port.view.shape[at] * port.view.strides[at] // own.period
                self.shards[port.name] += (Shard(mesh_axis=name, axis=at, sections=sections),)
        self.shards[POSITION + name] = (Shard(mesh_axis=name, adds_position=True),)

    def _stored_cuts(self, name: str, size: int, ports: Mapping[str, Port]) -> dict[Value, Cut]:
        graph = self.graph
        leaves = {*graph.constants, *(port.view.value for port in ports.values())}
        if name == "ep":
            return expert_cuts(graph, leaves, size)
        if name == TENSOR_AXIS:
            found = tensor_cuts(graph, leaves, size, self._choices.tp_plan)
        else:
            weights = (*graph.constants, *(ports[each].view.value for each in self._gradients))
            matrices = (v for v in weights if sum(extent > 1 for extent in v.shape) > 1)
            found = {value: cut for value in matrices if (cut := Cut.leading(value, size))}
        if not found:
            raise Error(f"No weight of the model divides into {name}={size} parts. Change {name}.")
        return found

    def _averaged(self) -> dict[str, tuple[int, ...]]:
        """Give the axes along which each parameter's gradient has still to be averaged."""
        data_axes = [number for name, number in self._numbers.items() if name != TENSOR_AXIS]
        ports, wanted = {port.name: port.view.value.name for port in self.graph.inputs}, {}
        for name in self._gradients:
            done = {number for number, _ in self.cuts.get(ports[name], ())}
            axes = tuple(n for n in data_axes if n not in done and self._mesh.axes[n].size > 1)
            if self.replicates or axes:
                wanted[name] = () if self.replicates else axes
        return wanted

    def of_rank(self, rank: int, whole: Graph) -> Graph:
        """Give the graph with this rank's part of the weights and state of `whole`."""

        def part(array: np.ndarray, value: Value) -> np.ndarray:
            for number, cut in self.cuts[value.name]:
                position = rank // self._mesh.stride(number) % cut.parts
                array = array.reshape(-1, cut.parts, cut.stride)[:, position]
            return np.ascontiguousarray(array).reshape(value.shape)

        def constant(value: Value, load: LazyArray) -> np.ndarray:
            assert load
            return part(np.asarray(load()), value)

        def state(port: Port, before: Port) -> np.ndarray:
            assert before.initial
            array = part(stored_array(before.view, before.initial()), port.view.value)
            return view_array(port.view, {port.view.value: array})

        loaders = {value.name: load for value, load in whole.constants.items()}
        constants = {v: loaders.get(v.name, load) for v, load in self.graph.constants.items()}
        constants |= {
            v: partial(constant, v, x) for v, x in constants.items() if x and v.name in self.cuts
        }
        ports, inputs = {port.name: port for port in whole.inputs}, []
        for port in self.graph.inputs:
            before = ports.get(port.name, port)
            is_cut = before.initial and port.view.value.name in self.cuts
            inputs.append(
                replace(port, initial=partial(state, port, before) if is_cut else before.initial)
            )
        return replace(self.graph, constants=constants, inputs=tuple(inputs))


def _macs(graph: Graph) -> int:
    return sum(likely_macs(op) for op in graph.ops() if not op.is_recomputed)
