"""Each format against the libraries that define it, and what it does to bytes and time."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import npucc
from npucc.ir import minifloats
from npucc.ir.scalar import OPERATIONS
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.workloads.named import capture_named
from tests.support import Function, captured, check_of, chip, randn, run_checked
from tests.tools.llm.families import saved

TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
EVERY_FORMAT = [
    *({"dtype": each} for each in ("fp8", "fp8e5m2", "mxfp8", "mxfp4")),
    *({"weight_dtype": each} for each in ("int8", "int4", "fp8", "mxfp8", "mxfp4", "nvfp4")),
    {"sparsity": "2:4"},
    {"sparsity": "2:8", "weight_dtype": "int4"},
    {"sparsity": "1:4", "dtype": "int8"},
]
NATIVE = {f"array.rates.{name}": 2 for name in ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4")}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", TYPES)
def test_rounding_is_that_of_ml_dtypes_at_codes_ties_and_overflow(name):
    kind, rounding = TYPES[name], OPERATIONS[f"round_{name}"].function
    codes = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8).view(kind).astype("f")
    values = np.unique(codes[np.isfinite(codes)])
    ties = (values[1:] + values[:-1]) / 2
    for x in (values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)):
        np.testing.assert_array_equal(rounding(x), x.astype(kind).astype("f"))
    beyond = np.array([values[-1] * 1.2, np.inf, -1e30], "f")
    assert rounding(beyond).tolist() == [values[-1], values[-1], values[0]]
    assert np.isnan(rounding(np.float32("nan")))


def test_every_four_bit_code_decodes_as_in_ml_dtypes():
    codes = np.arange(16, dtype=np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype("f")
    assert minifloats.e2m1_value(codes.astype("f")).tobytes() == values.tobytes()
    assert minifloats.e2m1_code(values).tolist() == codes.tolist()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_the_chip_decodes_every_eight_bit_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    got = npucc.compile(Function(lambda x: x.float()), (codes,), "edge").run(codes)
    want = codes.view(torch.uint8).numpy().view(getattr(ml_dtypes, str(dtype)[6:])).astype("f")
    np.testing.assert_array_equal(got.numpy(), want)


def by_torchao(x, name):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    if name == "nvfp4":
        from torchao.prototype.mx_formats import nvfp4_tensor as nv

        scale = nv.per_tensor_amax_to_scale(x.abs().max())
        return nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)
    element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
    return mx.MXTensor.to_mx(x, element, 32).dequantize(x.dtype)


def stored_weight(layer, **options):
    eye = torch.eye(layer.in_features)
    return npucc.compile(layer, (eye,), "edge", **options).run(eye).t()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_weights_are_those_of_torchao(name):
    layer = nn.Linear(96, 24, bias=False)
    layer.weight.data *= torch.logspace(-1, 1, 96)
    want = by_torchao(layer.weight.detach(), name)
    torch.testing.assert_close(stored_weight(layer, weight_dtype=name), want, atol=0, rtol=1e-6)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_activations_are_those_of_torchao(name):
    a, b = (randn(8, 64, seed=seed).bfloat16() for seed in (1, 2))
    program = npucc.compile(Function(lambda a, b: a @ b.t()), (a, b), "edge", dtype=name)
    want = by_torchao(a, name).float() @ by_torchao(b, name).float().t()
    torch.testing.assert_close(program.run(a, b), want.bfloat16())


@pytest.mark.parametrize(("name", "limit", "inputs"), [("int4", 7, 256), ("int8", 127, 7)])
def test_grouped_integers_round_to_the_nearest_step(name, limit, inputs):
    layer = nn.Linear(inputs, 5, bias=False)
    groups = layer.weight.detach().unflatten(1, (-1, min(inputs, 128)))
    steps = groups.abs().amax(2, True) / limit
    want = ((groups / steps).round() * steps).flatten(1)
    torch.testing.assert_close(stored_weight(layer, weight_dtype=name), want)


@pytest.mark.parametrize(("kept", "among"), [(2, 4), (1, 4), (3, 8), (1, 2), (8, 16)])
def test_pruning_keeps_the_largest(kept, among):
    layer = nn.Linear(48, 5, bias=False)
    groups = layer.weight.detach().unflatten(1, (-1, among))
    least = groups.abs().topk(kept).values[..., -1:]
    want = (groups * (groups.abs() >= least)).flatten(1)
    assert torch.equal(stored_weight(layer, sparsity=f"{kept}:{among}"), want)


def small(kind, folder, **options):
    if kind == "llama":
        spec = saved("llama", folder)[1]
        return capture_named(spec, Options(phase="decode", seq=9, context=16, **options))
    if kind == "mlp":
        model = nn.Sequential(nn.Linear(100, 64), nn.GELU(), nn.Linear(64, 10))
        return captured(model, randn(16, 100), **options)
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 8, 3, 2)
    return captured(nn.Sequential(*layers), randn(2, 3, 7, 7), **options)


@pytest.mark.parametrize("kind", ["mlp", "cnn", pytest.param("llama", marks=pytest.mark.long)])
@pytest.mark.parametrize("options", EVERY_FORMAT, ids=lambda each: "-".join(each.values()))
def test_each_format_passes_and_a_planted_fault_fails(kind, options, tmp_path):
    source = small(kind, tmp_path, **options)
    program = source.compile(chip("edge", NATIVE if kind == "mlp" else None))
    check = check_of(source, program)
    assert check.passed and check.accuracy["snr_db"] < 60
    places = program.binary.manifest.allocations
    codes = [each for each in places if ".codes" in each.name and "on_chip" not in each.name][-1]
    constants = program.binary.constants.copy()
    constants[codes.address :][: codes.size_bytes // 4] ^= 8
    assert check_of(source, Program(replace(program.binary, constants=constants))).passed is False


@pytest.mark.parametrize(("name", "family"), [("fp8", "llama"), ("int8", "mistral")])
def test_a_narrow_cache_goes_from_prefill_to_decode(name, family, tmp_path):
    model, spec = saved(family, tmp_path)
    tokens = torch.randint(101, (2, 10))
    prefill, decode = (
        npucc.compile_llm(spec, "edge", phase=phase, batch=2, seq=7, context=16, kv_dtype=name)
        for phase in ("prefill", "decode")
    )
    prefill.run(tokens[:, :7])
    decode.write_state(state := prefill.read_state())
    assert {each.itemsize for each in state.values() if each.dim()} == {1}
    logits = torch.stack([decode.run(tokens[:, n : n + 1], torch.tensor(n)) for n in (7, 8, 9)], 1)
    want = model(tokens).logits[:, 7:]
    assert 1e-4 < (logits - want).norm() / want.norm() < 0.3


def timed(layer, rows, config, overrides=None, **options):
    x = torch.randn(rows, layer.in_features)
    return npucc.simulate(npucc.compile(layer, (x,), config, overrides, **options)).to_dict()


def test_an_array_with_the_format_expands_nothing():
    layer, options = nn.Linear(512, 512), {"dtype": "mxfp4", "weights": False}
    plain, native = (timed(layer, 512, "edge", each, **options) for each in (None, NATIVE))
    assert plain["formats"]["expansion_cycles"] > 0 == native["formats"]["expansion_cycles"]
    assert (plain["formats"]["expanded"], native["formats"]["direct"]) == (["mxfp4"], ["mxfp4"])
    assert native["cycles"] < 0.75 * plain["cycles"]
    assert native["energy"]["mac_joules"] < plain["energy"]["mac_joules"] / 4


def test_sparse_weights_are_found_where_the_array_takes_them():
    layer = nn.Linear(256, 256, bias=False)
    layer.weight.data[:, torch.arange(256) % 4 < 2] = 0
    dense, sparse = (
        run_checked(layer, randn(256, 256), config=chip("edge", each), dtype="bf16")
        for each in (None, {"array.sparsity": "2:4"})
    )
    assert sparse["macs"] == dense["macs"] // 2 and sparse["cycles"] < 0.7 * dense["cycles"]
    assert sparse["memory"]["weight_bytes"] == 0.5625 * 2 * 256 * 256


def test_blocks_of_zeros_are_skipped_on_any_chip():
    layer, mask = nn.Linear(256, 256), torch.rand(8, 8) < 0.25
    config = chip("edge", {"scratchpad.bytes_per_cycle": 512, "clock": "100MHz"})  # array-bound
    dense = run_checked(layer, randn(1024, 256), config=config)
    layer.weight.data *= torch.kron(mask, torch.ones(32, 32))
    sparse = run_checked(layer, randn(1024, 256), config=config)
    assert sparse["macs"] == dense["macs"] * mask.sum().item() // 64
    assert sparse["units"]["matrix"]["busy"] < 0.4 * dense["units"]["matrix"]["busy"]


def test_zeros_in_activations_are_gated_or_skipped():
    layer, x = nn.Linear(256, 1024, bias=False), randn(256, 256)
    wide = {"scratchpad.bytes_per_cycle": 512}
    x[:, 64:] = 0
    plain, gated, skipped = (
        run_checked(layer, x, config=chip("edge", wide | {"array.zeros": way}))
        for way in (None, "gate", "skip")
    )
    assert gated["cycles"] == plain["cycles"]
    assert gated["energy"]["mac_joules"] == pytest.approx(plain["energy"]["mac_joules"] / 4, 0.01)
    assert skipped["macs"] == plain["macs"] // 4 and skipped["cycles"] < plain["cycles"]


@pytest.mark.parametrize(("ratio", "theirs"), [("1:1", 3519), ("2:4", 1759), ("1:4", 879)])
def test_sparse_cycles_are_those_of_scale_sim(ratio, theirs, tmp_path):
    (tmp_path / "t.csv").write_text(f"Layer, M, N, K, Sparsity,\nfc, 64, 64, 128, {ratio},\n")
    (tmp_path / "c.cfg").write_text(
        "[architecture_presets]\nArrayHeight: 16\nArrayWidth: 16\nIfmapSramSzkB: 512\n"
        "FilterSramSzkB: 512\nOfmapSramSzkB: 512\nDataflow: ws\n[sparsity]\nSparsitySupport: true\n"
    )
    report = npucc.run(str(tmp_path / "t.csv"), tmp_path / "c.cfg").to_dict()
    assert report["check"]["passed"] and report["units"]["matrix"]["busy"] == theirs + 1


def test_a_file_chooses_by_layer(tmp_path):
    model, path = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 64)), tmp_path / "formats.yaml"

    def constants(text):
        path.write_text(text)
        source = captured(model, randn(4, 128), weight_dtype="int4", formats=path)
        return {value.name: value.dtype.label for value in source.graph.constants}

    found = constants("layers:\n  '1': {weight-dtype: FP8}\n")
    assert [found[name] for name in found if name.endswith("codes")] == ["int8", "fp8"]
    assert sum(name.endswith("codes") for name in constants("layers: {'1': none}")) == 1
    for text, message in (
        ("layers:\n  head: none", "line 2: no module is called 'head'"),
        ("layers:\n  '1': {dtyp: fp8}", "Did you mean 'dtype'"),
        ("layers:\n  '1': {sparsity: 4:2}", "expected N:M"),
        ("format_version: 9\nlayers: {'1': none}", "Upgrade npucc"),
    ):
        with pytest.raises(npucc.Error, match=message):
            constants(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_dtype": "int4"}, "multiplies by no weights"),
        ({"kv_dtype": "fp8"}, "keeps no cache"),
        ({"sparsity": "2:4", "train": True}, "takes no --sparsity"),
        ({"sparsity": "2:5"}, "expected N:M"),
    ],
)
def test_a_format_without_effect_is_refused(options, message):
    with pytest.raises(npucc.Error, match=message):
        npucc.run("gemm:8x8x8", weights=False, **options)
