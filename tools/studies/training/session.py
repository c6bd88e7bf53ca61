"""Many steps of one compiled program, each executed and timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import isfinite
from typing import Any

import numpy as np

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.job import Job
from npucc.compiler.frontend.optimizers import LEARNING_RATE, LOSS_SCALE
from npucc.compiler.frontend.tensors import to_array
from npucc.errors import Error
from npucc.files import PathLike
from npucc.tools.reports.run import run_report
from npucc.tools.reports.training import samples_per_step
from npucc.tools.run import archives
from npucc.tools.run.program import Program
from npucc.tools.run.simulation import Result, simulate
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.stopwatch import timed

STATE_FORMAT_VERSION = 1

Batch = Sequence[np.ndarray]


def batches_of(path: PathLike, program: Program) -> Iterator[Batch]:
    """Take batches from a `.npz` file of examples, in order, and start again at its end."""
    manifest, tensors = program.binary.manifest, program.input_tensors
    arrays = archives.read_inputs(path, tensors)
    batch_axes = 1 + (manifest.work.passes > 1) + (manifest.mesh.chips > 1)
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
    """Runs a training step again and again, on the system that it was compiled for."""

    def __init__(self, program: Program, options: SimulationOptions | None = None) -> None:
        self._program, self._options, self._manifest = program, options, program.binary.manifest
        self._host_seconds = dict(program.host_seconds)
        self._latest: Result | None = None
        self.records: list[StepRecord] = []

    def run(self, batches: Iterator[Batch] | None, rates: Iterator[float]) -> Iterator[StepRecord]:
        """Take one step for each rate. Without batches, the steps are only timed."""
        for lr in rates:
            batch = next(batches) if batches else None
            loss = scale = None
            if batch is not None:
                self._program.write_state({LEARNING_RATE: np.array(lr, np.float32)})
                scale = self._loss_scale()
                with timed("execute", self._host_seconds):
                    execution = self._program.execute(batch)
                loss = float(execution.outputs[0].mean())
            launch = self._program.example_launch if batch is None else execution.launch
            seconds = self._timed(launch).cycles / self._program.system.chip.clock_hz
            rate = samples_per_step(self._manifest) / seconds
            self.records.append(StepRecord(len(self.records) + 1, loss, lr, scale, seconds, rate))
            yield self.records[-1]

    def _loss_scale(self) -> float | None:
        if all(tensor.name != LOSS_SCALE for tensor in self._manifest.state):
            return None
        return float(self._program.read_state([LOSS_SCALE])[LOSS_SCALE])

    def _timed(self, launch: Launch) -> Result:
        """Time a step, unless it gathers from the same addresses as the one before."""
        before = self._latest and self._latest.jobs[0].launch.indices
        if not self._latest or not all(map(np.array_equal, launch.indices or (), before or ())):
            with timed("simulate", self._host_seconds):
                self._latest = simulate(self._program.system, [Job(launch)], self._options)
        return self._latest

    @property
    def has_diverged(self) -> bool:
        loss = self.records[-1].loss
        return loss is not None and not isfinite(loss)

    def report(self) -> dict[str, Any]:
        """Give the run report of the last step, with the log of all."""
        assert self._latest
        data = run_report(self._latest, self._host_seconds).to_dict()
        samples = samples_per_step(self._manifest)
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
    """Load a file that `save_state` wrote for the same model and optimizer."""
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
