"""Seeded random PyTorch graphs and machines. `random_modules` adds state, aliases and hooks."""

import random
from math import prod

import torch
import torch.nn.functional as F

from npucc.compiler.frontend.ops.grouped import grouped_mm
from npucc.configs.load import load_config

SIZES = (1, 2, 3, 4, 5, 6, 8, 11, 12, 16)


def random_chip(rng):
    overrides = {
        "cores": rng.choice([1, 1, 2, 3, 4, 7]),
        "array.rows": rng.randint(1, 9),
        "array.cols": rng.randint(1, 9),
        "array.count": rng.randint(1, 2),
        "array.dataflow": rng.choice(["ws", "os", "is"]),
        "vector.lanes": rng.choice([1, 5, 16]),
        "scratchpad.size": rng.choice([1536, 3001, 6000, 16384, 65536]),
        "shared_memory.size": rng.choice([0, 0, 5000]),
        "dram.channels": rng.choice([1, 3, 16]),
        "queue_depth": rng.choice([1, 4, 16]),
    }
    return load_config("edge", overrides)


def random_mesh(rng):
    """A chip with a random grid, and up to two further kinds of core."""
    chip = random_chip(rng)
    kinds = [
        {
            "name": name,
            "cores": rng.choice([1, 2, 4]),
            "clock": rng.choice(["600MHz", "1GHz", "1.7GHz"]),
            "array": {
                "rows": rng.randint(1, 9),
                "cols": rng.randint(1, 9),
                "count": rng.randint(0, 2),
            },
            "vector": {"lanes": rng.choice([1, 5, 64])},
            "scratchpad": {"size": rng.randint(1000, chip.scratchpad.size_bytes)},
        }
        for name in "ab"[: rng.choice([0, 1, 1, 2])]
    ]
    network = {"topology": rng.choice(["mesh", "torus"]), "multicast": rng.random() < 0.5}
    cores = rng.choice([1, 2, 4, 6, 9, 16]) + sum(kind["cores"] for kind in kinds)
    # With quick DRAM, even these small programs are worth dividing.
    dram = {"channels": 16, "controller_latency": "0ns"}
    return load_config(chip, {"kinds": kinds, "network": network, "cores": cores, "dram": dram})


