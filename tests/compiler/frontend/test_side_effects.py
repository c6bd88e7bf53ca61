"""What a model hands on from call to call takes effect, or is refused by name."""

import copy
import itertools
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npucc
from tests.compiler.frontend.stateful import RUNS, Holder, assert_trains_as_eager, cases, zeros
from tests.support import TINY, randn, run_checked

CALLS = 0
TOTAL = torch.zeros(3)


class Loss(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return (self.inner(x) * self.inner.w * self.scale).sin().sum()


@dataclass(slots=True)
class Slotted:
    h: torch.Tensor


def attribute(self, x):
    self.total = self.total + x
    return self.total


def buffer(self, x):
    self.b = self.b + x
    return self.b * 2


def data_of_buffer(self, x):
    y = x + self.b
    self.b.data = y
    return y


def data_keeps_earlier_views(self, x):
    before = self.total[:]
    self.total.data = x * 2
    self.total.add_(1)
    return before - self.total / 2


def data_in_place(self, x):
    self.total.data.add_(x)
    self.b.data[1:] += x[:2]
    return self.total + self.b


def data_of_parameter(self, x):
    self.w.data = self.w.data.clamp(-0.5, 0.5) + 0.1
    return x * self.w


def parameter_in_place(self, x):
    self.w.data.mul_(0.9)
    return x * self.w


def data_of_intermediate(self, x):
    y = x + self.b
    y.data = y.data.round()
    return y * 2


def in_place(self, x):
    self.total += x
    self.items[1][0] = x[2]
    return self.total + self.items[1]


def delay_line(self, x):
    y, self.h = self.h, x
    return y


def swap(self, x):
    self.b1, self.b2 = self.b2, self.b1 + x
    return self.b1


def tied(self, x):
    self.h, self.c = self.c + x, self.h * 2
    return self.h - self.c


def tied_buffers(self, x):
    self.b1 = self.b1 + x
    return self.b1 + 3 * self.b2


def alias_of_buffer(self, x):
    self.b.add_(x)
    return self.items[0] * 2


def shift_register(self, x):
    self.items.append(x)
    return self.items.pop(0) + 2 * self.items[0]


def ring(self, x):
    self.items.append(x)
    return self.items[0] + 0


def pair(self, x):
    h, c = self.state
    self.state = (c + x, h - x)
    return h


def table(self, x):
    self.table["sum"] = self.table["sum"] + x
    self.table["deep"][0].h = self.table["deep"][0].h * 2 + x
    return self.table["sum"] * self.table["deep"][0].h


def slotted(self, x):
    self.object.h = self.object.h + x
    return self.object.h


def nested(self, x):
    return self.first(x) + self.second(x) + self.first(x)


def tensor_counter(self, x):
    self.n = self.n + 1
    return x * self.n


def counter_in_place(self, x):
    self.n += 1
    return x * self.n


def lazy_constant(self, x):
    if self.mask is None:
        self.mask = torch.arange(3) > torch.tensor(0)
    return x * self.mask


def set_in_place(self, x):
    return self.b.set_(self.b + x) * 1


def statistics(self, x):
    pair = torch.stack([x, x * 2 + 1])
    return nn.functional.batch_norm(pair, self.mean, self.variance, training=True)[0] + self.mean


def block(self, x):
    y = ((x * self.w).tanh() + self.h - self.b).sin()
    self.h.data, self.b = y * 2, self.b + x.detach()
    return (y + self.h / 4).cos() + x


def _blocks():
    layers = nn.Sequential(*(Holder(block, h=zeros(), b=zeros()) for _ in range(3)))
    return Holder(lambda self, x: self.layers(x), layers=layers)


def _tied(step, *names):
    return Holder(step, **dict.fromkeys(names, torch.ones(3)))


def _aliased():
    shared = zeros()
    return Holder(alias_of_buffer, b=shared, items=[shared])


TAKE_EFFECT = {
    "attribute": lambda: Holder(attribute, total=zeros()),
    "buffer": lambda: Holder(buffer, b=zeros()),
    "data of a buffer": lambda: Holder(data_of_buffer, b=zeros()),
    "data keeps earlier views": lambda: Holder(data_keeps_earlier_views, total=zeros()),
    "data in place": lambda: Holder(data_in_place, total=zeros(), b=zeros()),
    "data of a parameter": lambda: Holder(data_of_parameter),
    "parameter in place": lambda: Holder(parameter_in_place),
    "data of an intermediate": lambda: Holder(data_of_intermediate, b=zeros()),
    "attributes in place": lambda: Holder(in_place, total=zeros(), items=[zeros(), zeros()]),
    "delay line": lambda: Holder(delay_line, h=zeros()),
    "swap": lambda: Holder(swap, b1=zeros(), b2=torch.ones(3)),
    "tied attributes": lambda: _tied(tied, "h", "c"),
    "tied buffers": lambda: _tied(tied_buffers, "b1", "b2"),
    "alias of a buffer": _aliased,
    "list": lambda: Holder(shift_register, items=[zeros()] * 2),
    "deque": lambda: Holder(ring, items=deque([zeros(), zeros()], maxlen=2)),
    "tuple": lambda: Holder(pair, state=(zeros(), torch.ones(3))),
    "dict": lambda: Holder(table, table={"sum": zeros(), "deep": [SimpleNamespace(h=zeros())]}),
    "slots": lambda: Holder(slotted, object=Slotted(zeros())),
    "submodules": lambda: Holder(
        nested, first=Holder(buffer, b=zeros()), second=Holder(delay_line, h=zeros())
    ),
    "tensor counter": lambda: Holder(tensor_counter, n=torch.tensor(0)),
    "counter in place": lambda: Holder(counter_in_place, n=torch.tensor(0)),
    "lazy constant": lambda: Holder(lazy_constant, mask=None),
    "set_": lambda: Holder(set_in_place, b=zeros()),
    "statistics": lambda: Holder(statistics, mean=zeros(), variance=torch.ones(3)),
    "equal blocks": _blocks,
}


def assert_runs_as_eager(module, eager):
    program = npucc.compile(module, (zeros(),), "edge", optimize=0)
    for run in range(RUNS):
        x = randn(3, seed=run)
        torch.testing.assert_close(program.run(x), eager(x.clone()).detach())
    return program


@pytest.mark.parametrize(
    "name",
    cases(
        TAKE_EFFECT,
        *("attribute", "data of a buffer", "data in place", "delay line", "list"),
        *("counter in place", "lazy constant", "submodules"),
    ),
)
def test_state_takes_effect_and_the_module_stays_as_it_was(name):
    build = TAKE_EFFECT[name]
    assert_runs_as_eager(module := build(), build())
    torch.testing.assert_close(module(randn(3)), build()(randn(3)))


@pytest.mark.parametrize("name", cases(TAKE_EFFECT, "data of a parameter", "tied attributes"))
def test_state_takes_effect_in_training(name):
    assert_trains_as_eager(Loss(TAKE_EFFECT[name]()), Loss(TAKE_EFFECT[name]()))


@pytest.mark.long
def test_state_goes_by_its_path_and_is_checked():
    build = TAKE_EFFECT["dict"]
    program = npucc.compile(build(), (zeros(),), "edge", TINY)
    assert set(program.read_state()) == {"table.sum", "table.deep.0.h"}
    run_checked(build(), randn(3))
    run_checked(Loss(TAKE_EFFECT["tied attributes"]()), randn(3), train=True)


def counter(self, x):
    self.calls += 1
    return x * 2 if self.calls > 100 else x


def delay_from_none(self, x):
    y = x if self.h is None else x + self.h
    self.h = x
    return y


def first_call(self, x):
    if not self.is_ready:
        self.b.data, self.is_ready = -x, True
    return x + self.b


def cached_input(self, x):
    if not hasattr(self, "kept"):
        self.kept = x * 2
    return self.kept + x


def growing(self, x):
    self.b = torch.cat([self.b, x])
    return x + self.b.sum()


def growing_list(self, x):
    self.history.append(x)
    return sum(self.history)


def global_counter(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def global_tensor(self, x):
    return TOTAL.add_(1) * x


def closure():
    carried = zeros()

    def step(self, x):
        nonlocal carried
        carried = carried + x
        return carried

    return Holder(step)


class ClassCounter(Holder):
    made = 0

    def forward(self, x):
        ClassCounter.made += 1
        return x * self.made


def array_counter(self, x):
    self.count += 1
    return x * float(self.count[0])


def shared_then_changed(self, x):
    self.b2.add_(x)
    y = self.b1 + 0
    self.b1 = self.b2
    return y


REFUSED = {
    "'calls'": lambda: Holder(counter, calls=0),
    "'h'": lambda: Holder(delay_from_none, h=None),
    "'is_ready'": lambda: Holder(first_call, b=zeros(), is_ready=False),
    "'kept'": lambda: Holder(cached_input),
    "'b'": lambda: Holder(growing, b=zeros()),
    "'history": lambda: Holder(growing_list, history=[]),
    "'global CALLS'": lambda: Holder(global_counter),
    "'global TOTAL'": lambda: Holder(global_tensor),
    "'closure variable carried'": closure,
    "'ClassCounter.made'": lambda: ClassCounter(None),
    "'count": lambda: Holder(array_counter, count=np.zeros(1)),
    "'ticks'": lambda: Holder(lambda self, x: x * next(self.ticks), ticks=itertools.count()),
    "random numbers": lambda: Holder(lambda self, x: x * random.random()),
    "'b1', 'b2' share": lambda: Holder(shared_then_changed, b1=zeros(), b2=zeros()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_state_is_refused_by_name(name):
    with pytest.raises(npucc.Error, match=name):
        npucc.compile(REFUSED[name](), (zeros(),), "edge")
    assert (CALLS, ClassCounter.made, TOTAL.tolist()) == (0, 0, [0, 0, 0])


@pytest.mark.parametrize("name", cases(REFUSED, "'calls'", "'global TOTAL'"))
def test_what_cannot_be_state_is_refused_by_name_in_training(name):
    with pytest.raises(npucc.Error, match=name.replace("'", "'(inner.)?")):
        npucc.Trainer(Loss(REFUSED[name]()), (zeros(),), "edge")
    assert (CALLS, ClassCounter.made, TOTAL.tolist()) == (0, 0, [0, 0, 0])


def test_the_advice_for_a_delay_line_works():
    with pytest.raises(npucc.Error, match="zeros in place of None"):
        npucc.compile(Holder(delay_from_none, h=None), (zeros(),), "edge")
    for followed in (Holder(delay_from_none, h=zeros()), Holder(delay_from_none)):
        if not hasattr(followed, "h"):
            followed.register_buffer("h", zeros())
        assert_runs_as_eager(followed, Holder(delay_from_none, h=None))


def test_results_that_are_only_stored_get_a_warning():
    def step(self, x):
        self.last = x * 2
        return x + 1

    module = Holder(step, last=None)
    with pytest.warns(UserWarning, match="stores results in 'last'"):
        assert_runs_as_eager(module, Holder(step, last=None))
    assert module.last is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.long
def test_weights_that_hooks_work_out_are_no_state():
    def build():
        torch.manual_seed(0)
        layers = nn.utils.weight_norm(nn.Linear(3, 3)), nn.utils.spectral_norm(nn.Linear(3, 3))
        return nn.Sequential(*layers)

    program = assert_runs_as_eager(build(), build())
    assert "1.weight_u" in program.read_state() and "0.weight" not in program.read_state()


@pytest.mark.parametrize("is_reentrant", cases([False, True], False))
def test_checkpointing_recomputes_with_the_same_dropout(is_reentrant):
    def plain(self, x):
        return self.part(x * self.w).square().sum()

    def checkpointed(self, x):
        return checkpoint(self.part, x * self.w, use_reentrant=is_reentrant).square().sum()

    part = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 4), nn.Tanh())
    states, macs = [], []
    for step in (plain, checkpointed):
        trainer = npucc.Trainer(
            Holder(step, part=copy.deepcopy(part)), (randn(5, 3),), "edge", lr=1
        )
        trainer.step(randn(5, 3))
        states.append(trainer.program.read_state())
        macs.append(npucc.simulate(trainer.program).to_dict()["macs"])
    torch.testing.assert_close(*states)
    assert macs[1] == macs[0] + 5 * (3 * 8 + 8 * 4)


def test_a_stored_view_of_state_is_refused():
    def build():
        module = Holder(lambda self, x: self.b.add_(x) + self.first, b=zeros())
        module.first = module.b[:1]
        return module

    with pytest.raises(npucc.Error, match="'b' and 'first' share"):
        npucc.compile(build(), (zeros(),), "edge")
    with pytest.raises(npucc.Error, match=r"'inner\.b' and 'inner\.first' share"):
        npucc.Trainer(Loss(build()), (zeros(),), "edge")


@pytest.mark.long
def test_parameters_may_be_interleaved_in_one_memory():
    def build():
        module = Holder(lambda self, x: (x * self.w * self.v).sum())
        module.w, module.v = map(nn.Parameter, randn(3, 2).unbind(1))
        return module

    assert_trains_as_eager(build(), build())


def test_compiling_leaves_the_process_as_it_was():
    def settings():
        flags = torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()
        modes = torch.is_grad_enabled(), torch.compiler.is_compiling(), torch.get_default_dtype()
        return (
            flags,
            modes,
            torch.get_rng_state().tolist(),
            random.getstate(),
            [*vars(torch.Tensor)],
        )

    module = Loss(Holder(lambda self, x: nn.functional.dropout(data_of_buffer(self, x)), b=zeros()))
    before = settings()
    npucc.Trainer(module, (zeros(),), "edge").step(zeros())
    with pytest.raises(npucc.Error, match=r"call \.eval\(\)"):
        npucc.compile(module, (zeros(),), "edge")
    assert settings() == before


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: x if x.sum() > 0 else -x,
    ],
)
def test_a_branch_on_a_tensor_gets_its_advice_in_training_too(branch):
    with pytest.raises(npucc.Error, match=r"torch\.where"):
        npucc.Trainer(Loss(Holder(lambda self, x: branch(x * self.w))), (zeros(),), "edge")
