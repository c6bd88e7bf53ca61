"""Seeded random modules with state, aliases, long sums and gradient hooks."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.compiler.random_programs import RandomProgram

PLACES = (
    "attribute",
    "buffer",
    "inner attribute",
    "inner buffer",
    "list",
    "dict",
    "tuple",
    "object",
)
LONG_SUM = 600  # terms; a bf16 total of ones stops growing at 256


@dataclass(frozen=True)
class Slot:
    """A place where a module keeps a tensor."""

    place: str
    name: str

    def create(self, module, tensor):
        owner = module.inner if "inner" in self.place else module
        if "buffer" in self.place:
            owner.register_buffer(self.name, tensor)
        else:
            nested = {"list": [tensor], "dict": {"key": tensor}, "tuple": (1, tensor)}
            nested["object"] = SimpleNamespace(field=tensor)
            setattr(owner, self.name, nested.get(self.place, tensor))

    def get(self, module):
        held = getattr(module.inner if "inner" in self.place else module, self.name)
        if self.place == "object":
            return held.field
        return held["key" if self.place == "dict" else -1] if self.place in PLACES[4:] else held

    def set(self, module, tensor):
        owner = module.inner if "inner" in self.place else module
        if self.place in ("list", "dict"):
            getattr(owner, self.name)["key" if self.place == "dict" else 0] = tensor
        elif self.place == "object":
            getattr(owner, self.name).field = tensor
        else:
            setattr(owner, self.name, (1, tensor) if self.place == "tuple" else tensor)


def accumulate(slot, other, module, x):
    slot.set(module, slot.get(module) / 2 + x.detach())
    return x + slot.get(module)


def delay(slot, other, module, x):
    earlier = slot.get(module)
    slot.set(module, x.detach())
    return earlier - x if module.returns_loss else earlier


def assign_data(slot, other, module, x):
    earlier = slot.get(module)[:]
    slot.get(module).data = earlier.tanh() - x.detach()
    return x + earlier - slot.get(module) / 2


def add_to_data(slot, other, module, x):
    slot.get(module).data.add_(x.detach(), alpha=0.5)
    return x + slot.get(module)


def set_part(slot, other, module, x):
    before = slot.get(module) + x
    slot.get(module)[..., :1] = x.detach()[..., -1:] * 2
    return before - slot.get(module) / 2


def shift(slot, other, module, x):
    oldest = other.get(module)
    other.set(module, slot.get(module))
    slot.set(module, x.detach().sin())
    return x + oldest


class RandomModule(nn.Module):
    """Runs the steps that `Plan` made. With `breaks_at` it has a graph break before that step."""

    def __init__(self, plan, dtype):
        super().__init__()
        self.inner, self.steps, self.outputs = nn.Module(), plan.steps, plan.outputs
        self.breaks_at, self.returns_loss = plan.breaks_at, plan.trains
        self.leaf_count = len(plan.leaves)
        for number in plan.weights:
            if (leaf := plan.leaves[number]).is_floating_point():
                setattr(self, f"weight{number}", nn.Parameter(leaf.to(dtype, copy=True)))
            else:
                self.register_buffer(f"weight{number}", leaf.clone())
        self.gain = nn.Parameter(torch.ones((), dtype=dtype))
        for slot, tensor in plan.slots.items():
            slot.create(self, tensor.to(dtype, copy=True))
        for parameter, hook in zip(self.parameters(), plan.hooks, strict=False):
            if hook == "tensor":
                parameter.register_hook(lambda gradient: gradient.tanh() - 0.1)
            elif hook == "accumulated":
                parameter.register_post_accumulate_grad_hook(clip)

    def forward(self, *inputs):
        values = self.values(*inputs)
        results = [values[number] for number in self.outputs]
        return sum((y * self.gain).sin().mean() for y in results) if self.returns_loss else results

    def values(self, *inputs):
        given, values = list(inputs), []
        leaves = [getattr(self, f"weight{n}", None) for n in range(self.leaf_count)]
        leaves = [given.pop(0) if leaf is None else leaf for leaf in leaves]
        self.run_steps(self.steps[: self.breaks_at], leaves, values)
        if self.breaks_at:
            torch._dynamo.graph_break()
        self.run_steps(self.steps[self.breaks_at :], leaves, values)
        return values

    def run_steps(self, steps, leaves, values):
        for function, operands in steps:
            given = [values[number] for number in operands]
            if isinstance(function, partial):
                given.insert(0, self)
            values.append(function(*given) if function else leaves.pop(0))


def clip(parameter):
    parameter.grad.clamp_(-0.05, 0.05)


class Plan(RandomProgram):
    """A small `RandomProgram` with further steps. `features` names the kinds that it favours."""

    sizes, max_elements, step_counts = (1, 2, 3, 4, 5), 200, (2, 4)

    def __init__(self, seed, features):
        self.features, self.slots, self.has_long_sum = features, {}, False
        self.trains = "training" in features
        super().__init__(seed)
        self.steps = tuple(self._steps)
        self.outputs = sorted({*self._outputs, self._rng.choice(self._activations)})
        self.breaks_at = self._rng.randrange(len(self.steps)) if "break" in features else 0
        kinds = [None, None, "tensor", "accumulated"] if self.trains else [None]
        self.hooks = [self._rng.choice(kinds) for _ in self.leaves]

    def inputs(self, run):
        """Other values for each run. Indices stay as they are."""
        generator = torch.Generator().manual_seed(run)
        return [
            leaf + torch.randn(leaf.shape, generator=generator) / 2
            if leaf.is_floating_point()
            else leaf.clone()
            for number, leaf in enumerate(self.leaves)
            if number not in self.weights
        ]

    def _kinds_of_step(self):
        favoured = {
            "state": [self._use_state],
            "aliases": [self._take_view, self._change_in_place],
            "16-bit": [self._sum_many, super()._add_scatter, super()._add_reduction],
            "training": [self._hook_gradient, self._recompute, super()._add_linear],
        }
        kinds = super()._kinds_of_step()
        for feature in favoured.keys() & self.features:
            kinds += favoured[feature] * (18 // len(favoured[feature]))
        return sorted(kinds, key=lambda kind: kind.__name__)

    def _trial(self, function, operands):
        if isinstance(function, partial):
            return operands[0]
        return function(*(operand.clone() for operand in operands))

    def _slot(self, shape):
        same = [slot for slot, tensor in self.slots.items() if tensor.shape == shape]
        if same and self._rng.random() < 0.4:
            return self._rng.choice(same)
        slot = Slot(self._rng.choice(PLACES), f"state{len(self.slots)}")
        self.slots[slot] = torch.randn(shape, generator=self._generator)
        return slot

    def _use_state(self, *shape):
        use = self._rng.choice([accumulate, delay, assign_data, add_to_data, set_part, shift])
        return (partial(use, self._slot(shape), self._slot(shape) if use is shift else None),)

    def _take_view(self, *shape):
        axis, other = self._rng.sample(range(4), 2)
        start = self._rng.randrange(shape[axis])
        views = [
            lambda x: x.narrow(axis, start, 1),
            lambda x: x.transpose(axis, other),
            lambda x: x[..., ::2],
            lambda x: x.diagonal(0, axis, other).unsqueeze(axis),
            lambda x: x.chunk(2, axis)[-1],
            lambda x: x.clone(),
        ]
        return (self._rng.choice(views),)

    def _change_in_place(self, *shape):
        changes = [
            lambda x, y: x.mul_(-1.5),
            lambda x, y: x.add_(y.sin()),
            lambda x, y: x.copy_(y.cos()),
            lambda x, y: x[:1].fill_(0.5),
            lambda x, y: x.masked_fill_(torch.arange(shape[3]) == 0, 1),
            lambda x, y: x.tanh_(),
        ]
        return self._rng.choice(changes), self._like(*shape)

    def _sum_many(self, *shape):
        """Each element becomes the mean of many copies of its sigmoid."""
        self.has_long_sum = True
        sums = [
            lambda zeros, rows, terms: zeros.index_add(0, rows, terms),
            lambda zeros, rows, terms: zeros.index_put((rows,), terms, accumulate=True),
            lambda zeros, rows, terms: zeros.scatter_add(0, rows[:, None].expand_as(terms), terms),
            lambda zeros, rows, terms: terms.cumsum(0)[-1:],
            lambda zeros, rows, terms: nn.functional.avg_pool1d(terms.t(), LONG_SUM).t() * LONG_SUM,
        ]
        summed = self._rng.choice(sums)

        def mean(x, rows):
            terms = x[:1, :1, :1].sigmoid().flatten().expand(LONG_SUM, -1)
            return summed(x.new_zeros(2, shape[3]), rows, terms)[0] / LONG_SUM + x / 4

        return mean, self._leaf([LONG_SUM], limit=1)

    def _hook_gradient(self, *shape):
        def hooked(x):
            y = x * 1
            if y.requires_grad:
                y.register_hook(lambda gradient: gradient.flip(3) * -0.5)
            return y

        return (hooked,)

    def _recompute(self, *shape):
        function, *weights = self._add_linear(*shape)
        is_reentrant = self._rng.random() < 0.5

        def recomputed(*operands):
            return checkpoint(lambda *a: function(*a).tanh(), *operands, use_reentrant=is_reentrant)

        return recomputed, *weights
