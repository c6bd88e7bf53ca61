"""A training step in eager PyTorch, with its own optimizers, for the value check."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from npucc.compiler.frontend import optimizers
from npucc.compiler.frontend.randomness import HashedRandomness
from npucc.compiler.frontend.user_code import copy_with, named_tensors, tensors_of
from npucc.ir.graph import Graph
from npucc.tools.checking.compare import Check
from npucc.tools.checking.outputs import check_outputs
from npucc.tools.workloads.request import Model
from npucc.tools.workloads.training.step import RANDOM_STEP, TrainingStep


def check_step(
    step: TrainingStep, graph: Graph, outputs: Sequence[np.ndarray], batches: Sequence[Model]
) -> Check:
    """Judge the loss and all the state after a first step, in which each chip has its batch."""
    names = [port.updates or "loss" for port in graph.outputs]
    calls = [(batch.inputs, dict(batch.kwargs)) for batch in batches]
    check = check_outputs(_FirstStep(step, names), calls, outputs)
    named = zip(check.outputs, names, strict=False)
    return replace(check, outputs=tuple(replace(each, name=name) for each, name in named))


def torch_optimizer(settings: optimizers.Optimizer, module: nn.Module) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.name == "sgd":
        return torch.optim.SGD(module.parameters(), momentum=settings.momentum, **shared)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(module.parameters(), betas=settings.betas, eps=settings.eps, **shared)


class _FirstStep(nn.Module):
    """Trains a copy of the model on each call, and returns the tensors that `names` asks for."""

    def __init__(self, step: TrainingStep, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self._names = step.model.module, names
        self._step = lambda: step  # which copies of this module must not copy

    def forward(self, *calls: Any) -> list[Tensor]:
        modules = [copy_with(self.module, lambda t: t.detach().clone()) for _ in calls]
        losses = list(map(self._passes, modules, calls, range(len(calls))))
        for copies in zip(*(module.parameters() for module in modules), strict=True):
            if len(gradients := [each.grad for each in copies if each.grad is not None]) > 1:
                mean = sum(gradient.to_dense() / len(gradients) for gradient in gradients)
                for each in copies:
                    each.grad = torch.as_tensor(mean).clone()
        ranks = list(map(self._updated, modules, calls, losses))
        return ranks[0] if len(ranks) == 1 else list(map(torch.stack, zip(*ranks, strict=True)))

    def _passes(self, module: nn.Module, call: Any, rank: int) -> Tensor:
        step = self._step()
        total: Any = 0
        with torch.enable_grad(), HashedRandomness(torch.tensor(step.seed + rank), torch.tensor(0)):
            for loss in step.losses(module, *call):
                total = total + loss.detach()
                (loss * (step.loss_scale or 1.0)).backward()
        return total

    def _updated(self, module: nn.Module, call: Any, total: Tensor) -> list[Tensor]:
        step = self._step()
        optimizer, scale = torch_optimizer(step.optimizer, module), step.loss_scale or 1.0
        gradients = [p.grad.div_(scale) for p in module.parameters() if p.grad is not None]
        is_finite = not step.loss_scale or all(each.isfinite().all() for each in gradients)
        if is_finite:
            optimizer.step()
        found = {
            "loss": total,
            RANDOM_STEP: torch.tensor(1),
            optimizers.STEPS_TAKEN: torch.tensor(is_finite, dtype=torch.int32),
            optimizers.FINITE_STEPS: torch.tensor(is_finite, dtype=torch.int32),
            optimizers.LOSS_SCALE: torch.tensor(scale if is_finite else scale / 2),
        }
        found |= {f"input{n}": x for n, x in enumerate(tensors_of(call))}
        found |= named_tensors(module)
        for name, parameter in module.named_parameters():
            for moment in ("momentum_buffer", "exp_avg", "exp_avg_sq"):
                if (full_name := optimizers.moment_name(moment, name)) in self._names:
                    kept = optimizer.state[parameter].get(moment)
                    found[full_name] = torch.zeros_like(parameter) if kept is None else kept
        return [found[name].detach() for name in self._names]
