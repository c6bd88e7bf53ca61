"""Compares each stage of compilation with the one before, until the outputs go wrong."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch.export import ExportedProgram
from torch.fx import Node

from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import Arrays, evaluate_graph, view_array
from npucc.ir.graph import Graph, Location
from npucc.ir.space import Space
from npucc.ir.view import Value, View
from npucc.tools.checking import compare
from npucc.tools.checking.compare import Check, Fault, OutputCheck
from npucc.tools.checking.faults.pytorch import node_values, origin
from npucc.tools.checking.faults.stored import stored_values

Item = TypeVar("Item", bound=Hashable)

# The `stage` of a fault that is not a graph pass's.
EXPORT, LOWERING, CODE_GENERATION = "export", "lowering", "tiling and code generation"

_QUANTIZED_FRACTION = 0.05  # a rounding that tips the other way moves a whole int8 step


class Search:
    def __init__(
        self,
        exported: ExportedProgram,
        views: Mapping[str, View],
        graph: Graph,
        inputs: Sequence[np.ndarray],
        failed: Check,
    ) -> None:
        """`graph` is as imported, and `views` gives each node's place in it."""
        self._exported, self._views, self._graph, self._inputs = exported, views, graph, inputs
        self._pytorch = node_values(exported, inputs)
        self._returned = exported.graph.output_node().all_input_nodes
        self._locations = {op.result.name: op.location for op in graph.ops()}
        self._fraction = self._telling_fraction(failed.worst)

    def run(
        self,
        passes: Sequence[tuple[str, Graph]],
        binary: Binary,
        check: Callable[[list[np.ndarray]], Check],
    ) -> Fault | None:
        """`passes` has each graph pass's name and result; `check` judges a model's outputs."""
        graph, arrays = self._graph, evaluate_graph(self._graph, self._inputs)
        if fault := self._in_lowering(arrays):
            return fault
        for name, after in passes:
            if after is not graph:
                for op in after.ops():  # a merged op keeps the module of the one it ends with
                    first = self._locations.get(op.result.name, op.location)
                    self._locations[op.result.name] = replace(first, operator=op.location.operator)
                arrays_after = evaluate_graph(after, self._inputs)
                if fault := self._in_pass(name, graph, arrays, after, arrays_after):
                    return fault
                graph, arrays = after, arrays_after
        return self._in_binary(binary, graph, arrays) or self._in_export(check)

    def _telling_fraction(self, failure: OutputCheck) -> float:
        """The share of a tensor's scale that is a fault: the dtype's, or half the failure's."""
        dtypes = {op.result.dtype for op in self._graph.ops()}
        fractions = [compare.DEFAULT_TOLERANCES[d.numpy.name] for d in dtypes if d.is_float]
        if DType.I8 in dtypes and fractions:
            return _QUANTIZED_FRACTION
        outputs = (self._pytorch[node] for node in self._returned if node in self._pytorch)
        scale = max((compare.scale(a) for a in outputs if compare.is_floating(a)), default=0.0)
        usual = max(fractions, default=0.0)
        return min(usual, failure.max_abs_error / scale / 2) if scale else usual

    def _compare(self, got: np.ndarray | None, want: np.ndarray | None) -> OutputCheck | None:
        """None if the two are not there to be compared."""
        if got is None or want is None or (got.shape, got.dtype) != (want.shape, want.dtype):
            return None
        if want.dtype == np.int8 and self._fraction == _QUANTIZED_FRACTION:
            got, want = got.astype(np.float32), want.astype(np.float32)
        tolerance = self._fraction * compare.scale(want) if compare.is_floating(want) else 0.0
        return compare.compare_array("", got, want, tolerance, "")

    def _in_lowering(self, arrays: Arrays) -> Fault | None:
        def verdict(node: Node) -> OutputCheck | None:
            view = self._views.get(node.name)
            got = view_array(view, arrays) if view and view.value in arrays else None
            return self._compare(got, self._pytorch.get(node))

        nodes = self._exported.graph.nodes
        found = _first_wrong(nodes, self._returned, lambda node: node.all_input_nodes, verdict)
        return found and _fault(LOWERING, origin(found[0]), found[0].name, found[1])

    def _in_pass(
        self, name: str, before: Graph, wanted: Arrays, after: Graph, arrays: Arrays
    ) -> Fault | None:
        pairs = zip(after.outputs, before.outputs, strict=True)
        outputs = {
            new.view.value: self._compare(
                view_array(new.view, arrays), view_array(old.view, wanted)
            )
            for new, old in pairs
        }
        wrong = {value: v for value, v in outputs.items() if v and not v.passed}
        if not wrong:
            return None
        stage, known = f"pass '{name}'", {_anywhere(v): array for v, array in wanted.items()}
        if found := self._first_wrong_value(after, arrays, known, wrong):
            value, verdict = found
            return self._value_fault(stage, value, verdict, arrays[value], known[_anywhere(value)])
        value, verdict = next(iter(wrong.items()))
        return _fault(stage, self._locations.get(value.name, Location()), value.name, verdict)

    def _in_binary(self, binary: Binary, graph: Graph, wanted: Arrays) -> Fault | None:
        arrays = stored_values(binary, graph, self._inputs, wanted)
        known = {_anywhere(value): array for value, array in wanted.items()}
        outputs = [port.view.value for port in graph.outputs]
        if self._fraction == _QUANTIZED_FRACTION:  # its check fails on stored activations too
            outputs += arrays
        if not (found := self._first_wrong_value(graph, arrays, known, outputs)):
            return None
        value, verdict = found
        fault = self._value_fault(CODE_GENERATION, value, verdict, arrays[value], wanted[value])
        number = next(n for n, kernel in enumerate(graph.kernels) if value in kernel.results)
        layer = binary.manifest.layers[number]
        return replace(fault, layer=layer.name, operators=layer.operators, source=layer.source)

    def _in_export(self, check: Callable[[list[np.ndarray]], Check]) -> Fault | None:
        results = self._exported.graph.output_node().args[0]
        assert isinstance(results, Sequence)
        nodes = [node for node in results if isinstance(node, Node) and node in self._pytorch]
        verdicts = check([self._pytorch[node] for node in nodes]).outputs
        for node, verdict in zip(nodes, verdicts, strict=False):
            if not verdict.passed and not verdict.problem:
                return _fault(EXPORT, origin(node), verdict.name, verdict)
        return None

    def _first_wrong_value(
        self, graph: Graph, arrays: Arrays, known: Arrays, outputs: Iterable[Value]
    ) -> tuple[Value, OutputCheck] | None:
        reads = {op.result: list(op.reads()) for op in graph.ops()}
        return _first_wrong(
            [*graph.constants, *reads],
            outputs,
            lambda value: reads.get(value, ()),
            lambda value: self._compare(arrays.get(value), known.get(_anywhere(value))),
        )

    def _value_fault(
        self, stage: str, value: Value, verdict: OutputCheck, got: np.ndarray, want: np.ndarray
    ) -> Fault:
        """In PyTorch's own index and value, if one of its tensors is just this one."""
        for node, theirs in self._pytorch.items():
            view = self._views.get(node.name)
            if view and view.value == _anywhere(value) and view.size == value.size:
                before = self._compare(view_array(view, {view.value: want}), theirs)
                after = self._compare(view_array(view, {view.value: got}), theirs)
                if before and before.passed and after and not after.passed:
                    verdict = after
                    break
        return _fault(stage, self._locations.get(value.name, Location()), value.name, verdict)


def _first_wrong(
    order: Iterable[Item],
    outputs: Iterable[Item],
    sources: Callable[[Item], Iterable[Item]],
    verdict: Callable[[Item], OutputCheck | None],
) -> tuple[Item, OutputCheck] | None:
    """The earliest difference that reaches an output with no right value in between.

    So a tensor that a pass has only laid out anew, or scaled for its reader, is not blamed.
    """
    suspects, first = set(outputs), None
    for item in reversed(list(order)):
        if item in suspects and not ((result := verdict(item)) and result.passed):
            suspects.update(sources(item))
            first = (item, result) if result else first
    return first


def _anywhere(value: Value) -> Value:
    return replace(value, space=Space.DRAM)


def _fault(stage: str, location: Location, tensor: str, verdict: OutputCheck) -> Fault:
    layer = location.module or location.operator or tensor
    element = replace(verdict, name=tensor)
    return Fault(stage, layer, tuple(location.operators), location.source, element)
