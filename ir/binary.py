"""A compiled program: all that the simulator needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.configs.validation import canonical_key
from npucc.errors import Error
from npucc.ir.footprint import bytes_by_stage
from npucc.ir.isa import Collective, Instruction, Unit, Vector
from npucc.ir.manifest import Manifest


@dataclass(frozen=True, eq=False)
class RankWeights:
    """The constants and initial state of one chip, where each has its own."""

    constants: np.ndarray
    initial_state: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Binary:
    manifest: Manifest
    code: tuple[Instruction, ...]
    # The first `constant_bytes` of DRAM. None in a binary that can only be timed.
    constants: np.ndarray | None = None
    # Example values of the inputs that addresses depend on, so that gathers are timed truly.
    example_inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    initial_state: Mapping[str, np.ndarray] = field(default_factory=dict)  # there with constants
    other_ranks: tuple[RankWeights, ...] = ()  # from rank 1 on; there with constants
    # What its units compute, by their names. Plugins give these, and no file holds them.
    unit_functions: Mapping[str, Callable[..., np.ndarray]] = field(default_factory=dict)

    @cached_property
    def units(self) -> dict[str, Unit]:
        return {x.unit.name: x.unit for x in self.code if isinstance(x, Vector) and x.unit}

    @cached_property
    def has_layout(self) -> bool:
        """Whether it has a pipeline, collectives along mesh axes, or transfers with the host."""
        collectives = (each for each in self.code if isinstance(each, Collective))
        return bool(self.manifest.tasks) or any(
            x.axes or x.pattern.is_with_host for x in collectives
        )

    @cached_property
    def config(self) -> Config:
        """The chip that this was compiled for."""
        if "extends" in map(canonical_key, self.manifest.config):
            raise Error("A binary holds its whole config, and cannot extend another file.")
        return load_config(self.manifest.config)

    def of_rank(self, rank: int) -> "Binary":
        """Give the same code with the weights and state of the chip of this rank."""
        if not rank or not self.other_ranks:
            return self
        return replace(self, **vars(self.other_ranks[rank - 1]), other_ranks=())

    def with_rank(self, other: "Binary") -> "Binary":
        """Add the weights and state of `other`, which has the same code, as the next rank's."""
        assert other.code == self.code and other.constants is not None
        weights = RankWeights(other.constants, other.initial_state)
        return replace(self, other_ranks=(*self.other_ranks, weights))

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
        check_fits_dram(self.chip_dram_bytes, config)

    @cached_property
    def chip_dram_bytes(self) -> int:
        """The DRAM that a chip needs. A stage of a pipeline holds only a part of the tensors."""
        if not self.manifest.tasks:
            return self.manifest.dram_bytes
        return max(sum(stage.values()) for stage in bytes_by_stage(self.manifest))


class DoesNotFit(Error):
    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


def check_fits_dram(needed_bytes: int, config: Config) -> None:
    if needed_bytes > config.dram.capacity_bytes:
        raise DoesNotFit(
            f"The model needs {needed_bytes:,} bytes of DRAM and '{config.name}' has "
            f"{config.dram.capacity_bytes:,}. Raise dram.capacity, or use a smaller batch or dtype;"
            " for a language model, also more --chips, a shorter --context, or a --weight-dtype.",
            needed_bytes,
        )
