"""Hugging Face causal models as steps. Import this only once transformers is known to be there."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.pytorch_utils import Conv1D

from npucc.tools.llm.experts import RoutedExperts
from npucc.tools.llm.step import CacheAccess, Step


class _Layer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False  # a window is left to the mask, and the cache keeps every token

    def __init__(self, cache: CacheAccess, number: int) -> None:
        super().__init__()
        self._cache, self._number, self.is_initialized = cache, number, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The step owns the tensors."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._cache.update(self._number, key_states, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._cache.key_count(query_length), 0

    def get_seq_length(self) -> Any:
        return self._cache.start

    def get_max_length(self) -> int:
        return self._cache.context


class HubStep(Step):
    def logits(self, tokens: Tensor, cache: CacheAccess) -> Tensor:
        model: Any = self.model
        count = model.config.get_text_config().num_hidden_layers
        layers = Cache(layers=[_Layer(cache, number) for number in range(count)])
        return model(input_ids=tokens, cache=layers, use_cache=True, logits_to_keep=1).logits[:, -1]


def in_own_terms(module: Any) -> nn.Module | None:
    """The equal of one of transformers' modules that npucc can route or quantise."""
    if isinstance(module, Conv1D):
        linear = nn.Linear(1, 1, device="meta")
        linear.weight, linear.bias = (
            nn.Parameter(module.weight.detach().T.contiguous()),
            module.bias,
        )
        return linear
    layout = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
    if all(getattr(module, name, None) is wanted for name, wanted in layout.items()):
        is_plain_gate = module._apply_gate.__name__ == "_default_apply_gate"
        if is_plain_gate and isinstance(module.act_fn, nn.Module):
            return RoutedExperts(module.gate_up_proj, module.down_proj, module.act_fn)
    return None