class RandomProgram:
    """A graph over tensors of rank 4. Call it with its `leaves`, of which `weights` are fixed."""

    sizes, max_elements, step_counts = SIZES, 2500, (2, 9)

    def __init__(self, seed):
        self._rng, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.leaves, self.weights = [], set()
        self._steps, self._values, self._activations = [], [], []
        self._activations.append(
            self._leaf([self._rng.choice(self.sizes[: 4 + 2 * n]) for n in range(4)])
        )
        kinds = self._kinds_of_step()
        for _ in range(self._rng.randint(*self.step_counts)):
            recent = self._activations[
                -1 if self._rng.random() < 0.8 else self._rng.randrange(len(self._activations))
            ]
            function, *others = self._rng.choice(kinds)(*self._values[recent].shape)
            operands = [recent, *others]
            result = self._trial(function, [self._values[number] for number in operands])
            if 0 < result.numel() <= self.max_elements:
                self._activations.append(self._record(function, operands, result))
        self._outputs = sorted({self._activations[-1], self._rng.choice(self._activations)})

    def __call__(self, *leaves):
        given, values = iter(leaves), []
        for function, operands in self._steps:
            values.append(function(*(values[n] for n in operands)) if function else next(given))
        return [values[number] for number in self._outputs]

    def _kinds_of_step(self):
        return [getattr(self, name) for name in dir(self) if name.startswith("_add_")]

    def _trial(self, function, operands):
        return function(*operands)

    def _record(self, function, operands, result):
        self._steps.append((function, operands))
        self._values.append(result)
        return len(self._values) - 1

    def _leaf(self, shape, scale=1.0, limit=None):
        if self.leaves and self._rng.random() < 0.6:
            self.weights.add(len(self.leaves))
        if limit:
            self.leaves.append(torch.randint(limit, shape, generator=self._generator))
        else:
            self.leaves.append(torch.randn(shape, generator=self._generator) * scale)
        return self._record(None, (), self.leaves[-1])

    def _like(self, *shape):
        """An earlier value of this shape, or a new one that broadcasts to it."""
        same = [n for n in self._activations if self._values[n].shape == shape]
        if self._rng.random() < 0.5:
            return self._rng.choice(same)
        return self._leaf([size if self._rng.random() < 0.6 else 1 for size in shape])

    def _add_unary(self, *shape):
        return (self._rng.choice([torch.tanh, F.relu, F.gelu, torch.sigmoid, torch.neg]),)

    def _add_binary(self, *shape):
        return self._rng.choice([torch.add, torch.mul, torch.sub, torch.maximum]), self._like(
            *shape
        )

    def _add_linear(self, *shape):
        width = self._rng.choice(self.sizes)
        return F.linear, self._leaf([width, shape[3]], shape[3] ** -0.5), self._leaf([width])

    def _add_product_with_itself(self, *shape):
        return (lambda x, y: x @ y.expand_as(x).mT / shape[3]), self._like(*shape)

    def _add_convolution(self, batch, channels, *image):
        rng = self._rng
        groups, taps = (
            rng.choice([1, 1, channels]),
            [rng.randint(1, min(size, 3)) for size in image],
        )
        options = {"stride": rng.randint(1, 2), "padding": rng.randint(0, 2), "groups": groups}
        kernel = [groups * rng.choice([1, 2, 5]), channels // groups, *taps]
        weight = self._leaf(kernel, prod(kernel[1:]) ** -0.5)
        return (lambda x, w: F.conv2d(x, w, **options)), weight

    def _add_pool(self, *shape):
        pool, stride = self._rng.choice([F.max_pool2d, F.avg_pool2d]), self._rng.randint(1, 2)
        return (lambda x: pool(x, 3, stride, 1) if min(shape[2:]) > 2 else x,)

    def _add_reduction(self, *shape):
        merge = self._rng.choice([torch.sum, torch.amax, torch.mean])
        axes = self._rng.sample(range(4), self._rng.randint(1, 2))
        is_broadcast = self._rng.random() < 0.5
        return (lambda x: x - merge(x, axes, True) / 2 if is_broadcast else merge(x, axes, True),)

    def _add_softmax(self, *shape):
        softmax, axis = self._rng.choice([F.softmax, F.log_softmax]), self._rng.randrange(4)
        return (lambda x: softmax(x, axis),)

    def _add_norm(self, *shape):
        return (lambda x, w: F.layer_norm(x, shape[3:], w, eps=0.1)), self._leaf(shape[3:])

    def _add_attention(self, batch, heads, length, width):
        keys, reach = self._rng.choice([length, 13, 40]), self._rng.choice([None, 0, 5])

        def attend(query, key, value):
            rows, columns = torch.arange(length)[:, None], torch.arange(keys)
            mask = None if reach is None else (columns <= rows + reach) & (columns >= rows - 7)
            return F.scaled_dot_product_attention(query, key, value, mask)

        return attend, *(self._leaf([batch, heads, keys, width]) for _ in "kv")

    def _add_permute(self, *shape):
        order = self._rng.sample(range(4), 4)
        return (lambda x: x.permute(order),)

    def _add_reshape(self, *shape):
        sizes = self._rng.sample(shape, 4)
        sizes = sizes if self._rng.random() < 0.5 else [1, sizes[0] * sizes[1], *sizes[2:]]
        return (lambda x: x.reshape(sizes),)

    def _add_slice(self, *shape):
        axis = self._rng.randrange(4)
        part = slice(self._rng.randrange(shape[axis]) // 2, None, self._rng.randint(1, 3))
        is_flipped = self._rng.random() < 0.3
        return (lambda x: (x.flip(axis) if is_flipped else x)[(slice(None),) * axis + (part,)],)

    def _add_join(self, *shape):
        axis = self._rng.randrange(4)
        return (lambda x, y: torch.cat([x, y.expand_as(x) * 2], axis)), self._like(*shape)

    def _add_gather(self, *shape):
        axis = self._rng.randrange(4)
        indices = self._leaf([self._rng.choice(self.sizes)], limit=shape[axis])
        return (lambda x, picks: x.index_select(axis, picks)), indices

    def _add_scatter(self, *shape):
        axis = self._rng.randrange(4)
        indices = self._leaf([shape[axis]], limit=shape[axis])
        return (lambda x, picks: x.tanh().index_add(axis, picks, x)), indices


class DataDependentProgram(RandomProgram):
    """A random program that also has branches, loops and selections, and so must be exported."""

    step_counts = (2, 5)

    def _kinds_of_step(self):
        own = [self._branch, self._loop, self._selection, self._groups]
        usual = super()._kinds_of_step()
        return own if len(self._activations) % 2 else usual

    def _trial(self, function, operands):
        with torch.compiler.set_stance("force_eager"):
            return function(*operands)

    def forget_generators(self):
        """Export would take a generator for state of the model."""
        self._rng = self._generator = None

    def _branch(self, *shape):
        def branch(x, w, sign):
            sides = (lambda x, w: (x @ w).tanh().contiguous(), lambda x, w: (x * w[0]).contiguous())
            return torch.cond(sign > 0, *sides, (x, w))

        return branch, self._leaf([shape[3]] * 2, shape[3] ** -0.5), self._leaf([])

    def _loop(self, *shape):
        def loop(x, w, rounds):
            def body(n, y):
                return n + 1, (y @ w).sin().contiguous()

            start = (torch.zeros_like(rounds), x.clone(memory_format=torch.contiguous_format))
            return torch.while_loop(lambda n, y: n < rounds, body, start)[1]

        return loop, self._leaf([shape[3]] * 2, shape[3] ** -0.5), self._leaf([], limit=4)

    def _selection(self, *shape):
        def select(x, w, marks):
            rows = x[:, :, marks > 0].contiguous()
            return (
                x + (rows @ w).tanh().sum(2, keepdim=True) + (rows.mT @ rows).tanh().mean(2, True)
            )

        return select, self._leaf([shape[3]] * 2, shape[3] ** -0.5), self._leaf([shape[2]])

    def _groups(self, *shape):
        count, rows = self._rng.choice([1, 3, 7]), shape[0] * shape[1] * shape[2]

        def multiply(x, w, owners):
            ends = (owners.unsqueeze(1) <= torch.arange(count)).sum(0, dtype=torch.int32)
            return grouped_mm(x.flatten(0, 2), w, ends).reshape(shape)

        weights = self._leaf([count, shape[3], shape[3]], shape[3] ** -0.5)
        return multiply, weights, self._leaf([rows], limit=count)
