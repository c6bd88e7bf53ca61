"""Hugging Face causal models as steps. Import this only once transformers is known to be there."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.pytorch_utils import Conv1D

from npucc.errors import Error
from npucc.tools.workloads.llm.experts import RoutedExperts
from npucc.tools.workloads.llm.plan import Plan, Split
from npucc.tools.workloads.llm.step import CacheAccess, LanguageStep

_STYLES = {"colwise": Split.OUTPUTS, "rowwise": Split.INPUTS}
# What stays whole, and the embedding, which is split by its columns whatever the plan says.
_IGNORED_STYLES = ("replicated_with_grad_allreduce", "embedding_rowwise", "embedding_colwise")
# For the kinds of model that transformers has no plan for.
_OWN_SPLITS = {"gpt2": {"*.c_attn": Split.QKV, "*.c_fc": Split.OUTPUTS, "*.c_proj": Split.INPUTS}}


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


class HubStep(LanguageStep):
    def logits(self, tokens: Tensor, cache: CacheAccess) -> Tensor:
        model: Any = self.model
        count = model.config.get_text_config().num_hidden_layers
        layers = Cache(layers=[_Layer(cache, number) for number in range(count)])
        return model(input_ids=tokens, cache=layers, use_cache=True, logits_to_keep=1).logits[:, -1]

    def plan(self) -> Plan:
        return plan_of(self.model)


def plan_of(model: Any) -> Plan:
    """From the tensor-parallel plan in the model's config."""
    config = model.config.get_text_config()
    name = f"A {config.model_type} model"
    styles = config.base_model_tp_plan or {}
    splits = dict(_OWN_SPLITS.get(config.model_type, {}))
    for pattern, style in styles.items():
        if style in _STYLES:
            is_kv = pattern.endswith((".k_proj", ".v_proj"))
            splits[f"*{pattern}"] = Split.KV_HEADS if is_kv else _STYLES[style]
        elif style not in _IGNORED_STYLES and ".experts" not in pattern:
            raise Error(
                f"{name} splits '{pattern}' as '{style}', and npucc splits only by heads and "
                "columns. Run it on one chip."
            )
    if not splits:
        raise Error(f"{name} has no tensor-parallel plan in transformers. Run it on one chip.")
    paths = {module: path for path, module in model.named_modules()}
    splits[paths[model.get_input_embeddings()]] = Split.EMBEDDING
    splits[paths[model.get_output_embeddings()]] = Split.VOCABULARY
    heads = config.num_attention_heads
    return Plan(splits, heads, getattr(config, "num_key_value_heads", None) or heads)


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
