"""Hugging Face causal models as steps. Import this only once transformers is known to be there."""

import warnings
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.pytorch_utils import Conv1D

from npucc.errors import Error
from npucc.tools.workloads.llm.experts import RoutedExperts
from npucc.tools.workloads.llm.plan import Plan, Split
from npucc.tools.workloads.llm.step import CacheAccess, LanguageStep
from npucc.tools.workloads.llm.weights import QuantizedLinear

_STYLES = {"colwise": Split.OUTPUTS, "rowwise": Split.INPUTS}
# What stays whole, and the embedding, which is split by its columns whatever the plan says.
_IGNORED_STYLES = ("replicated_with_grad_allreduce", "embedding_rowwise", "embedding_colwise")
# For the kinds of model that transformers has no plan for.
_OWN_SPLITS = {"gpt2": {"*.c_attn": Split.QKV, "*.c_fc": Split.OUTPUTS, "*.c_proj": Split.INPUTS}}
_GATED_SPLITS = {"gate_proj": Split.OUTPUTS, "up_proj": Split.OUTPUTS, "down_proj": Split.INPUTS}
_USUAL_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
}


class _Layer(CacheLayerMixin):
    is_compileable = True
    is_sliding = False  # a window is left to the mask, and the cache keeps every token

    def __init__(self, cache: CacheAccess, number: int) -> None:
        super().__init__()
        self._cache, self._number, self.is_initialized = cache, number, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing, since the step owns the tensors."""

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
    """Say how the model is split, from the tensor-parallel plan in its config."""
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
    for module, path in paths.items():
        # Plans tend to forget the shared experts, which are feed-forward networks like any other.
        if _is_gated_network(module):
            splits |= {f"{path}.{name}": split for name, split in _GATED_SPLITS.items()}
    splits[paths[model.get_input_embeddings()]] = Split.EMBEDDING
    splits[paths[model.get_output_embeddings()]] = Split.VOCABULARY
    heads = config.num_attention_heads
    return Plan(splits, heads, getattr(config, "num_key_value_heads", None) or heads)


def _is_gated_network(module: nn.Module) -> bool:
    """Tell whether a module's only weights are the three layers of a gated feed-forward network."""
    children = dict(module.named_children())
    is_linear = (isinstance(children.get(n), nn.Linear | QuantizedLinear) for n in _GATED_SPLITS)
    names = (name.partition(".")[0] for name, _ in module.named_parameters())
    return all(is_linear) and all(name in _GATED_SPLITS for name in names)


def remove_towers(model: Any) -> list[str]:
    """Take out the encoders of images and audio, which text never reaches, and give their paths."""
    config, removed = model.config, list[str]()
    parts = (getattr(config, name, None) for name in config.sub_configs)
    kinds = {type(part) for part in parts} - {type(config.get_text_config())}
    for path, module in list(model.named_modules()):
        is_inside = any(path.startswith(f"{tower}.") for tower in removed)
        is_tower = isinstance(module, PreTrainedModel) and type(module.config) in kinds
        if is_tower and not is_inside:
            model.set_submodule(path, nn.Identity())
            removed.append(path)
    return removed


def as_linear(module: nn.Module) -> nn.Module | None:
    """Give the `Linear` that equals GPT-2's transposed layer, to be quantised and cut."""
    if not isinstance(module, Conv1D):
        return None
    linear = nn.Linear(1, 1, device="meta")
    linear.weight, linear.bias = nn.Parameter(module.weight.detach().T.contiguous()), module.bias
    return linear


def route_experts(model: Any, name: str) -> None:
    """Replace the model's experts, whose grouped products have shapes that depend on the data."""
    others = []
    for path, module in list(model.named_modules()):
        if _has_usual_experts(module):
            routed = RoutedExperts(module.gate_up_proj, module.down_proj, module.act_fn)
            model.set_submodule(path, routed.train(module.training))
        elif all(hasattr(module, key) for key in _USUAL_EXPERTS):
            module.config._experts_implementation = "batched_mm"
            others.append(type(module).__name__)
    if others:
        warnings.warn(
            f"The experts of {name} ({others[0]}) are laid out in a way of their own, so each "
            "token reads its experts' weights for itself, which is slow for many tokens.",
            stacklevel=2,
        )


def _has_usual_experts(module: Any) -> bool:
    if any(getattr(module, key, None) is not wanted for key, wanted in _USUAL_EXPERTS.items()):
        return False
    is_plain_gate = module._apply_gate.__name__ == "_default_apply_gate"
    return is_plain_gate and isinstance(module.act_fn, nn.Module)
