"""Right programs pass the value check, wrong ones fail it, and it says when it cannot tell."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import npucc
from npucc.backend_sim.execution import cluster, core
from npucc.backend_sim.sequencer import LAYER
from npucc.compiler.frontend import optimizers
from npucc.compiler.frontend.ops.registry import DECOMPOSITIONS, LOWERINGS, aten
from npucc.compiler.frontend.scalars import apply
from npucc.compiler.graph_passes import fold_constants
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.tools.checking.compare import compare_arrays
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named
from tests.support import captured, check_of, chip, randn, tiny_chip


@torch.library.custom_op("checking::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.float().to(x.dtype, copy=True)


same.register_fake(torch.empty_like)


@pytest.fixture
def register_same(monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, same._opoverload, None)
    return npucc.register_op(same)


def check(model, *inputs, config=None, **options):
    source = captured(model, *inputs, **options)
    return check_of(source, source.compile(config or chip()))


class Loss(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x).pow(2).sum()


def small_loss():
    torch.manual_seed(0)
    return Loss(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


@pytest.mark.parametrize(("body", "verdict"), [(torch.clone, "passed"), (torch.neg, "failed")])
def test_a_mask_does_not_hide_a_wrong_custom_op(register_same, body, verdict):
    register_same(body)
    result = check(lambda x: same(x).masked_fill(x > 1, -1e4), randn(64, 64), dtype="bf16")
    assert result.verdict == verdict
    assert result.passed or (result.fault.stage, result.fault.operators) == ("lowering", ("same",))


@pytest.mark.parametrize(("body", "verdict"), [(torch.clone, "passed"), (torch.neg, "failed")])
def test_a_choice_of_experts_does_not_hide_a_wrong_custom_op(register_same, body, verdict):
    def top_one(x, router, experts):
        choice = F.one_hot((x @ router).argmax(-1), 8).to(x.dtype)
        return same((torch.einsum("td,edh->teh", x, experts) * choice[..., None]).sum(1))

    register_same(body)
    inputs = randn(4096, 16), randn(16, 8), randn(8, 16, 16) / 4
    assert check(top_one, *inputs, dtype="bf16").verdict == verdict


def test_an_output_that_is_all_nan_is_inconclusive_and_no_failure(cli, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return (-x.exp()).sqrt()\n"
        "def model():\n"
        "    return Net(), (torch.randn(4, 8),)\n"
    )
    outcome = cli("run", "m.py:model", "-c", "edge", "--json", "r.json", "--html", "r.html")
    report = json.loads((tmp_path / "r.json").read_text())["check"]
    assert (outcome.status, report["verdict"], report["passed"]) == (0, "inconclusive", None)
    assert "inconclusive" in outcome.out and "NaN" in report["problem"]
    assert cli("diff", "r.json", "r.json").status == 0


@pytest.mark.parametrize("function", [lambda x, w: x.topk(5), lambda x, w: (x @ w).topk(5)])
def test_ties_in_topk_pass(function):
    x = (randn(64, 40) * 4).round() / 4
    assert check(function, x, randn(40, 300), dtype="bf16").verdict == "passed"


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_near_ties_inside_a_kernel_pass(dtype):
    def peaks(x, w, bias):
        scores = x @ w + bias
        return scores == scores.amax(-1, keepdim=True), (scores * 3).floor()

    w = randn(24, 1) + randn(24, 6) * 1e-7
    assert check(peaks, randn(500, 24), w, randn(6) * 1e-7, dtype=dtype).verdict == "passed"


def test_fp16_training_sums_powers_in_fp32():
    result = check(Loss(nn.Linear(64, 64)), randn(8192, 64), train=True, dtype="fp16")
    assert result.verdict == "passed"
    assert 65504 < result.outputs[0].got < np.inf


def test_an_update_that_loss_scaling_skips_is_still_judged(monkeypatch):
    source = captured(small_loss(), randn(64, 8) * 4, train=True, dtype="fp16")
    program = source.compile(chip())
    program.execute(source.example_inputs)
    assert program.read_state()[optimizers.LOSS_SCALE] < optimizers.FIRST_LOSS_SCALE
    program.reset_state()
    assert check_of(source, program).verdict == "passed"
    layers = program.binary.manifest.layers
    updates = {n for n, layer in enumerate(layers) if layer.phase == "update"}
    honest = core.Core.run

    @cache
    def adding(vector):
        steps = (
            replace(s, operation="add") if s.operation == "sub" else s for s in vector.body.steps
        )
        return replace(vector, body=replace(vector.body, steps=tuple(steps)))

    def uphill(self, instruction, command):
        is_update = command[LAYER] in updates and hasattr(instruction, "body")
        honest(self, adding(instruction) if is_update else instruction, command)

    monkeypatch.setattr(core.Core, "run", uphill)
    assert check_of(source, program).verdict == "failed"


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_zero_gradient_fails_however_small_the_update(monkeypatch, dtype):
    options = {"train": True, "dtype": dtype, "lr": 1e-9, "momentum": 0.0}
    assert check(small_loss(), randn(8, 8), **options).verdict == "passed"

    def no_gradient(b, result, gradient, output):
        return b.pointwise(lambda g: g * 0, gradient, dtype=result.dtype)

    monkeypatch.setitem(LOWERINGS, aten.tanh_backward.default, no_gradient)
    result = check(small_loss(), randn(8, 8), **options)
    assert (result.verdict, result.fault.layer) == ("failed", "net.1/backward")


@pytest.mark.long
def test_a_zero_gradient_fails_in_resnet18_in_bf16():
    source = capture_named("resnet18", Options(train=True, dtype="bf16", batch=2))
    program = source.compile(chip("tpuv3"))
    right = check_of(source, program)
    assert right.verdict == "passed"
    moments = [n for n, each in enumerate(right.outputs) if "momentum" in each.name]

    def zeroed(outputs):
        return [np.zeros_like(a) if n in moments else a for n, a in enumerate(outputs)]

    wrong = check_of(source, program, zeroed)
    assert len(moments) == 62 and all(wrong.outputs[n].verdict == "failed" for n in moments)


def test_a_lowering_that_rounds_an_fp32_model_fails(monkeypatch):
    def coarse(b, result, x):
        return b.pointwise(lambda x: apply("tanh", x).rounded_to(DType.F16), x, dtype=result.dtype)

    monkeypatch.setitem(LOWERINGS, aten.tanh.default, coarse)
    result = check(torch.tanh, randn(4, 4))
    assert (result.verdict, result.fault.stage) == ("failed", "lowering")


def test_a_formula_that_cancels_or_overflows_fails(monkeypatch):
    def without_peak(b, result, x, dim, _):
        total = b.reduce(Combiner.ADD, lambda x: apply("exp", x), x, axes=[1], dtype=x.dtype)
        return b.pointwise(lambda x, total: apply("exp", x) / total, x, total, dtype=x.dtype)

    monkeypatch.setitem(LOWERINGS, aten._softmax.default, without_peak)
    assert check(lambda x: x.softmax(1), randn(8, 8)).verdict == "passed"
    assert check(lambda x: x.softmax(1), randn(8, 8) + 100).verdict == "failed"

    def shifted(b, result, x):
        return b.pointwise(lambda x: apply("tanh", x) + 1e4 - 1e4, x, dtype=result.dtype)

    monkeypatch.setitem(LOWERINGS, aten.tanh.default, shifted)
    assert check(torch.tanh, randn(16, 16)).verdict == "failed"


def test_a_sum_that_the_chip_keeps_narrow_fails(monkeypatch):
    honest = core.Core._matmul

    def rounding(self, matmul, extents, addresses, accumulate):
        honest(self, matmul, extents, addresses, accumulate)
        sums = self._tile(matmul.result, addresses[0], extents)
        sums[...] = sums.astype(DType.BF16.numpy)

    inputs = randn(8, 4000), randn(4000, 8)
    assert check(torch.matmul, *inputs, config=tiny_chip(), dtype="bf16").passed
    monkeypatch.setattr(core.Core, "_matmul", rounding)
    assert check(torch.matmul, *inputs, config=tiny_chip(), dtype="bf16").verdict == "failed"


def test_a_wrongly_folded_constant_fails(monkeypatch):
    honest = fold_constants.evaluate_op
    monkeypatch.setattr(fold_constants, "evaluate_op", lambda *given: honest(*given) * 1.02)
    result = check(nn.BatchNorm1d(6).eval(), randn(5, 6), dtype="bf16")
    assert (result.verdict, result.fault.stage) == ("failed", "pass 'fold-constants'")


def test_a_fault_on_one_of_several_chips_is_traced(monkeypatch):
    source = captured(small_loss(), randn(8, 8), train=True, dtype="bf16", chips=3)
    program = source.compile(chip())
    judge = source.value_check(program)
    places = {each.name: each for each in program.binary.manifest.allocations}
    place = next(places[op.result.name] for op in source.graph.ops() if op.result.name == "tanh")
    seen = []

    def corrupt(layer, memories):
        seen.extend([memories] * (memories not in seen))
        if layer == place.first_layer and seen.index(memories) == 2:
            memories.holding(place.space, place.address).array(
                place.address, np.dtype("u2"), [4], [1]
            )[:] = 0
        judge.observe(layer, memories)

    fault = judge.judge(program.execute(source.example_inputs, corrupt).outputs).fault
    assert (fault.rank, fault.stage) == (2, "tiling and code generation")
    assert "tanh" in fault.operators

    program.reset_state()
    assert check_of(source, program).verdict == "passed"
    honest = cluster._exchange

    def losing_an_element(chips, planner):
        (window,) = chips[1].windows(0, 1)
        honest(chips, planner)
        window[...] = 0

    monkeypatch.setattr(cluster, "_exchange", losing_an_element)
    assert check_of(source, program).fault.stage == "the exchange between chips"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
        lambda x: F.rms_norm(x * 1e-3, (9,)),
        lambda x: x + (1 if x.dtype is torch.float16 else 2),
        lambda x: (x.softmax(-1).sum(-1) - 1, x * 3 / 3 - x),
        lambda x: (x.float() + torch.full((9,), 1000.0)) - 1000,
        lambda x: (x * 6e4).float() + 1,
        lambda x: (x + torch.where(x > 0, 0, torch.finfo(x.dtype).min).to(x.dtype)).softmax(-1),
        lambda x: F.interpolate(x[None], size=21),
        lambda x: torch.zeros_like(x),
    ],
)
def test_what_depends_on_the_dtype_or_cancels_passes(function):
    for dtype in ("fp32", "fp16"):
        result = check(function, randn(20, 9), dtype=dtype)
        assert result.verdict == "passed", (dtype, result.worst)


def test_the_module_and_its_inputs_never_change():
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3))
    x = randn(5, 3)
    before = [tensor.clone() for tensor in (x, *module.state_dict().values())]
    assert check(module, x).verdict == "passed"
    assert all(map(torch.equal, before, (x, *module.state_dict().values())))


def test_the_worst_element_of_nested_outputs_is_named():
    def spoil(outputs):
        outputs[1][3, 5] = np.nan
        return outputs

    x = randn(8, 16)
    source = captured(lambda x: {"a": x + 1, "b": [None, x * 2]}, x)
    result = check_of(source, source.compile(chip()), spoil)
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (data["passed"], data["name"], data["index"]) == (False, "output['b'][1]", [3, 5])
    assert (data["got"], data["want"], data["max_abs_error"]) == ("nan", 2 * x[3, 5].item(), None)


@pytest.mark.parametrize(
    ("want", "got", "passed"),
    [
        ([np.nan, -np.inf, 1.0], np.float32([np.nan, -np.inf, 1]), True),
        ([np.nan, 1.0], np.float32([0, 1]), False),
        ([np.nan, np.nan], np.float32([np.nan, np.nan]), None),
        ([np.inf, 1.0], np.float32([-np.inf, 1]), False),
        ([-1e9, 1.0], np.float32([-1e9 + 64, 1]), True),
        ([-1e9, 1.0], np.float32([-1e9, 1.01]), False),
        ([-1e4, 1.0], np.float32([-1e4, 1.01]), False),
        ([1.0], np.float32([[1]]), False),
        ([1.0], np.float64([1]), False),
        ([2**60], np.int64([2**60 + 1]), False),
        ([True, False], np.bool_([1, 0]), True),
        ([True, False], np.bool_([1, 1]), False),
        ([], np.float32([]), True),
    ],
)
def test_special_values_shapes_and_dtypes_without_a_model(want, got, passed):
    assert compare_arrays({"y": got}, {"y": torch.tensor(want).numpy()}).passed is passed


def test_a_missing_output_fails():
    assert compare_arrays({}, {"y": np.zeros(1)}).verdict == "failed"
