"""One run of a binary. Executing, checking for hazards and timing all take this same value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral

import numpy as np

from npucc.errors import Error, suggestion
from npucc.ir.binary import Binary
from npucc.ir.isa import Load


@dataclass(frozen=True, eq=False)
class Launch:
    """A binary, where it starts, its arguments, and the indices that its gathers will find."""

    binary: Binary
    entry: str | None = None  # the manifest's first, if None
    arguments: Mapping[str, int] = field(default_factory=dict)  # the others have their defaults
    # Each core's index stream, as `sequencer` describes it; on several chips, either one chip's or
    # those of each in turn. Without them, timing spreads gathers evenly.
    indices: Sequence[np.ndarray] | None = None
    # The stream of the sequencer's table, as an execution found it: one chip's, or each one's.
    tables: Sequence[np.ndarray] | None = None
    # Without that, the contents of some tables, by name. The manifest's draws give the others.
    given_tables: Mapping[str, np.ndarray] = field(default_factory=dict)

    # By layer, the MACs without a zero operand, if an execution has counted them.
    live_macs: Mapping[int, int] | None = None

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

    @cached_property
    def loads_tables(self) -> bool:
        return any(type(each) is Load and each.to_table for each in self.binary.code)

    @cached_property
    def table(self) -> np.ndarray:
        """The stream of the sequencer's table, on the first chip."""
        if self.tables is not None:
            return self.tables[0]
        if not self.loads_tables:
            return np.empty(0, np.int64)
        from npucc.backend_sim.drawing import drawn_stream  # which runs a launch's sequencer

        return drawn_stream(replace(self, tables=[np.empty(0, np.int64)]))

    @property
    def has_drawn_tables(self) -> bool:
        """Whether seeded values stand in for any data that decide how long loops run."""
        names = (draw.name for draw in self.binary.manifest.draws)
        return self.tables is None and any(name not in self.given_tables for name in names)

    def with_arguments(self, values: Mapping[str, int]) -> "Launch":
        return replace(self, arguments={**self.arguments, **values})

    def on_inputs(self, inputs: Sequence[np.ndarray]) -> "Launch":
        """Take the arguments and tables that these inputs, in the manifest's order, carry."""
        values: dict[str, int] = {}
        tables, drawn = dict(self.given_tables), {draw.name for draw in self.binary.manifest.draws}
        for tensor, array in zip(self.binary.manifest.inputs, inputs, strict=False):
            is_scalar = array.size == 1 and array.dtype.kind == "i" and not tensor.sizes
            if is_scalar and tensor.name in self.argument_values:
                values[tensor.name] = int(array.item())
            if tensor.name in drawn:
                tables[tensor.name] = array
            for name, size in zip(tensor.sizes, array.shape, strict=False):
                if name and values.setdefault(name, size) != size:
                    raise Error(
                        f"Input '{tensor.name}' has {size:,} along the axis '{name}', and an "
                        f"earlier input has {values[name]:,}. Give them the same size."
                    )
        return replace(self.with_arguments(values), given_tables=tables)

    def of_chips(self, chips: int) -> list["Launch"]:
        """Give each chip's launch. Chips that gather alike share the first one's very object."""
        cores = self.binary.config.cores
        if self.indices is None or len(self.indices) == cores:
            return [self] * chips
        tables = self.tables or [self.table] * chips
        streams = [[tables[rank], *self.indices[rank * cores :][:cores]] for rank in range(chips)]
        first, *others = (replace(self, tables=own[:1], indices=own[1:]) for own in streams)
        return [
            first if all(map(np.array_equal, own, streams[0])) else launch
            for own, launch in zip(streams, (first, *others), strict=True)
        ]


def _require_among(noun: str, name: str, names: Sequence[str]) -> None:
    if name not in names:
        advice = f"Use {' or '.join(names)}." if names else "It has none; leave it out."
        raise Error(f"The program has no {noun} '{name}'.{suggestion(name, names)} {advice}")
