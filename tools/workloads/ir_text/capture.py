"""A `.mlir` file as a MODEL."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.launch import Launch
from npucc.compiler import pipeline
from npucc.compiler.codegen.link import Metadata
from npucc.compiler.verify import verify
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.graph import Graph, Port
from npucc.ir.tile import commands
from npucc.tools.run.options import BUILD_OPTIONS, OptionNotTaken, Options
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.ir_text.storage import IrFile, read_ir
from npucc.tools.workloads.warned import keeps_warnings

_INTEGER_INPUT_LIMIT = 100


def is_ir_file(spec: str) -> bool:
    return spec == "-" or spec.lower().endswith(".mlir")


@dataclass(frozen=True)
class _FileVerifier:
    """Verifies a file's IR before and after every pass."""

    file: IrFile

    def before(self, chip: Config) -> None:
        self.file.verify(chip)

    def after_pass(self, name: str, program: pipeline.IR, chip: Config) -> None:
        verify(program, chip, f"<{self.file.document.source.name} after {name}>")

    def after(self, binary: Binary) -> None:
        if not isinstance(self.file.program, Graph):
            # Values come out right in program order, whatever the waits.
            require_no_hazards(Launch(binary))


@keeps_warnings
def capture_text(path: str, options: Options) -> Workload:
    """Read a file of graph or tile IR as a workload."""
    if options.train:
        raise Error(f"{path} is IR, which has no backward pass to add. Leave out --train.")
    if options.has_links:
        raise Error(f"{path} is IR, which cannot be shared out. Leave out --chips and --topology.")
    for name in (*BUILD_OPTIONS, "dtype", "dynamic", "routing_skew"):
        if getattr(options, name) not in (None, ()):
            raise OptionNotTaken(path, name, ", since its types are written in it")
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
    inputs, program = _Inputs(file, options.seed), file.program
    return Workload(
        path,
        replace(options, weights=has_values),
        program,
        Metadata(example_inputs=inputs if has_values else None, has_weights=has_values),
        verifier=_FileVerifier(file),
    )


class _Inputs(Sequence[np.ndarray]):
    """The example inputs, which are drawn when asked for, after the file has been verified.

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


def _integer_limit(program: pipeline.IR, port: Port) -> int:
    """Return what the input's elements should stay below, in case they are indices."""
    lookups = list(_lookups(program))
    own = [limit for name, limit in lookups if name == port.view.value.name]
    return min(own or [_INTEGER_INPUT_LIMIT, *(limit for _, limit in lookups)])


def _lookups(program: pipeline.IR) -> Iterator[tuple[str, int]]:
    """Return the limit of each, with the value that holds its indices where that is known."""
    if isinstance(program, Graph):
        lookups = (access.lookup for op in program.ops() for access in (*op.inputs, op.output))
        return ((each.indices.value.name, each.limit) for each in lookups if each)
    every = (command for function in program.functions for command in commands(function.body))
    return (("", c.gather.limit) for c in every if isinstance(c, isa.Transfer) and c.gather)
