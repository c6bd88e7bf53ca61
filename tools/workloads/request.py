"""What is asked of a model loader, and what it gives back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from npucc.compiler.formats.choice import Checkpoint, Rule
from npucc.tools.run.options import OptionNotTaken
from npucc.tools.workloads.paging import Paging


@dataclass(frozen=True)
class Request:
    """A MODEL with its options."""

    spec: str
    options: Mapping[str, Any]
    """Those of `batch`, `seq` and a language model's options that the user gave."""
    seed: int
    weights: bool
    dtype: str | None = None
    chips: int = 1  # to split the model over
    train: bool = False  # whether the model is about to be trained
    paging: Paging | None = None  # if it is a language model that is about to be served
    prefers_step: bool = False  # if it is a language model, even without a phase
    has_layout: bool = False  # `chips` alone then does not ask for a language model's step

    def refuse_options_but(self, taken: Collection[str], advice: str = "") -> None:
        """Refuse each option that was given and that the model does not take."""
        for option in self.options:
            if option not in taken:
                raise OptionNotTaken(self.spec, option, advice)


@dataclass(frozen=True)
class Objective:
    """How a built-in model trains: its loss is `loss(module, output, *labels)`."""

    loss: Callable[..., Tensor]
    labels: tuple[Tensor, ...]


class Sharded(Protocol):
    """A module as it is split over several chips."""

    @property
    def chips(self) -> int: ...

    @property
    def cache_parts(self) -> int:
        """The number of parts into which the second axis of its state is cut."""

    def of(self, rank: int) -> nn.Module:
        """Give the module that the chip of this rank runs."""


@dataclass(frozen=True)
class Model:
    """A module with its example call, `module(*inputs, **kwargs)`."""

    module: nn.Module
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The `batch` and `seq` that it was built with, where it takes them."""
    objective: Objective | None = None
    argument: int | None = None
    """If set, the last input is the program's launch argument, and this is its value."""
    parts: Sharded | None = None
    """If it is split over several chips."""
    dtype: str | None = None
    """The `--dtype` that it already has, if its loader has seen to that."""
    state: tuple[str, ...] = ()
    """Buffers that users can read and write between runs, even if a run does not change them."""
    dynamic_shapes: Any = None
    """As for `torch.export.export`."""
    formats: Sequence[Rule] = ()
    """The formats that its layers came with."""
    checkpoint: Checkpoint = field(default_factory=dict)
    """The codes that its weights came with."""
