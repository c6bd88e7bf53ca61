"""A `.mlir` file as a MODEL."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npucc import progress
from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.compiler import pipeline
from npucc.compiler.codegen.link import Provenance
from npucc.compiler.context import Pass
from npucc.compiler.verify import verify
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import evaluate_graph, view_array
from npucc.ir.graph import Graph, Port
from npucc.ir.manifest import Origin
from npucc.ir.tile import commands
from npucc.tools.checking.compare import Check, compare_arrays
from npucc.tools.run.compilation import context_for
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.workloads.ir_text.storage import IrFile, read_ir

_FIXED_OPTIONS = ("batch", "seq", "dtype", "phase", "context", "weight_dtype")
_INTEGER_INPUT_LIMIT = 100


def is_ir_file(spec: str) -> bool:
    return spec == "-" or spec.lower().endswith(".mlir")


@dataclass(frozen=True)
class TextCapture:
    """Serves where a `Capture` does. The graph's numpy meaning takes the place of PyTorch."""

    file: IrFile
    provenance: Provenance
    options: Options

    @property
    def graph(self) -> pipeline.Program:
        return self.file.program

    @property
    def example_inputs(self) -> Sequence[np.ndarray] | None:
        return self.provenance.example_inputs

    def compile(self, config: Config, observe: pipeline.Observer | None = None) -> Program:
        def checked(each: Pass, program: pipeline.Program) -> None:
            verify(program, config, f"<{self.file.document.source.name} after {each.name}>")
            if observe:
                observe(each, program)

        seconds: HostSeconds = {}
        with timed("compile", seconds), progress.task("Compiling"):
            self.file.verify(config)
            context = context_for(config, self.options)
            binary = pipeline.compile_graph(self.graph, context, self.provenance, checked)
        if not isinstance(self.graph, Graph):
            require_no_hazards(binary)  # values come out right in program order, whatever the waits
        return Program(binary, seconds)

    def check(
        self, outputs: Sequence[np.ndarray], watched: Mapping[str, np.ndarray] | None = None
    ) -> Check | None:
        """None at the tile level, where nothing but the program says what the values are."""
        if not isinstance(graph := self.graph, Graph):
            return None
        with progress.task("Checking against the graph"):
            try:
                arrays = evaluate_graph(graph, self.provenance.example_inputs or ())
            except MemoryError:
                raise Error("The graph is too large to evaluate. Give --no-weights.") from None
        wanted = {port.name: view_array(port.view, arrays) for port in graph.outputs}
        return compare_arrays(dict(zip(wanted, outputs, strict=True)), wanted)

    def locate_fault(self, program: Program, failed: Check) -> None:
        """A fault is located by the layers of a PyTorch module, and there is none."""


def capture_text(path: str, options: Options) -> TextCapture:
    if options.train:
        raise Error(f"{path} is IR, which has no backward pass to add. Leave out --train.")
    if options.has_cluster:
        raise Error(f"{path} is IR, which cannot be shared out. Leave out --chips and --topology.")
    for name in _FIXED_OPTIONS:
        if getattr(options, name) is not None:
            flag = name.replace("_", "-")
            raise Error(
                f"{path} takes no --{flag}, since its types are written in it. Leave it out."
            )
    if not 0 <= options.seed < 2**32:
        raise Error(f"--seed must be a whole number from 0 to {2**32 - 1:,}, not {options.seed}.")
    file = read_ir(path, options.weights)
    if file.program.exchanges:
        warnings.warn(f"{path} runs on one chip, so its exchanges do nothing.", stacklevel=2)
    has_values = options.weights and file.has_weights
    if options.weights and not has_values:
        warnings.warn(
            f"{file.document.source.name} has no weights, so it can be timed but not "
            "executed. `npucc ir MODEL -o FILE.mlir` writes them beside it.",
            stacklevel=2,
        )
    recorded = options.to_dict() | {"weights": has_values}
    provenance = Provenance(
        origin=Origin(model=path, options=recorded, seed=options.seed),
        example_inputs=_Inputs(file, options.seed) if has_values else None,
        has_weights=has_values,
    )
    return TextCapture(file, provenance, options)


class _Inputs(Sequence[np.ndarray]):
    """Example inputs, drawn when they are asked for, which is after the file has been verified.

    Those in the weights file serve, but a seed other than 0 draws the floating ones anew.
    """

    def __init__(self, file: IrFile, seed: int) -> None:
        self._file, self._seed = file, seed
        self._ports = [port for port in file.program.inputs if not port.is_state]

    def __len__(self) -> int:
        return len(self._ports)

    def __getitem__(self, number: int) -> np.ndarray:  # type: ignore[override]
        port = self._ports[number]
        shape, dtype = port.view.shape, port.view.dtype
        if port.name in self._file.examples and not (self._seed and dtype.is_float):
            return self._file.examples[port.name]
        if port.argument is not None:
            return np.full(shape, port.argument, dtype.numpy)
        random = np.random.default_rng([self._seed, number])
        if dtype.is_float:
            return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype.numpy)
        limit = 2 if dtype is DType.BOOL else _integer_limit(self._file.program, port)
        return np.asarray(random.integers(0, limit, shape)).astype(dtype.numpy)


def _integer_limit(program: pipeline.Program, port: Port) -> int:
    """What the input's elements should stay below, in case they are indices."""
    lookups = list(_lookups(program))
    own = [limit for name, limit in lookups if name == port.view.value.name]
    return min(own or [_INTEGER_INPUT_LIMIT, *(limit for _, limit in lookups)])


def _lookups(program: pipeline.Program) -> Iterator[tuple[str, int]]:
    """The limit of each, with the value that holds its indices where that is known."""
    if isinstance(program, Graph):
        lookups = (access.lookup for op in program.ops() for access in (*op.inputs, op.output))
        return ((each.indices.value.name, each.limit) for each in lookups if each)
    every = (command for function in program.functions for command in commands(function.body))
    return (("", c.gather.limit) for c in every if isinstance(c, isa.Transfer) and c.gather)
