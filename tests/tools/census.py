"""Every causal family of transformers, small, through a prefill and a decode step.

`python -m tests.tools.census [FAMILY...]` prints a verdict for each. Without names, it also writes
docs/reference/tested-language-models.md.
"""

import copy
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import npucc

PAGE = Path(__file__).parents[2] / "docs" / "reference/tested-language-models.md"
HEADING = "# Tested language models"
PROMPT, CONTEXT, LAYERS = 11, 16, 2
TOLERANCE = 2e-3  # of the largest logit
MOST_PARAMETERS = 30_000_000

# Settings by the names that families give them. Only those that a config has are changed.
SIZES = {
    64: "hidden_size d_model n_embd n_embed dim embed_dim embedding_size emb_dim"
    " word_embed_proj_dim input_embedding_size output_embedding_size"
    " lru_width embedding_dim hidden_size_global",
    96: "intermediate_size ffn_dim n_inner d_inner dff ffn_hidden_size decoder_ffn_dim d_ff"
    " encoder_ffn_dim intermediate_size_mlp dense_intermediate_size dim_ff",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size",
    16: "head_dim v_head_dim kv_channels dim_head d_head attention_head_size global_head_dim"
    " linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input swa_head_dim"
    " linear_head_dim qk_head_dim index_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size"
    " sliding_window attention_chunk_size window_size attention_window_size laurel_rank"
    " chunk_size mamba_chunk_size index_topk indexer_budget",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads"
    " encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts"
    " linear_num_value_heads indexer_n_heads num_decoder_attention_heads"
    " num_encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads top_k_experts"
    " num_kv_heads kv_n_heads zero_expert_num num_experts_per_token moe_top_k",
    1: "num_expert_group n_shared_experts n_group topk_group n_groups mamba_n_groups"
    " first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    101: "unpadded_vocab_size vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers".split()  # noqa: SIM905
UNSET = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts".split()  # noqa: SIM905
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_d_head": 16}
# What the common names do not settle.
OWN = {
    "bamba": MAMBA_HEADS | {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "kolibri1_1": {"index_layers": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
    "zamba2": {
        "mamba_headdim": 16,
        "attention_head_dim": 32,
        "hybrid_layer_ids": [1],
        "num_key_value_heads": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
    "falcon_h1": MAMBA_HEADS | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": MAMBA_HEADS | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "xmod": {"default_language": "en_XX"},
}


def small_settings(config):
    """Give a config's settings, with small sizes and one layer of each kind."""
    settings = copy.deepcopy(config.to_dict())
    depth = next((settings[name] for name in DEPTHS if type(settings.get(name)) is int), 0)
    lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth > LAYERS}
    kinds = [*zip(*(map(str, each) for each in lists.values()), strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    kept += [n for n in range(depth) if n not in kept][: max(LAYERS - len(kept), 0)]
    settings |= {name: [values[n] for n in sorted(kept)] for name, values in lists.items()}
    settings.pop("per_layer_config", None)
    settings |= OWN.get(config.model_type, {})
    for name, value in [
        item for item in settings.items() if item[0] not in OWN.get(config.model_type, {})
    ]:
        if name in config.sub_configs and value:
            settings[name] = small_settings(getattr(config, name))
        elif name in DEPTHS and value:
            settings[name] = len(kept)
        elif (name in SMALL and type(value) is int and value) or (
            name in SMALL and value is None and name in UNSET
        ):
            settings[name] = SMALL[name]
        elif re.search("token_(id|index)$", name) and value is not None:
            settings[name] = min(value, 100) if isinstance(value, int) else 100
    if settings.get("qk_rope_head_dim"):  # latent attention has a key for every head
        settings |= {"head_dim": 8, "num_key_value_heads": 4}
    return settings | {
        k: v for k, v in {"is_decoder": True, "initializer_range": 0.1}.items() if k in settings
    }


def build(family):
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[family]
    settings = small_settings(kind())
    config = kind(**{name: value for name, value in settings.items() if name != "model_type"})
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{size:,} parameters at small width")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for matrix in (each for each in model.parameters() if each.dim() > 1 and not each.any()):
        torch.nn.init.normal_(matrix, std=0.1)  # a router of zeros would leave every choice a tie
    return model


def own_logits(model, tokens):
    """Give transformers' logits after the prompt, and after one more token."""
    with torch.no_grad():
        first = model(tokens[:, :-1], use_cache=True)
        cache = getattr(first, "cache", None)
        second = model(tokens) if cache is None else model(tokens[:, -1:], cache=cache)
        return [first.logits[:, -1], second.logits[:, -1]]


def our_logits(folder, tokens):
    step = partial(npucc.compile_llm, f"hf:{folder}", "edge", seq=PROMPT, context=CONTEXT, batch=2)
    prefill, decode = step(phase="prefill"), step(phase="decode")
    first = prefill.run(tokens[:, :-1])
    decode.write_state(prefill.read_state())
    return [first, decode.run(tokens[:, -1:], torch.tensor(PROMPT))]


def verdict(family):
    """Give `runs`, `refused`, `wrong`, `crashed` or `not built`, and a reason."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = torch.randint(3, 99, (2, PROMPT + 1), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = build(family)
            model.save_pretrained(folder)
            wanted = own_logits(type(model).from_pretrained(folder), tokens)
        except Exception as error:
            return "not built", f"{type(error).__name__}: {error}"
        try:
            got = our_logits(folder, tokens)
        except npucc.Error as error:
            return "refused", str(error).replace(f"hf:{folder}", "It")
        except Exception as error:
            return "crashed", f"{type(error).__name__}: {error}"
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(got, wanted, strict=True)]
    return ("runs", "") if max(errors) <= TOLERANCE else ("wrong", f"errors of {errors}")


def section(verdicts):
    def named(wanted):
        return ", ".join(f"`{name}`" for name, (kind, _) in verdicts.items() if kind == wanted)

    counts = {
        kind: [each for each, _ in verdicts.values()].count(kind)
        for kind in ("runs", "not built", "wrong")
    }
    built = len(verdicts) - counts["not built"]
    rows = (
        f"| `{name}` | {re.sub(r'/[^ ]*/', '', ' '.join(reason.split())).split('. ')[0]} |"
        for name, (kind, reason) in verdicts.items()
        if kind not in ("runs", "not built")
    )
    return "\n\n".join(
        (
            HEADING,
            f"`python -m tests.tools.census` builds each causal family of transformers "
            f"{transformers.__version__} at small width and depth, runs a prefill and a decode "
            "step on the simulated chip, and compares their logits with transformers' own. Of "
            f"{built} families, {counts['runs']} run ({counts['runs'] / built:.0%}) and "
            f"{counts['wrong']} are wrong.",
            f"These run: {named('runs')}.",
            "\n".join(("| Refused | Why |", "|---|---|", *rows)),
            "transformers does not build or run these from a shrunk default config: "
            f"{named('not built')}.\n",
        )
    )


if __name__ == "__main__":
    families, verdicts = sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    with ProcessPoolExecutor(2) as pool:
        for family, (kind, reason) in zip(families, pool.map(verdict, families), strict=True):
            verdicts[family] = kind, reason
            print(f"{family}: {kind} {' '.join(reason.split())[:400]}", flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(section(verdicts), encoding="utf-8")
    sys.exit(any(kind in ("wrong", "crashed") for kind, _ in verdicts.values()))
