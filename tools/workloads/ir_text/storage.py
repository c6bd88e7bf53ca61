"""`.mlir` files, and the `.weights.npz` beside each with its constants, state and examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npucc import files
from npucc.compiler.pipeline import IR
from npucc.compiler.verify import first_fault
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.dtypes import DType
from npucc.ir.graph import Graph
from npucc.ir.space import Space
from npucc.ir.text.constant_form import is_by_reference
from npucc.ir.text.document import Document, Header, parse_ir, print_ir
from npucc.ir.text.source import Source
from npucc.ir.tile import commands
from npucc.tools.run import archives

Examples = Mapping[str, np.ndarray]  # by the name of the input

_INPUT_PREFIX = "inputs/"
_STATE_PREFIX = "state/"


@dataclass(frozen=True)
class IrFile:
    document: Document
    program: IR  # the document's, with the elements of its constants where there are any
    examples: Examples

    @property
    def has_weights(self) -> bool:
        state = (port.initial for port in self.program.inputs if port.is_state)
        return None not in (*self.program.constants.values(), *state)

    def verify(self, config: Config) -> None:
        """Raise an error at the first op that is ill-formed, or wrong for this chip."""
        document = self.document
        header = document.header
        for key, wanted, found in (
            ("cores", header.cores, config.cores),
            ("scratchpad_bytes", header.scratchpad_bytes, config.scratchpad.size_bytes),
        ):
            if wanted and wanted != found:
                raise document.error(
                    document.program,
                    f"this was written for {key} = {wanted}, and '{config.name}' has {found}. Name "
                    "its chip with -c and --set, or print it again for this one.",
                )
        if not isinstance(document.program, Graph) and not header.cores:
            raise document.error(document.program, "npu.program needs 'cores = ...'")
        if fault := first_fault(document.program, config):
            raise document.error(*fault)


def header_for(program: IR, config: Config) -> Header:
    """Return what `program` has built in of its chip.

    Addresses across the scratchpads need their size.
    """
    if isinstance(program, Graph):
        spaces = {value.space for value in program.addresses}
    else:
        every = (command for function in program.functions for command in commands(function.body))
        spaces = {command.space for command in every if isinstance(command, isa.Transfer)}
    if spaces & {Space.SCRATCHPADS, Space.DISTRIBUTED}:
        return Header(cores=config.cores, scratchpad_bytes=config.scratchpad.size_bytes)
    return Header() if isinstance(program, Graph) else Header(cores=config.cores)


def read_ir(path: str, weights: bool = True) -> IrFile:
    """Parse a file, or standard input for -, and open the weights that it names."""
    document = parse_ir(Source.read(path))
    program, name = document.program, document.header.weights
    if not weights or not name:
        return IrFile(document, program, {})
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise document.error(program, "'weights' must name a file in this one's folder, or below")
    weights_path = Path(path).parent / name
    try:
        arrays = archives.open_arrays(weights_path)
    except Error as error:
        advice = "To go on without values, delete 'weights' here."
        raise document.error(program, f"{error} {advice}") from error

    def array(key: str, shape: tuple[int, ...], dtype: DType, subject: object) -> np.ndarray:
        if key not in arrays:
            raise document.error(subject, f"{weights_path} has no array '{key}'")
        found = arrays[key].astype(arrays[key].dtype.newbyteorder("="), copy=False)
        if found.shape != shape or found.dtype not in (dtype.numpy, dtype.compute.numpy):
            has = f"{found.dtype} of shape {list(found.shape)}"
            raise document.error(subject, f"in {weights_path}, '{key}' is {has}")
        return found.astype(dtype.numpy, copy=False)

    constants = dict(program.constants)
    for value, key in document.references.items():
        constants[value] = _giving(array(key, value.shape, value.dtype, value))
    examples = {
        port.name: array(_INPUT_PREFIX + port.name, port.view.shape, port.view.dtype, port)
        for port in program.inputs
        if _INPUT_PREFIX + port.name in arrays
    }
    inputs = tuple(
        replace(p, initial=_giving(array(_STATE_PREFIX + p.name, p.view.shape, p.view.dtype, p)))
        if p.is_state
        else p
        for p in program.inputs
    )
    return IrFile(document, replace(program, inputs=inputs, constants=constants), examples)


def _giving(array: np.ndarray) -> Callable[[], np.ndarray]:
    return lambda: array


def write_ir(
    path: str, program: IR, header: Header, examples: Examples, generic: bool
) -> Path | None:
    """Write the text, and the weights file if there are values to put in it. Returns that file."""
    large = {v.name: load for v, load in program.constants.items() if is_by_reference(v, load)}
    large |= {_STATE_PREFIX + port.name: port.initial for port in program.inputs if port.is_state}
    names = {port.name for port in program.inputs}
    arrays = {_INPUT_PREFIX + name: array for name, array in examples.items() if name in names}
    if None in large.values() or not (large or arrays) or files.is_stream(path):
        files.write_text(path, print_ir(program, header, generic))
        return None
    weights_path = Path(path).with_suffix(".weights.npz")
    text = print_ir(program, replace(header, weights=weights_path.name), generic)
    with files.atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))
        file.flush()  # so that a full disk cannot leave the old text beside the new weights
        archives.write_arrays(
            weights_path, arrays | {k: load() for k, load in large.items() if load}
        )
    return weights_path
