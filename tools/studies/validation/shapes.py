"""The sizes of the language models that were measured, from their configs on the hub."""


def _sizes(width: int, hidden: int, heads: int, kv_heads: int, **more: int) -> dict[str, int]:
    return {"width": width, "hidden": hidden, "heads": heads, "kv_heads": kv_heads} | more


MODELS = {
    "gpt2": _sizes(768, 3072, 12, 12, layers=12, vocabulary=50_257),
    "qwen2.5-0.5b": _sizes(896, 4864, 14, 2, layers=24, vocabulary=151_936),
    "smollm2-135m": _sizes(576, 1536, 9, 3, layers=30, vocabulary=49_152),
}

_QWEN3_EXPERTS = _sizes(2048, 768, 32, 4, head_width=128, experts=128, experts_per_token=8)
LAYERS = {
    "llama3_8b": _sizes(4096, 14336, 32, 8),
    "qwen3_8b": _sizes(4096, 12288, 32, 8),
    "gemma2_2b": _sizes(2304, 9216, 8, 4, head_width=256, window=4096),
    "gemma3_1b": _sizes(1152, 6912, 4, 1, head_width=256, window=512),
    "mixtral_8x7b": _sizes(4096, 14336, 32, 8, experts=8, experts_per_token=2),
    "qwen3_30b": _QWEN3_EXPERTS,
    "qwen3_vl_moe": _QWEN3_EXPERTS,
    "llama4_scout": _sizes(5120, 8192, 40, 8, experts=16, experts_per_token=1, shared_experts=1),
    "qwen35_9b": _sizes(4096, 12288, 32, 32, linear=1),
}
WITH_HEAD_NORMS = {"qwen3_8b", "qwen3_30b", "qwen3_vl_moe", "gemma3_1b", "llama4_scout"}
WITH_OUTPUT_NORMS = {"gemma2_2b", "gemma3_1b"}
