"""Random modules on random machines, each over several runs against eager PyTorch in float64."""

import random
from itertools import count

import pytest
import torch

import npucc
from npucc.tools.torch_compile.backend import backend
from tests.compiler.random_modules import Plan, RandomModule
from tests.compiler.random_programs import random_chip

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")

RUNS = 3
FEATURES = (
    {"state"},
    {"aliases"},
    {"16-bit"},
    {"training"},
    {"state", "aliases"},
    {"aliases", "break"},
    {"16-bit", "state"},
    {"training", "state"},
)
SGD = {"lr": 0.1, "momentum": 0.5}


def cast(tensors, *dtypes):
    for dtype in dtypes:
        tensors = [t.to(dtype, copy=True) if t.is_floating_point() else t.clone() for t in tensors]
    return tensors


def eager_runs(plan, stored, dtype):
    """For each run: its results, its inputs or parameters afterwards, and its largest value."""
    module = RandomModule(plan, stored)
    for tensor in (*module.parameters(), *(slot.get(module) for slot in plan.slots)):
        tensor.data = tensor.data.to(dtype)
    optimizer, runs = torch.optim.SGD(module.parameters(), **SGD), []
    for run in range(RUNS):
        inputs = cast(plan.inputs(run), stored, dtype)
        if plan.trains:
            optimizer.zero_grad()
            values = [module(*inputs)]
            values[0].backward()
            optimizer.step()
            found = values = [*values, *module.parameters()]
        else:
            with torch.no_grad():
                values = module.values(*inputs)
            found = [*(values[number] for number in plan.outputs), *inputs]
        peak = max(each.abs().max().item() for each in values if each.is_floating_point())
        runs.append((cast([each.detach() for each in found], torch.float64), peak))
    return runs


def chip_runs(plan, dtype, rng):
    module, chip, level = RandomModule(plan, dtype), random_chip(rng), rng.randrange(3)
    example = tuple(cast(plan.inputs(RUNS), dtype))
    if plan.trains:
        trainer = npucc.Trainer(module, example, chip, optimize=level, cache=False, **SGD)
    elif "break" in plan.features:
        torch.compiler.reset()
        compiled = torch.compile(
            module, backend=backend, options={"config": chip, "optimize": level, "cache": False}
        )
        run_once = torch.no_grad()(compiled)
    else:
        run_once = npucc.compile(module, example, chip, optimize=level, cache=False).run
    for run in range(RUNS):
        inputs = cast(plan.inputs(run), dtype)
        if plan.trains:
            loss = torch.tensor(trainer.step(*inputs))
            trainer.read_back()
            yield [loss, *module.parameters()]
        else:
            yield [*run_once(*inputs), *inputs]


def distance(tensors, exact):
    assert [each.shape for each in tensors] == [each.shape for each in exact]
    errors = [(a.double() - b).abs().max() for a, b in zip(tensors, exact, strict=True)]
    return torch.stack(errors).max().item()


def check_module(seed):
    rng, features = random.Random(seed), FEATURES[seed % len(FEATURES)]
    dtype = rng.choice([torch.bfloat16, torch.half]) if "16-bit" in features else torch.float32
    for attempt in count():
        plan = Plan(seed + 100_000 * attempt, features)
        try:
            exact, own = (eager_runs(plan, dtype, each) for each in (torch.float64, dtype))
            break
        except RuntimeError:  # PyTorch itself forbids some changes in place
            assert attempt < 10
    try:
        runs = [cast(tensors, torch.float64) for tensors in chip_runs(plan, dtype, rng)]
    except npucc.Error as error:
        if "share memory with a tensor that changes in place" in str(error):
            pytest.skip("refused: two places share a tensor that changes in place")
        raise
    peak = 1.0
    for run, (got, (want, largest), (rounded, _)) in enumerate(zip(runs, exact, own, strict=True)):
        peak = max(peak, largest)
        tolerance = peak * (1e-4 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps)
        if not plan.has_long_sum:  # PyTorch's own long sums are not always wide
            tolerance += 2 * distance(rounded, want)
        assert distance(got, want) <= tolerance, f"seed {seed}, run {run}"


@pytest.mark.parametrize("seed", range(len(FEATURES)))
def test_a_few(seed):
    check_module(seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(len(FEATURES), len(FEATURES) + 2000))
def test_many(seed):
    check_module(seed)
