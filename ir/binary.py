"""A compiled program: all that the simulator needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.configs.validation import canonical_key
from npucc.errors import Error
from npucc.ir.isa import MAX_ARGUMENT, Instruction
from npucc.ir.manifest import Manifest


@dataclass(frozen=True, eq=False)
class Part:
    """What a chip other than the first holds of a model that is split over several."""

    constants: np.ndarray
    initial_state: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Binary:
    manifest: Manifest
    code: tuple[Instruction, ...]  # every core starts at instruction 0
    # The first `constant_bytes` of DRAM. None in a binary that can only be timed.
    constants: np.ndarray | None = None
    # Example values of the inputs that addresses depend on, so that gathers are timed truly.
    steering_inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    initial_state: Mapping[str, np.ndarray] = field(default_factory=dict)  # there with constants
    other_parts: tuple[Part, ...] = ()  # from rank 1 on; there with constants

    @cached_property
    def config(self) -> Config:
        """The chip that this was compiled for."""
        if "extends" in map(canonical_key, self.manifest.config):
            raise Error("A binary holds its whole config, and cannot extend another file.")
        return load_config(self.manifest.config)

    def of_rank(self, rank: int) -> "Binary":
        """The same code, with the weights and state of that chip."""
        if not rank or not self.other_parts:
            return self
        return replace(self, **vars(self.other_parts[rank - 1]), other_parts=())

    def with_part(self, other: "Binary") -> "Binary":
        """With the weights and state of `other` as those of the next rank."""
        assert other.code == self.code and other.constants is not None
        part = Part(other.constants, other.initial_state)
        return replace(self, other_parts=(*self.other_parts, part))

    @property
    def argument(self) -> int:
        """What every core finds in the argument register when it starts."""
        return next((each.argument for each in self.manifest.inputs if each.argument), 0)

    def with_argument(self, value: int) -> "Binary":
        """The same program, to be launched with another argument."""
        inputs = list(self.manifest.inputs)
        place = next((n for n, each in enumerate(inputs) if each.argument is not None), None)
        if place is None:
            raise Error("The program takes no launch argument. A decode step does: its position.")
        context = self.manifest.origin.options.get("context")
        most = context - 1 if isinstance(context, int) else MAX_ARGUMENT
        if not 0 <= value <= most:
            raise Error(f"'{inputs[place].name}' must be from 0 to {most:,}, not {value:,}.")
        inputs[place] = inputs[place].model_copy(update={"argument": value})
        manifest = self.manifest.model_copy(update={"inputs": tuple(inputs)})
        return replace(self, manifest=manifest)

    def launched_on(self, inputs: Sequence[np.ndarray]) -> "Binary":
        """The program with the launch argument that is among these inputs, if it takes one."""
        for tensor, array in zip(self.manifest.inputs, inputs, strict=False):
            if tensor.argument is not None and array.size == 1 and array.dtype.kind == "i":
                return self.with_argument(int(array.item()))
        return self

    def check_runs_on(self, config: Config) -> None:
        """Refuse a chip of another architecture, or with too little DRAM."""
        compiled_for = self.config.architecture()
        differences = [
            f"{key} is {value}, not {compiled_for[key]}"
            for key, value in config.architecture().items()
            if value != compiled_for[key]
        ]
        if differences:
            raise Error(
                f"The binary was compiled for another architecture: in '{config.name}', "
                f"{'; '.join(differences)}. Compile the model again for this chip."
            )
        check_fits_dram(self.manifest.dram_bytes, config)


def check_fits_dram(needed_bytes: int, config: Config) -> None:
    if needed_bytes > config.dram.capacity_bytes:
        raise Error(
            f"The model needs {needed_bytes:,} bytes of DRAM and '{config.name}' has "
            f"{config.dram.capacity_bytes:,}. Raise dram.capacity, or use a smaller batch or dtype;"
            " for a language model, also more --chips, a shorter --context, or a --weight-dtype."
        )
