"""How the modules of a language model are split over chips."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from npucc.errors import Error
from npucc.quantities import size
from npucc.tools.workloads.llm.experts import RoutedExperts

_LARGE_SHARE = 0.05  # of what a chip would hold if all were split


class Split(Enum):
    OUTPUTS = auto()
    KV_HEADS = auto()  # outputs, of which several chips hold the same if there are too few heads
    QKV = auto()  # outputs that are the queries, keys and values in turn
    INPUTS = auto()  # the results are summed
    EXPERTS = auto()  # their hidden columns; the results are summed
    VOCABULARY = auto()  # outputs, padded to equal parts; the results are gathered
    EMBEDDING = auto()  # its columns; the results are gathered


@dataclass(frozen=True)
class Plan:
    """How a model is split. Modules that it does not name are whole on every chip."""

    splits: Mapping[str, Split]  # by patterns of module paths
    heads: int
    kv_heads: int

    def split_of(self, path: str, module: nn.Module) -> Split | None:
        if isinstance(module, RoutedExperts):
            return Split.EXPERTS
        return next((each for name, each in self.splits.items() if fnmatchcase(path, name)), None)

    def chip_counts(self, model: nn.Module) -> list[int]:
        """List the numbers of chips among which the heads and columns divide evenly."""
        sizes = {self.heads}
        for path, module in model.named_modules():
            if (split := self.split_of(path, module)) in (Split.INPUTS, Split.EXPERTS):
                sizes.add(split_weight(module, split).shape[-1])
        return [
            chips
            for chips in range(1, self.heads + 1)
            if not any(each % chips for each in sizes)
            and not (self.kv_heads % chips and chips % self.kv_heads)
        ]

    def require_even(self, model: nn.Module, chips: int, name: str) -> None:
        if chips not in (counts := self.chip_counts(model)):
            raise Error(
                f"The {self.heads} heads, {self.kv_heads} key heads and feed-forward columns of "
                f"{name} do not divide among {chips} chips. Use --chips with one of "
                f"{', '.join(map(str, counts))}."
            )

    def warn_of_whole_weights(self, model: nn.Module, chips: int, name: str) -> None:
        """Name the large weights that every chip holds, and computes with, in full."""
        whole, total_bytes = Counter[str](), 0
        # A model for images too has layers outside its decoder, which no step runs.
        decoder: Any = getattr(model, "get_decoder", lambda: model)
        running = set(decoder().modules())
        for path, module in model.named_modules():
            size_bytes = sum(each.nbytes for each in module.parameters(False) if each.dim() > 1)
            total_bytes += size_bytes
            if module in running and not self.split_of(path, module):
                whole[re.sub(r"\.\d+\b", ".*", path)] += size_bytes
        if whole.total() > _LARGE_SHARE * total_bytes / chips:
            large = [path for path, n in whole.most_common(3) if n > _LARGE_SHARE * whole.total()]
            warnings.warn(
                f"Each chip holds {size(whole.total())} of the {size(total_bytes)} of weights of "
                f"{name} whole, since no plan splits them: {', '.join(large)}.",
                stacklevel=2,
            )


def split_weight(module: nn.Module, split: Split) -> Any:
    return getattr(module, "down_proj" if split is Split.EXPERTS else "weight")
