"""The value check of one run: the graph against PyTorch, and the chip against the graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from npucc import progress
from npucc.backend_sim.execution import executor
from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.launch import Launch
from npucc.compiler.frontend.optimizers import LOSS_SCALE
from npucc.compiler.mimic.multi_pass import SHIFTED, SPILLED
from npucc.ir import sharding
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import Arrays, padded_to, stored_array
from npucc.ir.graph import Generic, Graph
from npucc.ir.manifest import Mesh, Pipeline
from npucc.ir.view import Value
from npucc.tools.checking import compare
from npucc.tools.checking.accuracy import accuracy
from npucc.tools.checking.exact import evaluate_exactly
from npucc.tools.checking.exchanges import UnjudgedError
from npucc.tools.checking.kernels import Finding, KernelJudge
from npucc.tools.checking.leaves import leaves_of
from npucc.tools.checking.recording import Recorder, Recording
from npucc.tools.checking.unrolling import unrolled
from npucc.tools.checking.verdicts import Check, Fault, OutputCheck, mismatch, unlike
from npucc.tools.checking.walk import Leaves, Walker

if TYPE_CHECKING:
    from npucc.tools.checking.reference import Reference

# Compiles the graph again, and gives each graph pass's name and result.
Passes = Callable[[], Iterable[tuple[str, Graph]]]

CODE_GENERATION, EXCHANGE = "tiling and code generation", "the exchange between chips"
_LOOPS_ON_CHIPS = "while loops are judged on one chip only"
_SAFE_FP16 = 2.0**13  # gradients up to this leave room for the roundings before them


class ValueCheck:
    """Checks a binary's first run on `inputs`: give the executor `observe`, then call `judge`."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        reference: "Reference | None",
        binary: Binary,
        inputs: Sequence[np.ndarray],
        passes: Passes = tuple,
        unquantized: Sequence[Graph] = (),
    ) -> None:
        """`graphs` are as captured: one for all chips, or each chip's with its own weights.

        Without a `reference`, the graph is taken to be right. `passes` helps to locate a fault.
        If they were quantised, it is the `unquantized` graphs that must agree with the reference.
        """
        self._graph, self._reference, self._passes = graphs[0], reference, passes
        self._binary, self._manifest = binary, binary.manifest
        self._graphs = list(graphs) * (self._manifest.mesh.chips // len(graphs))
        self._inputs, self._unquantized = list(inputs), unquantized
        self._walker = Walker(self._graph, self._manifest.mesh)
        self._micro_batch = self._manifest.mesh.micro_batches - 1  # that is being judged
        self.observe = Recorder(self._graph, self._manifest)

    def judge(self, outputs: Sequence[np.ndarray]) -> Check:
        """Judge the observed run, whose whole outputs these are."""
        mesh, recordings = self._manifest.mesh, self.observe.take_recordings(self._micro_batch)
        if len(outputs) != len(self._graph.outputs):
            problem = f"there are {len(outputs)}, but the graph has {len(self._graph.outputs)}"
            return Check((mismatch("outputs", problem),))
        if self._graph.while_loops:
            if mesh.chips > 1:
                return Check((OutputCheck("outputs", None, 0.0, problem=_LOOPS_ON_CHIPS),))
            self._graph, recordings[0].stored = unrolled(self._graph, recordings[0].visits)
            self._graphs, self._walker = [self._graph], Walker(self._graph)
        tensors = zip(outputs, self._manifest.outputs, strict=True)
        outputs = [sharding.micro_batch_of(x, t, mesh, self._micro_batch) for x, t in tensors]
        results = outputs[: len(self._manifest.results)]
        ports = zip(self._graph.outputs, outputs, strict=True)
        outputs = [padded_to(x, port.view.shape) if port.sizes else x for port, x in ports]
        for port, tensor, array in zip(
            self._graph.outputs, self._manifest.outputs, outputs, strict=True
        ):
            shape = sharding.whole(tensor.model_copy(update={"shape": port.view.shape}), mesh).shape
            if misfit := unlike(port.name, array, shape, port.view.dtype.numpy):
                return Check((misfit,))
            for rank, recording in enumerate(recordings):
                part = stored_array(port.view, sharding.part_of(array, tensor, mesh, rank))
                recording.stored[port.view.value] = part
        of_kernels = _guarded("Checking each kernel", lambda: self._judge_chips(recordings))
        if self._reference is None:
            return _with_nan_unjudged(of_kernels, outputs)
        from npucc.tools.checking.frontend import FrontendJudge  # this imports torch

        walker = Walker(self._unquantized[0], mesh) if self._unquantized else self._walker
        graphs = list(self._unquantized or self._graphs)
        graphs *= mesh.chips // len(graphs)

        def judge_graph() -> Check:
            assert self._reference
            leaves = self._exact_leaves(walker, graphs)
            frontend = FrontendJudge(walker, leaves, self._manifest, self._reference)
            if not self._unquantized:
                return frontend.judge(outputs)
            exact = frontend.exact_outputs()
            return replace(frontend.judge(exact), accuracy=accuracy(results, exact[: len(results)]))

        of_graph = _guarded("Checking against PyTorch", judge_graph)
        count = sum(not each.updates.startswith(Pipeline.SUMS) for each in self._graph.outputs)
        check = _with_nan_unjudged(_combined(of_kernels, of_graph, count), outputs)
        return replace(check, accuracy=of_graph.accuracy)

    def _rank_inputs(self, rank: int) -> list[np.ndarray]:
        manifest = self._manifest
        return sharding.inputs_of(
            self._inputs, manifest.inputs, manifest.mesh, rank, self._micro_batch
        )

    def _leaves(self, graph: Graph, rank: int, state: Mapping[str, np.ndarray] = {}) -> Leaves:
        """Give the inputs, state and constants that a chip starts from. `state` replaces some."""
        mesh = self._manifest.mesh
        offsets = {t.name: sharding.offset(t, mesh, rank) for t in self._manifest.state}
        return leaves_of(graph, self._rank_inputs(rank), offsets, state)

    def _rounds(
        self, graphs: Sequence[Graph], made: Sequence[Mapping[Value, np.ndarray]]
    ) -> Iterator[list[Leaves]]:
        """Yield each micro-batch's leaves. Its state is what the caller then has in `made`."""
        updates = graphs[0].updates

        def leaves_of_rank(rank: int) -> Leaves:
            own = self._leaves(graphs[rank], rank)
            carried = {
                updates[v]: x.reshape(updates[v].shape)
                for v, x in made[rank].items()
                if v in updates
            }
            return lambda value: carried[value] if value in carried else own(value)

        for number in range(self._manifest.mesh.micro_batches):
            self._micro_batch = number
            yield list(map(leaves_of_rank, range(len(graphs))))

    def _exact_leaves(self, walker: Walker, graphs: Sequence[Graph]) -> list[Leaves]:
        """Give the leaves of the last micro-batch, after the others have run without rounding."""
        mesh, updates = self._manifest.mesh, graphs[0].updates
        passes = (
            op
            for op in graphs[0].ops()
            if mesh.pipeline and mesh.pipeline.repeats(op.location.task)
        )
        carried = {op.result for op in passes if op.result in updates}
        made: list[Mapping[Value, np.ndarray]] = [{} for _ in graphs]
        for leaves in self._rounds(graphs, made):
            if carried and self._micro_batch < mesh.micro_batches - 1:
                made[:] = evaluate_exactly(walker, leaves, carried)
        return leaves

    def _judge_chips(self, last: Sequence[Recording]) -> Check:
        mesh, findings = self._manifest.mesh, list[Finding]()
        made: list[Mapping[Value, np.ndarray]] = [{} for _ in self._graphs]
        for leaves in self._rounds(self._graphs, made):
            is_last = self._micro_batch == mesh.micro_batches - 1
            recordings = last if is_last else self.observe.take_recordings(self._micro_batch)
            findings += self._findings(leaves, recordings)
            made[:] = [each.stored for each in recordings]
        check = self._check_of(findings, last)
        if check.passed and self._has_skipped_update(findings, leaves[0], last[0]):
            if self._binary.has_layout:
                reason = "they overflow, so the step changed nothing. Give a lower --loss-scale"
                return Check((*check.outputs, OutputCheck("gradients", None, 0.0, problem=reason)))
            return self._judge_lower_loss_scale(leaves[0], check)
        return check

    def _findings(self, leaves: Sequence[Leaves], recordings: Sequence[Recording]) -> list[Finding]:
        return list(KernelJudge(self._walker, leaves, recordings, self._roundings()).findings())

    def _roundings(self) -> dict[Value, DType]:
        """Find the values that go through DRAM in 16 bits, whole or halfway, as `--mimic` asks."""
        sizes = {
            each.name.removesuffix(SPILLED).removesuffix(SHIFTED): each.size_bytes
            for each in self._manifest.allocations
            if each.name.endswith(SPILLED)
        }
        values = [op.result for op in self._graph.ops()]
        narrow = DType.BF16 if any(v.dtype is DType.BF16 for v in values) else DType.F16
        return {v: narrow for v in values if sizes.get(v.name) == v.size * narrow.size_bytes}

    def _check_of(
        self,
        findings: Sequence[Finding],
        recordings: Sequence[Recording],
        state: Mapping[str, np.ndarray] = {},
    ) -> Check:
        """Give the verdict on each output, then on the first other tensor that did not pass."""
        by_value: dict[Value, list[OutputCheck]] = {}
        for finding in findings:
            by_value.setdefault(finding.op.result, []).append(finding.verdict)
        verdicts = [
            replace(Check(tuple(by_value.pop(port.view.value, ()))).worst, name=port.name)
            for port in self._graph.outputs
        ]
        failed = [each for each in findings if each.verdict.passed is False]
        others = (*failed, *(each for each in findings if each.verdict.passed is None))
        verdicts += [each.verdict for each in others if each.op.result in by_value][:1]
        return Check(
            tuple(verdicts), self._locate(failed[0], recordings, state) if failed else None
        )

    def _locate(
        self, finding: Finding, recordings: Sequence[Recording], state: Mapping[str, np.ndarray]
    ) -> Fault:
        op, rank = finding.op, finding.rank if len(recordings) > 1 else None
        stage = (
            EXCHANGE if finding.is_of_exchange else self._guilty_pass(finding, recordings, state)
        )
        fault = replace(Fault.at(stage, op.location, finding.verdict), rank=rank)
        if stage != CODE_GENERATION or (layer := self._writer(op)) is None:
            return fault
        written = self._manifest.layers[layer]
        return replace(
            fault, layer=written.name, operators=written.operators, source=written.source
        )

    def _writer(self, op: Generic) -> int | None:
        """Give the number of the layer that stores an op's result, unless it does so in place."""
        places = (each for each in self._manifest.allocations if each.name == op.result.name)
        layer = next((place.first_layer for place in places), -1)
        return layer if layer >= 0 and not op.init else None

    def _guilty_pass(
        self, finding: Finding, recordings: Sequence[Recording], state: Mapping[str, np.ndarray]
    ) -> str:
        """Name the first pass after which the graph gives the chip's wrong tensor."""
        rank, name = finding.rank, finding.op.result.name
        own = recordings[rank]
        stored = {value.name: array for value, array in own.stored.items()}
        stored |= {value.name: array for value, array in own.sent.items() if value.name == name}
        weights = self._graphs[rank].constants
        for pass_name, graph in self._passes():
            graph = replace(graph, inputs=self._graphs[rank].inputs, exchanges=())
            if rank and weights is not self._graph.constants:
                graph = replace(graph, constants={**graph.constants, **weights})
            ops = {op.result.name: op for op in graph.ops()}
            leaves = self._leaves(graph, rank, state)
            if name in ops and (unit := ops[name].unit):
                return f"the unit '{unit.name}'"
            if name in ops:
                arrays = {
                    op.result: stored[each]
                    for each, op in ops.items()
                    if each in stored and stored[each].shape == op.result.shape
                }
                judge = KernelJudge(Walker(graph, Mesh()), [leaves], [Recording(arrays)], {})
                is_guilty = ops[name].result in arrays and judge.accepts(ops[name])
            else:  # it may have been folded
                value = finding.op.result
                is_guilty = value in graph.constants and np.array_equal(leaves(value), stored[name])
            if is_guilty:
                return f"pass '{pass_name}'"
        return CODE_GENERATION

    def _has_skipped_update(
        self, findings: Sequence[Finding], leaves: Leaves, recording: Recording
    ) -> bool:
        """Say whether a gradient overflowed, so that loss scaling left the weights as they were."""
        if all(port.name != LOSS_SCALE for port in self._graph.inputs):
            return False
        backward = (each.op.result for each in findings if each.op.location.phase == "backward")
        gradients = (recording.stored[value] for value in backward if value in recording.stored)
        updated = {each.op.result for each in findings if each.op.location.phase == "update"}
        return all(
            np.array_equal(recording.stored[new], leaves(old))
            for new, old in self._graph.updates.items()
            if new in updated and new.shape
        ) and not all(np.isfinite(each).all() for each in gradients if compare.is_floating(each))

    def _judge_lower_loss_scale(self, leaves: Leaves, skipped: Check) -> Check:
        """Run the first chip again with a scale at which the update is made, and judge that too."""
        (tensor,) = (each for each in self._manifest.state if each.name == LOSS_SCALE)
        scale = self._binary.initial_state[LOSS_SCALE]
        state = {LOSS_SCALE: np.asarray(scale / self._excess(leaves), scale.dtype)}
        memories = Memories(self._binary)
        memories.tensor(tensor)[...] = state[LOSS_SCALE]
        recorder = Recorder(self._graph, self._manifest.model_copy(update={"mesh": Mesh()}))
        run = executor.execute(Launch(self._binary), self._rank_inputs(0), recorder, memories)
        recordings, own = recorder.take_recordings(), self._leaves(self._graph, 0, state)
        for port, array in zip(self._graph.outputs, run.outputs, strict=True):
            recordings[0].stored[port.view.value] = stored_array(port.view, array)
        findings = self._findings([own], recordings)
        check = self._check_of(findings, recordings, state)
        if check.passed and self._has_skipped_update(findings, own, recordings[0]):
            reason = f"they are not finite even at a loss scale of {state[LOSS_SCALE]:g}"
            return Check((*skipped.outputs, OutputCheck("gradients", None, 0.0, problem=reason)))
        return check

    def _excess(self, leaves: Leaves) -> float:
        """Give the power of two by which the loss scale is too large for fp16."""
        peaks = [2 * _SAFE_FP16]

        def measure(op: Generic, _: Arrays, result: np.ndarray) -> np.ndarray:
            if op.result.dtype is DType.F16 and op.location.phase == "backward":
                peaks.append(float(np.abs(result).max(initial=0, where=np.isfinite(result))))
            return result

        wanted = {port.view.value for port in self._graph.outputs}
        evaluate_exactly(self._walker, [leaves], wanted, measure)
        return float(2 ** np.ceil(np.log2(max(peaks) / _SAFE_FP16)))


def _guarded(doing: str, judge: Callable[[], Check]) -> Check:
    """Run one half of the check. If it cannot be carried out, that half is inconclusive."""
    try:
        with progress.task(doing):
            return judge()
    except UnjudgedError as error:
        reason = str(error)
    except MemoryError:
        reason = "this computer has too little memory to judge them"
    return Check((OutputCheck("outputs", None, 0.0, problem=reason),))


def _combined(of_kernels: Check, of_graph: Check, count: int) -> Check:
    """Give each output the worse of its two verdicts, under PyTorch's name for it."""
    if min(len(of_kernels.outputs), len(of_graph.outputs)) < count:
        verdicts = [*of_graph.outputs, *of_kernels.outputs]
    else:
        pairs = zip(of_kernels.outputs[:count], of_graph.outputs[:count], strict=True)
        verdicts = [*(_worse(*pair) for pair in pairs), *of_kernels.outputs[count:]]
        verdicts += of_graph.outputs[count:]
    return Check(tuple(verdicts), of_kernels.fault or of_graph.fault)


def _worse(of_kernel: OutputCheck, of_graph: OutputCheck) -> OutputCheck:
    if of_graph.passed or of_kernel.passed is False:
        return replace(
            of_kernel,
            name=of_graph.name if of_graph.passed is not None else of_kernel.name,
            end_to_end_error=of_graph.end_to_end_error,
            reference_error=of_graph.reference_error,
        )
    return of_graph


def _with_nan_unjudged(check: Check, outputs: Sequence[np.ndarray]) -> Check:
    if len(check.outputs) < len(outputs):
        return check
    verdicts = [
        verdict.unjudged(compare.ALL_NAN) if compare.is_all_nan(array) else verdict
        for verdict, array in zip(check.outputs, outputs, strict=False)
    ]
    return replace(check, outputs=(*verdicts, *check.outputs[len(outputs) :]))
