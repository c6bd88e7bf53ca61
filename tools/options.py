"""The choices, other than the chip, that decide what a model is compiled to."""

from dataclasses import asdict, dataclass
from typing import Any

from npucc.errors import Error, suggestion

DTYPES = ("fp32", "bf16", "fp16", "int8")


@dataclass(frozen=True)
class Options:
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None  # None keeps the model's own types
    weights: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in DTYPES:
            raise Error(
                f"There is no dtype {self.dtype!r}.{suggestion(str(self.dtype), DTYPES)} "
                f"Use one of {', '.join(DTYPES)}."
            )

    def to_dict(self) -> dict[str, Any]:
        """The `options` of a report, which gives the seed apart."""
        return {name: value for name, value in asdict(self).items() if name != "seed"}
