"""Refuses a step that its chips cannot hold, before the time is spent to export it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from npucc.compiler.frontend.user_code import tensors_of, without_values
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.quantities import size
from npucc.tools.workloads.llm.experts import RoutedExperts
from npucc.tools.workloads.llm.parallel import ShardedStep, chip_counts
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.llm.weights import BITS, MAX_GROUP, Quantized

# A suggestion leaves this much for activations and the padding of tiles.
_HEADROOM = 1.05


@dataclass(frozen=True)
class _Need:
    """The DRAM that one chip needs for a step."""

    weight_bytes: int
    cache_bytes: int

    @staticmethod
    def of(step: LanguageStep, chips: int) -> "_Need":
        if chips > 1:
            step = ShardedStep(without_values(step), chips).of(0)
        return _Need(_bytes(tensors_of(step.model)), _bytes(step.cache.buffers()))

    @property
    def size_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes


def require_fits(step: LanguageStep, chips: int, config: Config, name: str) -> None:
    """Refuse a step whose weights and cache overfill DRAM. The compiler counts activations."""
    need, capacity_bytes = _Need.of(step, chips), config.dram.capacity_bytes
    if need.size_bytes <= capacity_bytes:
        return
    ways = [*_ways_out(step, chips, need, capacity_bytes / _HEADROOM), "a larger dram.capacity"]
    where = f" on each of {chips} chips" if chips > 1 else ""
    raise Error(
        f"{name} needs {need.size_bytes:,} bytes of DRAM{where}"
        f" ({size(need.weight_bytes)} of weights, {size(need.cache_bytes)} of cache), and "
        f"'{config.name}' has {capacity_bytes:,}. Use {'; or '.join(ways)}."
    )


def _ways_out(step: LanguageStep, chips: int, need: _Need, room_bytes: float) -> Iterator[str]:
    """Suggest the least of each single change that is enough, or else say that it helps."""
    more = [count for count in chip_counts(step) if count > chips]
    if enough := next((n for n in more if _Need.of(step, n).size_bytes <= room_bytes), None):
        yield f"--chips {enough}"
    elif more:
        yield f"more --chips (up to {more[-1]}, which is not enough alone)"
    smaller = {name: _quantized(step, need, bits) for name, bits in BITS.items()}
    if fitting := [name for name, each in smaller.items() if each.size_bytes <= room_bytes]:
        yield f"--weight-dtype {fitting[0]}"
    elif (least_bytes := smaller["int4"].size_bytes) < need.size_bytes:
        yield f"--weight-dtype int4 (about {size(least_bytes)}, which is not enough alone)"
    if any(t.is_floating_point() and t.itemsize > 2 for t in step.cache.buffers()):
        yield "--dtype bf16, which halves it"
    if (tokens := int((room_bytes - need.weight_bytes) / need.cache_bytes * step.context)) > 0:
        yield f"a --context up to {tokens}, or a smaller --batch"


def _quantized(step: LanguageStep, need: _Need, bits: int) -> _Need:
    scale_bytes, saved_bytes = next(step.cache.buffers()).itemsize, 0.0
    for module in step.model.modules():
        if isinstance(module, Quantized):
            saved_bytes += module.codes.nbytes * (1 - bits / module.bits)
        elif isinstance(module, nn.Linear | RoutedExperts):
            for weight in (each for each in module.parameters(False) if each.dim() > 1):
                saved_bytes += weight.nbytes - weight.numel() * (bits / 8 + scale_bytes / MAX_GROUP)
    share = 1 - saved_bytes / _bytes(tensors_of(step.model))
    return replace(need, weight_bytes=round(need.weight_bytes * share))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
