"""Random operators as a hash of seed, step, call and position.

The hash is written in integer tensor operators. Traced, it runs on the vector unit; run eagerly,
it gives PyTorch the very same numbers, so a step with dropout can be checked.
"""

from math import pi, prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_FRACTION_BITS = 24  # all that float32 holds
_GOLDEN_RATIO = 0x9E3779B9


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Shift right, logically."""
    return x.bitwise_right_shift(bits) & (2 ** (32 - bits) - 1)


def _mixed(x: Tensor, key: Tensor | int) -> Tensor:
    """Apply MurmurHash3's 32-bit finaliser, keyed in the middle so that streams are not
    permutations.
    """
    x = (x ^ _shifted(x, 16)) * _signed(0x85EBCA6B) + key
    x = (x ^ _shifted(x, 13)) * _signed(0xC2B2AE35)
    return x ^ _shifted(x, 16)


class HashedRandomness(TorchDispatchMode):
    """Replaces uniform, Bernoulli and normal draws. `seed` and `step` are integers of no axes.

    Within its block the seed of PyTorch's generator counts the draws. So code that saves and
    restores the generator, as `torch.utils.checkpoint` does, gets the same numbers again.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: Tensor, step: Tensor) -> None:
        super().__init__()
        self._seed, self._step = seed, step
        self.has_drawn = False

    def __enter__(self) -> "HashedRandomness":
        self._generator_state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(0)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        torch.default_generator.set_state(self._generator_state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and not kwargs.get(
            "generator"
        ):
            names = (argument.name for argument in func._schema.arguments)
            drawn = self._draw(func, dict(zip(names, args, strict=False)) | kwargs)
            if drawn is not None:
                return drawn
        return func(*args, **kwargs)

    def _draw(self, func: Any, given: dict[str, Any]) -> Any:
        like: Any = given.get("self", given.get("input"))
        shape = given.get("size", getattr(like, "shape", None))
        match func.overloadpacket.__name__:
            case "native_dropout" if given["train"] is not False:
                kept = self._uniform(shape) < 1 - given["p"]
                return like * kept * (1 / (1 - given["p"]) if given["p"] < 1 else 0.0), kept
            case "bernoulli" | "bernoulli_":
                chance = given.get("p", like if func is aten.bernoulli.default else 0.5)
                values = self._uniform(shape) < chance
            case "rand" | "rand_like":
                values = self._uniform(shape)
            case "uniform" | "uniform_":
                low, high = given.get("from", 0.0), given.get("to", 1.0)
                values = self._uniform(shape) * (high - low) + low
            case "randn" | "randn_like" | "normal_" | "normal_functional":
                radius = ((1 - self._uniform(shape)).log() * -2).sqrt()
                values = radius * (self._uniform(shape) * (2 * pi)).cos()
                values = values * given.get("std", 1.0) + given.get("mean", 0.0)
            case _:
                return None
        if func._schema.is_mutable:
            return like.copy_(values)
        return values.to(given.get("dtype") or getattr(like, "dtype", torch.get_default_dtype()))

    def _uniform(self, shape: Any) -> Tensor:
        """Return numbers from 0 up to 1."""
        self.has_drawn, draw = True, torch.default_generator.initial_seed() + 1
        torch.default_generator.manual_seed(draw)
        stream = _mixed(self._seed.int() + _signed(draw * _GOLDEN_RATIO), 0)
        key = _mixed(self._step.int() ^ stream, stream)
        position = key
        for axis, size in enumerate(shape):
            along = torch.arange(size, dtype=torch.int32) * _signed(prod(shape[axis + 1 :]))
            position = position.unsqueeze(-1) + along
        fraction = _shifted(_mixed(position, _mixed(key, 1)), 32 - _FRACTION_BITS)
        return fraction.float() * 2.0**-_FRACTION_BITS
