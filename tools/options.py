"""The choices, other than the chip, that decide what a model is compiled to."""

from dataclasses import asdict, dataclass
from typing import Any

from npucc.compiler.optimizations import MAX_LEVEL, chosen
from npucc.errors import Error, suggestion

DTYPES = ("fp32", "bf16", "fp16", "int8")


@dataclass(frozen=True)
class Options:
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None  # None keeps the model's own types
    weights: bool = True
    seed: int = 0
    optimize: int = MAX_LEVEL
    enable: tuple[str, ...] = ()  # optimisations beyond the level's
    disable: tuple[str, ...] = ()
    autotune: bool = False
    mapping: str | None = None  # a file of schedules

    def __post_init__(self) -> None:
        chosen(self.optimize, self.enable, self.disable)
        if self.dtype is not None and self.dtype not in DTYPES:
            raise Error(
                f"There is no dtype {self.dtype!r}.{suggestion(str(self.dtype), DTYPES)} "
                f"Use one of {', '.join(DTYPES)}."
            )

    def to_dict(self) -> dict[str, Any]:
        """The `options` of a report, which gives the seed apart."""
        items = ((name, value) for name, value in asdict(self).items() if name != "seed")
        return {name: list(value) if isinstance(value, tuple) else value for name, value in items}
