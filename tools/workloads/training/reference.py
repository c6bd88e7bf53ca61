"""A training step in eager PyTorch, with its own optimizers, for the value check."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from npucc.compiler.frontend import optimizers
from npucc.compiler.frontend.importer import Imported
from npucc.compiler.frontend.randomness import HashedRandomness
from npucc.compiler.frontend.user_code import copy_with, named_tensors, tensors_of
from npucc.ir.view import View
from npucc.tools.workloads.batches import micro_batches_of
from npucc.tools.workloads.request import Model
from npucc.tools.workloads.training.step import RANDOM_STEP, TrainingStep


def torch_optimizer(settings: optimizers.Optimizer, module: nn.Module) -> torch.optim.Optimizer:
    members = defaultdict(list)
    for name, parameter in module.named_parameters():
        members[settings.group_of(name)].append(parameter)
    groups = [
        {"params": own, "lr": settings.lr * group.lr_factor, "weight_decay": group.weight_decay}
        for group, own in members.items()
    ]
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(groups, betas=settings.betas, eps=settings.eps)


@dataclass(frozen=True, repr=False)
class StepReference:
    """A first training step, in which each chip has its batch and its copy of the model."""

    step: TrainingStep
    batches: Callable[[], Sequence[Model]]
    traced: GraphModule
    imported: Imported
    micro_batches: int = 1

    @property
    def lowered(self) -> tuple[GraphModule, Mapping[str, View]]:
        return self.traced, self.imported.views

    def run(self, mode: AbstractContextManager) -> dict[str, Tensor]:
        """Give the loss and all the state. With several batches, each has them as a first axis."""
        parts = (micro_batches_of(batch, self.micro_batches) for batch in self.batches())
        given = [
            (self.step.model.module, [(x.inputs, dict(x.kwargs)) for x in own]) for own in parts
        ]
        copies = [copy_with(each, lambda tensor: tensor.detach().clone()) for each in given]
        modules, calls = [each[0] for each in copies], [each[1] for each in copies]
        with torch.no_grad(), mode:
            losses = list(map(self._passes, modules, calls, range(len(calls))))
            _average_gradients(modules)
            first, *others = ranks = list(map(self._updated, modules, calls, losses))
            return (
                {name: torch.stack([r[name] for r in ranks]) for name in first} if others else first
            )

    def _passes(self, module: nn.Module, calls: Any, rank: int) -> Tensor:
        step = self.step
        total: Any = 0
        for number, call in enumerate(calls):
            with (
                torch.enable_grad(),
                HashedRandomness(torch.tensor(step.seed + rank), torch.tensor(number)),
            ):
                for loss in step.losses(module, *call):
                    total = total + loss.detach() / len(calls)
                    (loss * (step.loss_scale or 1.0) / len(calls)).backward()
        return total

    def _updated(self, module: nn.Module, call: Any, total: Tensor) -> dict[str, Tensor]:
        step, names = self.step, [port.updates or "loss" for port in self.imported.graph.outputs]
        optimizer, scale = torch_optimizer(step.optimizer, module), step.loss_scale or 1.0
        is_finite = True
        if step.loss_scale:
            gradients = [p.grad.div_(scale) for p in module.parameters() if p.grad is not None]
            is_finite = all(each.to_dense().abs().sum().isfinite() for each in gradients)
        if is_finite and step.optimizer.most_norm is not None:
            for parameter in (each for each in module.parameters() if each.grad is not None):
                parameter.grad = torch.as_tensor(parameter.grad).to_dense()
            nn.utils.clip_grad_norm_(module.parameters(), step.optimizer.most_norm, foreach=False)
        if is_finite:
            optimizer.step()
        found = {
            "loss": total,
            RANDOM_STEP: torch.tensor(self.micro_batches),
            optimizers.STEPS_TAKEN: torch.tensor(is_finite, dtype=torch.int32),
            optimizers.FINITE_STEPS: torch.tensor(is_finite, dtype=torch.int32),
            optimizers.LOSS_SCALE: torch.tensor(scale if is_finite else scale / 2),
        }
        found |= {f"input{n}": x for n, x in enumerate(tensors_of(call))}
        found |= named_tensors(module)
        for name, parameter in module.named_parameters():
            for moment in optimizers.MOMENTS:
                if (full_name := optimizers.moment_name(moment, name)) in names:
                    kept = optimizer.state[parameter].get(moment)
                    found[full_name] = torch.zeros_like(parameter) if kept is None else kept
        return {name: found[name].detach().to_dense() for name in names}


def _average_gradients(modules: Sequence[nn.Module]) -> None:
    for copies in zip(*(module.parameters() for module in modules), strict=True):
        if len(gradients := [each.grad for each in copies if each.grad is not None]) > 1:
            mean = sum(gradient.to_dense() / len(gradients) for gradient in gradients)
            for each in copies:
                each.grad = torch.as_tensor(mean).clone()
