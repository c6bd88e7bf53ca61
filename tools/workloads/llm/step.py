"""One step of a language model, as a module whose buffers are the cache."""

from typing import Any

import torch
from torch import Tensor, nn

from npucc.compiler.frontend.blocks.shapes import quick_meta_calls
from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.tools.workloads.llm.cache import CacheAccess
from npucc.tools.workloads.llm.plan import Plan


class LanguageStep(nn.Module):
    """A model as a step: `step(tokens)` prefills, and `step(tokens, position)` goes on from there.

    Both give the logits of the next token, (batch, vocabulary). A prefill takes what else the model
    reads, such as an image, by keyword. A layer's cache is made when the model first asks for it.
    """

    def __init__(self, model: nn.Module, context: int) -> None:
        super().__init__()
        self.model, self.cache, self.context = model, nn.ModuleDict(), context
        self.example_positions: tuple[int, ...] = ()  # if sequences stand at different ones

    def forward(self, tokens: Tensor, position: Tensor | None = None, **sources: Tensor) -> Tensor:
        cache = CacheAccess(self.cache, self.context, position, self.example_positions)
        return self.logits(tokens, cache, **sources)

    def logits(self, tokens: Tensor, cache: CacheAccess, **sources: Tensor) -> Tensor:
        return self.model(tokens, cache)

    def plan(self) -> Plan:
        """Say how the model is split over chips. If it cannot be, an `Error` says why."""
        model: Any = self.model
        return model.shape.plan

    def in_pytorch(
        self, tokens: Tensor, position: Tensor | None = None, **sources: Tensor
    ) -> Tensor:
        """Take a step on the host. Without values, this only gives the cache its shapes."""
        with quick_meta_calls() if tokens.is_meta else torch.no_grad(), traceable_grouped_mm():
            return self(tokens, position, **sources)
