"""Many steps of one compiled program, each executed and timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import isfinite
from typing import Any

import numpy as np

from npucc.compiler.frontend.optimizers import LEARNING_RATE, LOSS_SCALE
from npucc.compiler.frontend.tensors import to_array
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.files import PathLike
from npucc.ir.manifest import Manifest
from npucc.tools.reports.run import run_report
from npucc.tools.run import archives
from npucc.tools.run.program import Program
from npucc.tools.run.replicas import replicas_of
from npucc.tools.run.simulation import time_binary
from npucc.tools.run.stopwatch import timed

STATE_FORMAT_VERSION = 1

Batch = Sequence[np.ndarray]


def samples_per_step(manifest: Manifest) -> int:
    """The batch size, or else the length of the first input, times all chips' batches of a step."""
    options: Any = manifest.origin.options
    passes = options.get("accumulate") or 1
    shapes = (tensor.shape[passes > 1 :] for tensor in manifest.inputs)
    batch = options.get("batch") or next((shape[0] for shape in shapes if shape), 1)
    return batch * passes * replicas_of(manifest)


def batches_of(path: PathLike, program: Program) -> Iterator[Batch]:
    """From a `.npz` file of examples along each input's first axis: in order, round and round."""
    manifest, tensors = program.binary.manifest, program.input_tensors
    arrays = archives.read_inputs(path, tensors)
    batch_axes = 1 if manifest.origin.options.get("accumulate") in (None, 1) else 2
    batch_axes += replicas_of(manifest) > 1
    sizes = {int(np.prod(tensor.shape[:batch_axes])) for tensor in tensors}
    if len(sizes) != 1 or any(len(tensor.shape) < batch_axes for tensor in tensors):
        raise Error(
            "--data needs a model whose inputs all have the batch as their first axis. Feed this "
            "one with npucc.Trainer."
        )
    for array, tensor in zip(arrays, tensors, strict=True):
        wanted = (*arrays[0].shape[:1], *tensor.shape[batch_axes:])
        if array.ndim == 0 or array.shape != wanted or not len(array):
            raise Error(
                f"In {path}, '{tensor.name}' has the shape {list(array.shape)}. Give every input "
                f"the same number of examples, at least 1; one of this input's has the shape "
                f"{list(tensor.shape[batch_axes:])}."
            )
    (size,) = sizes

    def batch(step: int) -> Batch:
        chosen = np.arange(step * size, (step + 1) * size) % len(arrays[0])
        pairs = zip(arrays, tensors, strict=True)
        return [array[chosen].reshape(tensor.shape) for array, tensor in pairs]

    return map(batch, count())


@dataclass(frozen=True)
class StepRecord:
    step: int  # from 1
    loss: float | None  # the mean of the chips'; None if the step was only timed
    lr: float
    loss_scale: float | None
    seconds: float
    samples_per_second: float


class Session:
    def __init__(self, program: Program, config: Config) -> None:
        self._program, self._config = program, config
        self._manifest = program.binary.manifest
        self._host_seconds = dict(program.host_seconds)
        self._timed: tuple[Any, Any] | None = None  # the latest indices, and their timing
        self.records: list[StepRecord] = []

    def run(self, batches: Iterator[Batch] | None, rates: Iterator[float]) -> Iterator[StepRecord]:
        """One step for each rate. Without batches, they are only timed."""
        for lr in rates:
            batch = next(batches) if batches else None
            loss, scale, indices = None, None, self._program.example_indices
            if batch is not None:
                self._program.write_state({LEARNING_RATE: np.array(lr, np.float32)})
                scale = self._loss_scale()
                with timed("execute", self._host_seconds):
                    execution = self._program.execute(batch)
                loss, indices = float(execution.outputs[0].mean()), execution.index_streams
            seconds = self._timing(indices).total.cycles / self._config.clock_hz
            rate = samples_per_step(self._manifest) / seconds
            self.records.append(StepRecord(len(self.records) + 1, loss, lr, scale, seconds, rate))
            yield self.records[-1]

    def _loss_scale(self) -> float | None:
        if all(tensor.name != LOSS_SCALE for tensor in self._manifest.state):
            return None
        return float(self._program.read_state([LOSS_SCALE])[LOSS_SCALE])

    def _timing(self, indices: Any) -> Any:
        """A step's time depends on its data only through the addresses that it gathers from."""
        if not self._timed or not all(map(np.array_equal, indices or (), self._timed[0] or ())):
            with timed("simulate", self._host_seconds):
                job, _ = time_binary(self._program.binary, self._config, indices)
            self._timed = indices, job
        return self._timed[1]

    @property
    def has_diverged(self) -> bool:
        loss = self.records[-1].loss
        return loss is not None and not isfinite(loss)

    def report(self) -> dict[str, Any]:
        """The run report of the last step, with the log of all."""
        assert self._timed
        last = run_report(self._manifest, self._config, self._timed[1], None, self._host_seconds)
        samples, data = samples_per_step(self._manifest), last.to_dict()
        total_seconds = sum(record.seconds for record in self.records)
        data["training"] |= {
            "samples_per_step": samples,
            "samples_per_second": samples * len(self.records) / total_seconds,
            "steps": [
                vars(each) | {"loss": each.loss if isfinite(each.loss or 0) else None}
                for each in self.records
            ],
        }
        return data


def save_state(program: Program, path: PathLike) -> None:
    arrays = {name: to_array(tensor) for name, tensor in program.read_state().items()}
    archives.write_arrays(path, arrays | {"format_version": np.array(STATE_FORMAT_VERSION)})


def restore_state(program: Program, path: PathLike) -> None:
    """From a file that `save_state` wrote for the same model and optimizer."""
    state = program.binary.manifest.state
    arrays = archives.open_arrays(path)
    archives.require_version(path, arrays, STATE_FORMAT_VERSION, "a saved state")
    del arrays["format_version"]
    if odd := sorted({tensor.name for tensor in state} ^ set(arrays)):
        verb = "has" if odd[0] in arrays else "lacks"
        raise Error(
            f"{path} is not this step's state: it {verb} '{odd[0]}'. Resume with the model, "
            "optimizer and loss scaling that it was saved with."
        )
    program.write_state(archives.by_tensor(path, arrays, state, "state tensor"))
