"""Seeded weights and inputs for the built-in models, drawn without torch's global generator.

Biases and norm statistics are far from 0 and 1, so that a compiler that drops one is caught.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

_NORMS = (nn.BatchNorm2d, nn.LayerNorm)
_UNIT_VARIANCE = math.sqrt(3)  # the bound of a uniform distribution with variance 1
_BIAS_BOUND = 0.2


@dataclass(frozen=True)
class Input:
    """An example input: floats of variance 1, ids below `id_limit`, or all of int8's values."""

    shape: tuple[int, ...]
    id_limit: int | None = None
    is_int8: bool = False

    def meta(self) -> torch.Tensor:
        """Make a tensor of this shape and type without storage."""
        dtype = torch.float32 if self.id_limit is None else torch.int64
        return torch.empty(self.shape, dtype=torch.int8 if self.is_int8 else dtype, device="meta")

    def draw(self, seed: int, position: int) -> torch.Tensor:
        """Draw the values of the model's input at `position`."""
        generator = _generator(seed, f"input {position}")
        if self.is_int8:
            return _integers(generator, self.shape)
        if self.id_limit is not None:
            return torch.from_numpy(generator.integers(self.id_limit, size=self.shape))
        return _uniform(generator, self.shape, 0, _UNIT_VARIANCE)


@dataclass(frozen=True)
class Blueprint:
    """A model on the meta device."""

    module: nn.Module
    inputs: tuple[Input, ...]
    gains: dict[nn.Module, float] = field(default_factory=dict)
    """Factors on the weights of some layers, which keep activations in scale through the depth."""
    labels: tuple[Input, ...] = ()
    loss: Callable[..., torch.Tensor] = lambda _, logits, labels: cross_entropy(logits, labels)
    """Of the module, its output and the labels, if it has any."""


def draw_weights(blueprint: Blueprint, seed: int) -> None:
    """Give the module real tensors. Each depends only on the seed, its name and its shape."""
    state = {}
    for name, meta in blueprint.module.state_dict().items():
        path, _, role = name.rpartition(".")
        layer = blueprint.module.get_submodule(path)
        if meta.dtype is torch.int8:
            state[name] = _integers(_generator(seed, name), meta.shape)
            continue
        if not meta.is_floating_point():
            state[name] = torch.zeros(meta.shape, dtype=meta.dtype)
            continue
        centre, bound = _distribution(layer, role, meta.shape)
        gain = blueprint.gains.get(layer, 1.0) if role in ("weight", "bias") else 1.0
        state[name] = _uniform(_generator(seed, name), meta.shape, gain * centre, gain * bound)
    blueprint.module.load_state_dict(state, assign=True)


def _distribution(layer: nn.Module, role: str, shape: torch.Size) -> tuple[float, float]:
    """Choose the centre and half width of a tensor's values."""
    if role == "running_var" or (role == "weight" and isinstance(layer, _NORMS)):
        return 1, 0.25
    if role in ("bias", "running_mean"):
        return 0, _BIAS_BOUND
    if isinstance(layer, nn.Linear | nn.Conv2d):
        return 0, _UNIT_VARIANCE / math.sqrt(math.prod(shape[1:]))
    return 0, 1


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64([seed, zlib.crc32(name.encode())]))


def _integers(generator: np.random.Generator, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(generator.integers(-127, 128, tuple(shape), np.int8))


def _uniform(
    generator: np.random.Generator, shape: tuple[int, ...], centre: float, bound: float
) -> torch.Tensor:
    values = generator.random(tuple(shape), dtype=np.float32)
    values *= 2 * bound
    values += centre - bound
    return torch.from_numpy(values)
