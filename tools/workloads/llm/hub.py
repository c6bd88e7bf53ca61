"""Hugging Face causal models as steps. Import this only once transformers is known to be there."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.pytorch_utils import Conv1D

from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.errors import Error
from npucc.tools.workloads.llm.cache import CacheAccess
from npucc.tools.workloads.llm.experts import RoutedExperts
from npucc.tools.workloads.llm.hub_cache import hub_cache
from npucc.tools.workloads.llm.plan import Plan, Split
from npucc.tools.workloads.llm.step import LanguageStep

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


class HubStep(LanguageStep):
    """A step of one of transformers' models, which is called as its own `generate` would."""

    needs_mask = False  # to go on from a cache, as it would make one whose shape is the position

    def logits(self, tokens: Tensor, cache: CacheAccess, **sources: Tensor) -> Tensor:
        model: Any = self.model
        config, taken = model.config, inspect.signature(model.forward).parameters
        call = {**sources, "cache": hub_cache(config, cache, tokens.shape[1]), "use_cache": True}
        call |= {"logits_to_keep": 1} if "logits_to_keep" in taken else {}
        prefix = "decoder_" * config.is_encoder_decoder
        if cache.position is not None and config.is_encoder_decoder:
            batch, _, length, _ = cache.layer(0).get_buffer("source_keys").shape
            unread = torch.zeros(
                batch,
                length,
                config.get_text_config(decoder=True).hidden_size,
                dtype=model.dtype,
                device=tokens.device,
            )
            call["encoder_outputs"] = BaseModelOutput(unread)
        has_keys = any(name.endswith("keys") for name, _ in self.cache.named_buffers())
        if cache.position is not None and has_keys and (cache.is_ragged or self.needs_mask):
            positions = cache.positions(tokens).expand_as(tokens)
            slots = torch.arange(cache.context, device=tokens.device)
            call[f"{prefix}attention_mask"] = slots <= positions[:, -1:]
            if f"{prefix}position_ids" in taken:
                call[f"{prefix}position_ids"] = positions
            elif cache.is_ragged:
                raise NotImplementedError("it takes no position_ids, which --positions needs")
        return model(**{f"{prefix}input_ids": tokens}, **call).logits[:, -1]

    def own_logits(self, tokens: Tensor, cached: int, **sources: Tensor) -> Tensor:
        """Give what transformers, with its own cache, makes of the tokens after `cached`."""
        model: Any = self.model
        name = "decoder_" * model.config.is_encoder_decoder + "input_ids"
        with torch.no_grad(), traceable_grouped_mm():
            output = model(**{name: tokens[:, : cached or None]}, **sources, use_cache=True)
            if cached:
                again = sources if model.config.is_encoder_decoder else {}
                output = model(
                    **{name: tokens[:, cached:]}, **again, cache=output.cache, use_cache=True
                )
        return output.logits[:, -1]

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
    is_linear = (isinstance(children.get(n), nn.Linear) for n in _GATED_SPLITS)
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


def route_experts(model: Any) -> None:
    """Put experts of the usual layout into our own module, which can be quantised and cut."""
    for path, module in list(model.named_modules()):
        if _has_usual_experts(module):
            routed = RoutedExperts(module.gate_up_proj, module.down_proj, module.act_fn)
            model.set_submodule(path, routed.train(module.training))


def _has_usual_experts(module: Any) -> bool:
    if any(getattr(module, key, None) is not wanted for key, wanted in _USUAL_EXPERTS.items()):
        return False
    is_plain_gate = module._apply_gate.__name__ == "_default_apply_gate"
    return is_plain_gate and isinstance(module.act_fn, nn.Module)
