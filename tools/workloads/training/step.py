"""What one training step computes, whether it is traced or run in PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from npucc.compiler.frontend.autocast import accelerator_rules
from npucc.compiler.frontend.optimizers import FIRST_LOSS_SCALE, Group, Optimizer
from npucc.errors import Error
from npucc.tools.run.layout_words import group_of
from npucc.tools.run.options import DYNAMIC, Options
from npucc.tools.workloads.precision import FLOATS, with_dtype
from npucc.tools.workloads.request import Model

RANDOM_STEP = "random.step"


@dataclass(frozen=True)
class TrainingStep:
    """What one training step computes.

    `model` has its labels among its inputs, and with accumulation a batch for each pass.
    """

    model: Model
    optimizer: Optimizer
    passes: int
    autocast: torch.dtype | None
    loss_scale: float | None  # at first
    seed: int

    @staticmethod
    def of(model: Model, options: Options) -> "TrainingStep":
        options = options.with_training_defaults()
        if model.objective:
            model = replace(model, inputs=(*model.inputs, *model.objective.labels))
            model.module.train()
        if not any(parameter.requires_grad for parameter in model.module.parameters()):
            raise Error("The model has no parameter that requires a gradient, so it cannot train.")
        model = with_dtype(model, options.dtype and "fp32")
        if (passes := options.accumulate or 1) > 1:
            call = (model.inputs, dict(model.kwargs))
            inputs, kwargs = tree_map_only(Tensor, lambda t: torch.stack([t] * passes), call)
            model = replace(model, inputs=inputs, kwargs=kwargs)
        settings: Any = options
        is_dynamic = options.loss_scale == DYNAMIC
        optimizer = Optimizer(
            *(settings.optimizer, settings.lr, settings.momentum, settings.weight_decay),
            *(settings.betas, settings.eps, is_dynamic, options.clip_grad_norm),
            tuple(
                Group(
                    pattern,
                    own["lr"] / settings.lr if "lr" in own else 1,
                    own.get("weight_decay", settings.weight_decay),
                )
                for pattern, own in map(group_of, options.param_group)
            ),
        )
        autocast = FLOATS[options.dtype] if options.dtype in ("bf16", "fp16") else None
        scale = FIRST_LOSS_SCALE if is_dynamic else settings.loss_scale or None
        return TrainingStep(model, optimizer, passes, autocast, scale, options.seed)

    def losses(self, module: torch.nn.Module, inputs: Any, kwargs: Any) -> Iterator[Tensor]:
        """Run each forward pass when it is asked for, and give its share of the step's loss."""
        # The rules outlast each forward pass, which its backward pass may repeat.
        with accelerator_rules() if self.autocast else nullcontext():
            if self.passes == 1:
                yield self._loss(module, inputs, kwargs)
                return
            for number in range(self.passes):
                call = tree_map_only(Tensor, itemgetter(number), (inputs, kwargs))
                yield self._loss(module, *call) / self.passes

    def _loss(self, module: torch.nn.Module, inputs: Any, kwargs: Any) -> Tensor:
        objective = self.model.objective
        with (
            torch.autocast("cpu", self.autocast, enabled=bool(self.autocast)),
            # The host's own LSTM kernel has a backward pass that no chip has.
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            _DenseGradients(),
        ):
            if objective is None:
                return _scalar_loss(module(*inputs, **kwargs))
            count = len(inputs) - len(objective.labels)
            output = module(*inputs[:count], **kwargs)
            return _scalar_loss(objective.loss(module, output, *inputs[count:]))


class _DenseGradients(TorchFunctionMode):
    """Trace `sparse=True` as the same gradient in a dense tensor. The update finds its rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.embedding, functional.embedding_bag):
            kwargs = kwargs | {"sparse": False}
        return func(*args, **(kwargs or {}))


def _scalar_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        parts = list(output.values()) if isinstance(output, Mapping) else output
        loss = parts[0] if isinstance(parts, tuple | list) and parts else output
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        what = type(loss).__name__
        if isinstance(loss, Tensor):
            what = f"{str(loss.dtype).removeprefix('torch.')}{list(loss.shape)}"
        raise Error(
            f"To train, the module must return its loss as one floating number, not {what}: as its "
            "output, its first output or its `.loss`. Give it the labels among its inputs."
        )
    if not loss.requires_grad:
        raise Error("The loss depends on no parameter that requires a gradient. Is it detached?")
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
