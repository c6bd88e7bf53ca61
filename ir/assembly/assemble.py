"""Assembly text to a verified binary."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npucc.errors import Error
from npucc.ir.assembly.directives import Directives
from npucc.ir.assembly.instructions import InstructionReader
from npucc.ir.assembly.syntax import Node, kind
from npucc.ir.assembly.values import ValueReader
from npucc.ir.binary import Binary
from npucc.ir.manifest import Tensor
from npucc.ir.text.source import Source
from npucc.ir.verify_code import CodeError, verify_code


def assemble(source: Source, overrides: Mapping[str, Any] | None = None) -> Binary:
    """Assemble text to a verified binary.

    `overrides` sets keys of the chip. A compiled program's weights are not in its text.
    """
    reader = ValueReader(source)
    directives, statements, labels = _sorted_lines(reader)
    declared = Directives(reader, directives, labels, overrides or {})
    manifest = declared.read()
    if not statements:
        raise source.error(len(source.text.rstrip()), "there are no instructions", 1)
    layers = {layer.name: number for number, layer in enumerate(manifest.layers)}
    code = tuple(map(InstructionReader(reader, labels, layers).read, statements))
    try:
        verify_code(code, len(manifest.layers), [entry.pc for entry in manifest.entries])
    except CodeError as error:
        raise reader.error(statements[error.pc], error.cause) from error
    needs_examples = any(layer.affects_addresses for layer in manifest.layers)
    if needs_examples or manifest.state or len(declared.constants) != manifest.constant_bytes:
        return Binary(manifest, code)
    return Binary(manifest, code, np.frombuffer(bytes(declared.constants), np.uint8))


def with_weights(binary: Binary, donor: Binary, donor_name: str) -> Binary:
    """Give `binary` the constants, state and example indices of the one it was dumped from."""
    if donor.constants is None:
        raise Error(f"{donor_name} has no weights. Compile it again with them.")
    if len(donor.constants) != binary.manifest.constant_bytes:
        raise Error(
            f"{donor_name} has {len(donor.constants):,} bytes of weights, and the program needs "
            f"{binary.manifest.constant_bytes:,}. Name the binary that it was dumped from."
        )
    inputs = {each.name: (each.shape, each.dtype.numpy) for each in binary.manifest.inputs}
    for name, example in donor.example_inputs.items():
        if inputs.get(name) != (example.shape, example.dtype):
            raise Error(
                f"{donor_name} has example indices for an input '{name}' that the program lacks, "
                "or has in another shape. Name the binary that it was dumped from."
            )
    if _summary(binary.manifest.state) != _summary(donor.manifest.state):
        raise Error(f"{donor_name} has other state. Name the binary that it was dumped from.")
    ours, theirs = (each.manifest.mesh for each in (binary, donor))
    if ours.has_weights_by_rank and ours.chips != len(donor.other_ranks) + 1:
        raise Error(f"{donor_name} is for {theirs.chips} chip(s). Name the binary that was dumped.")
    return replace(donor, manifest=binary.manifest, code=binary.code)


def _summary(tensors: Sequence[Tensor]) -> dict[str, object]:
    return {tensor.name: (tensor.shape, tensor.dtype) for tensor in tensors}


def _sorted_lines(reader: ValueReader) -> tuple[list[Node], list[Node], dict[str, int]]:
    """Return the directives, the instructions, and where the labels point.

    Numbers are for people.
    """
    directives: list[Node] = []
    statements: list[Node] = []
    labels: dict[str, int] = {}
    for line in reader.lines():
        head = line.children[0]
        if kind(line) == "statement":
            (directives if kind(head) == "DIRECTIVE" else statements).append(line)
        elif head in labels:
            raise reader.error(head, f"the label '{head}' is defined twice")
        elif kind(head) == "NAME":
            labels[str(head)] = len(statements)
    return directives, statements, labels
