"""Refuses a step that its chips cannot hold, before the time is spent to export it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from torch import Tensor, nn

from npucc.compiler.formats.choice import Rule, choice_for
from npucc.compiler.frontend.user_code import tensors_of, without_values
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.quantities import size
from npucc.tools.workloads.formats import storage_of
from npucc.tools.workloads.llm.parallel import ShardedStep, chip_counts
from npucc.tools.workloads.llm.step import LanguageStep

# A suggestion leaves this much for activations and the padding of tiles.
_HEADROOM = 1.05


@dataclass(frozen=True)
class _Need:
    """The DRAM that one chip needs for a step."""

    weight_bytes: int
    cache_bytes: int

    @staticmethod
    def of(step: LanguageStep, chips: int, rules: Sequence[Rule]) -> "_Need":
        if chips > 1:
            step = ShardedStep(without_values(step), chips).of(0)
        choose, weight_bytes = (
            cache(partial(choice_for, rules=rules)),
            _bytes(tensors_of(step.model)),
        )
        for path, module in step.model.named_modules() if rules else ():
            choice = choose(path)
            form = choice.weights.format if choice.weights else choice.activations
            kept, among = choice.sparsity or (1, 1)
            for weight in () if isinstance(module, nn.Embedding) else module.parameters(False):
                size_bytes = weight.numel() * form.bits / 8 if form else weight.nbytes
                weight_bytes -= round(weight.nbytes - size_bytes * kept / among) * (
                    weight.dim() > 1
                )
        is_narrow = any(rule.changes.get("cache") for rule in rules)
        buffers = step.cache.buffers()
        return _Need(
            weight_bytes, sum(map(Tensor.numel, buffers)) if is_narrow else _bytes(buffers)
        )

    @property
    def size_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes


def require_fits(
    step: LanguageStep, chips: int, config: Config, name: str, rules: Sequence[Rule]
) -> None:
    """Refuse a step whose weights and cache overfill DRAM. The compiler counts activations."""
    need, capacity_bytes = _Need.of(step, chips, rules), config.dram.capacity_bytes
    if need.size_bytes <= capacity_bytes:
        return
    ways = [*_ways_out(step, chips, rules, capacity_bytes / _HEADROOM), "a larger dram.capacity"]
    where = f" on each of {chips} chips" if chips > 1 else ""
    raise Error(
        f"{name} needs {need.size_bytes:,} bytes of DRAM{where}"
        f" ({size(need.weight_bytes)} of weights, {size(need.cache_bytes)} of cache), and "
        f"'{config.name}' has {capacity_bytes:,}. Use {'; or '.join(ways)}."
    )


def _ways_out(
    step: LanguageStep, chips: int, rules: Sequence[Rule], room_bytes: float
) -> Iterator[str]:
    """Suggest the least of each single change that is enough, or else say that it helps."""
    need = _Need.of(step, chips, rules)
    more = [count for count in chip_counts(step) if count > chips]
    if enough := next((n for n in more if _Need.of(step, n, rules).size_bytes <= room_bytes), None):
        yield f"--chips {enough}"
    elif more:
        yield f"more --chips (up to {more[-1]}, which is not enough alone)"
    smaller = {
        name: _Need.of(step, chips, [*rules, Rule("*", {"weights": storage_of(name)})])
        for name in ("int8", "int4")
    }
    if fitting := [name for name, each in smaller.items() if each.size_bytes <= room_bytes]:
        yield f"--weight-dtype {fitting[0]}"
    elif (least_bytes := smaller["int4"].size_bytes) < need.size_bytes:
        yield f"--weight-dtype int4 (about {size(least_bytes)}, which is not enough alone)"
    if any(t.is_floating_point() and t.itemsize > 2 for t in step.cache.buffers()):
        yield "--dtype bf16, which halves it"
    if (tokens := int((room_bytes - need.weight_bytes) / need.cache_bytes * step.context)) > 0:
        yield f"a --context up to {tokens}, or a smaller --batch"


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
