"""Models that come quantised give the values of their dequantised form."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import npucc
from tests.support import Function, chip, randn, run_checked
from tests.tools.llm.families import saved, transformers

GROUP = 16
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # that lie in the nibbles of a word


def words(fields):
    """Pack the last axis, from the low bits."""
    return (fields.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def integers(weight):
    (rows, columns), groups = weight.shape, weight.shape[1] // GROUP
    codes, zeros = torch.randint(16, (rows, columns)), torch.randint(7, 10, (rows, groups))
    return codes, zeros, (torch.rand(rows, groups) * 0.02 + 0.01).half()


def gptq(weight):
    codes, zeros, scales = integers(weight)
    owners = torch.randperm(weight.shape[1]) // GROUP
    tensors = {"qweight": words(codes).t(), "qzeros": words(zeros.t() - 1), "scales": scales.t()}
    return tensors | {"g_idx": owners.int()}, (codes - zeros[:, owners]) * scales[:, owners].float()


def awq(weight):
    codes, zeros, scales = integers(weight)
    packed = (
        words(x.t().unflatten(1, (-1, 8))[..., AWQ_COLUMNS].flatten(1)) for x in (codes, zeros)
    )
    values = (codes - zeros.repeat_interleave(GROUP, 1)) * scales.float().repeat_interleave(
        GROUP, 1
    )
    return dict(zip(("qweight", "qzeros"), packed, strict=True)) | {"scales": scales.t()}, values


def fp8(weight):
    codes = (weight * 100).to(torch.float8_e4m3fn)
    scales = torch.rand(weight.shape[0] // GROUP, weight.shape[1] // GROUP) * 0.01 + 0.005
    values = codes.float() * torch.kron(scales, torch.ones(GROUP, GROUP))
    return {"weight": codes, "weight_scale_inv": scales}, values


def compressed(weight):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    codes, _, scales = integers(weight)
    tensors = {"weight_packed": helpers.pack_to_int32((codes - 8).to(torch.int8), 4)}
    tensors |= {"weight_scale": scales.float(), "weight_shape": torch.tensor(weight.shape)}
    return tensors, (codes - 8) * scales.float().repeat_interleave(GROUP, 1)


INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": GROUP}
KINDS = {
    "gptq": (gptq, {"bits": 4, "group_size": GROUP, "sym": False, "desc_act": True}),
    "awq": (awq, {"bits": 4, "group_size": GROUP, "version": "gemm"}),
    "fp8": (fp8, {"weight_block_size": [GROUP, GROUP]}),
    "compressed-tensors": (
        compressed,
        {"config_groups": {"g": {"weights": INT4}}, "ignore": ["lm_head"]},
    ),
}


def rewritten(folder, tensors, settings):
    save_file({k: t.contiguous() for k, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def checkpoint(method, folder, family="llama"):
    """Give the dequantised model, and the name of its quantised form."""
    (store, settings), spec = KINDS[method], saved(family, folder)[1]
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in plain.items():
        if weight.dim() == 2 and ".layers." in key and ".gate." not in key:
            tensors, plain[key] = store(weight)
            stored |= {key.removesuffix("weight") + name: each for name, each in tensors.items()}
        else:
            stored[key] = weight
    save_file(plain, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    rewritten(folder, stored, settings | {"quant_method": method})
    return model, spec


def assert_runs_as(model, spec, most_share):
    tokens = torch.randint(100, (1, 8))
    program = npucc.compile_llm(spec, "edge", phase="prefill", seq=8, dtype="fp32")
    torch.testing.assert_close(
        program.run(tokens), model(tokens).logits[:, -1], atol=1e-4, rtol=1e-4
    )
    bare = npucc.compile_llm(spec, "edge", phase="prefill", seq=8, dtype="fp32", weights=False)
    sizes = [each.binary.manifest.constant_bytes for each in (program, bare)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)
    assert sizes[0] < most_share * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize(
    ("method", "family"),
    [*((each, "llama") for each in KINDS), pytest.param("awq", "mixtral", marks=pytest.mark.long)],
)
def test_a_checkpoint_runs_as_it_is_stored(method, family, tmp_path):
    assert_runs_as(*checkpoint(method, tmp_path, family), most_share=0.5)


@pytest.mark.long
def test_the_experts_of_gpt_oss_run_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 101}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(
        **sizes, **counts, num_local_experts=4, num_experts_per_tok=2
    )
    model = transformers.GptOssForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for key, weight in model.named_parameters():
        if key.endswith("_proj"):
            experts, inputs, outputs = stored.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
    rewritten(tmp_path, stored, {"quant_method": "mxfp4"})
    assert_runs_as(model, f"hf:{tmp_path}", most_share=0.5)


@pytest.mark.parametrize("damage", ["missing", "short", "unknown"])
def test_a_damaged_checkpoint_is_refused_with_the_tensor(damage, tmp_path):
    spec, name = checkpoint("awq", tmp_path)[1], "model.layers.1.mlp.up_proj"
    tensors = load_file(tmp_path / "model.safetensors")
    scales = tensors.pop(f"{name}.scales")
    tensors |= {} if damage == "missing" else {f"{name}.scales": scales[1:]}
    method = "aqlm" if damage == "unknown" else "awq"
    (tmp_path / "model.safetensors").unlink()
    rewritten(tmp_path, tensors, KINDS["awq"][1] | {"quant_method": method})
    with pytest.raises(npucc.Error, match="by 'aqlm'" if damage == "unknown" else name):
        npucc.run(spec)


def test_graphs_of_pt2e_run_as_they_are():
    pytest.importorskip("torch.ao.quantization.fx._decomposed")
    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    class Reference(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randint(-127, 127, (32, 64), dtype=torch.int8))
            self.register_buffer("scales", torch.rand(32) / 100)

        def forward(self, x):
            x = ops.dequantize_per_tensor(
                ops.quantize_per_tensor(x, 0.03, 5, *limits), 0.03, 5, *limits
            )
            return x @ ops.dequantize_per_channel(self.codes, self.scales, None, 0, *limits).t()

    report = run_checked(Reference(), randn(8, 64), config=chip("edge"))
    assert report["memory"]["weight_bytes"] < 32 * 64 * 1.2


def test_the_int8_of_torchao_runs_as_it_is():
    quantization = pytest.importorskip("torchao.quantization")
    for kind in ("Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"):
        model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU()).eval()
        quantization.quantize_(model, getattr(quantization, kind)())
        report = run_checked(model, randn(32, 64), config=chip("edge"))
        assert report["memory"]["weight_bytes"] < 64 * 64 * 1.3


def test_unsigned_codes_multiply_signed_weights():
    lhs, rhs = torch.randint(256, (32, 40)), torch.randint(-128, 128, (40, 24))
    run_checked(Function(torch._int_mm), lhs.to(torch.uint8), rhs.to(torch.int8))


def test_a_models_own_fp8_is_multiplied_directly_or_expanded():
    a, b = (randn(32, 32, seed=seed).to(torch.float8_e4m3fn) for seed in (1, 2))
    one = torch.ones(())
    model = Function(lambda a, b, s: torch._scaled_mm(a, b.t(), s, s, out_dtype=torch.float32))
    for overrides, kind in (({"array.rates.fp8": 2}, "fp8"), (None, "fp32")):
        report = run_checked(model, a, b, one, config=chip("edge", overrides))
        assert list(report["events"]["macs"]) == [kind]
