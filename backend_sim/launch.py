"""One run of a binary. Executing, checking for hazards and timing all take this same value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral

import numpy as np

from npucc.errors import Error, suggestion
from npucc.ir.binary import Binary


@dataclass(frozen=True, eq=False)
class Launch:
    """A binary, where it starts, its arguments, and the indices that its gathers will find."""

    binary: Binary
    entry: str | None = None  # the manifest's first, if None
    arguments: Mapping[str, int] = field(default_factory=dict)  # the others have their defaults
    # Each core's index stream, as `sequencer` describes it; on several chips, either one chip's or
    # those of each in turn. Without them, timing spreads gathers evenly.
    indices: Sequence[np.ndarray] | None = None

    def __post_init__(self) -> None:
        manifest = self.binary.manifest
        if self.entry is not None:
            _require_among("entry", self.entry, [entry.name for entry in manifest.entries])
        declared = {argument.name: argument for argument in manifest.arguments}
        for name, value in self.arguments.items():
            _require_among("launch argument", name, list(declared))
            least, most = declared[name].least, declared[name].most
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                shown = f"{value:,}" if isinstance(value, Integral) else repr(value)
                raise Error(f"'{name}' must be from {least:,} to {most:,}, not {shown}.")

    @cached_property
    def entry_pc(self) -> int:
        entries = self.binary.manifest.entries
        return next(entry.pc for entry in entries if self.entry in (None, entry.name))

    @cached_property
    def argument_values(self) -> dict[str, int]:
        """The value of every argument, by its name."""
        declared = self.binary.manifest.arguments
        return {each.name: int(self.arguments.get(each.name, each.default)) for each in declared}

    def with_arguments(self, values: Mapping[str, int]) -> "Launch":
        return replace(self, arguments={**self.arguments, **values})

    def on_inputs(self, inputs: Sequence[np.ndarray]) -> "Launch":
        """Take the arguments that these inputs carry. They are in the manifest's order."""
        given = zip(self.binary.manifest.inputs, inputs, strict=False)
        return self.with_arguments(
            {
                tensor.name: int(array.item())
                for tensor, array in given
                if tensor.name in self.argument_values
                and array.size == 1
                and array.dtype.kind == "i"
            }
        )

    def of_chips(self, chips: int) -> list["Launch"]:
        """Give each chip's launch. Chips that gather alike share the first one's very object."""
        cores = self.binary.config.cores
        if self.indices is None or len(self.indices) == cores:
            return [self] * chips
        streams = [self.indices[rank * cores :][:cores] for rank in range(chips)]
        first = replace(self, indices=streams[0])
        return [
            first if all(map(np.array_equal, own, streams[0])) else replace(self, indices=own)
            for own in streams
        ]


def _require_among(noun: str, name: str, names: Sequence[str]) -> None:
    if name not in names:
        advice = f"Use {' or '.join(names)}." if names else "It has none; leave it out."
        raise Error(f"The program has no {noun} '{name}'.{suggestion(name, names)} {advice}")
