"""A language model as the step that serves many sequences at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from npucc.compiler.frontend.blocks.shapes import quick_meta_calls
from npucc.compiler.frontend.dynamic.paged import paged_attention
from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.tools.workloads.llm.cache import LayerCache
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.paging import CAPTURED_BLOCKS, Paging
from npucc.tools.workloads.request import Model


@dataclass(frozen=True)
class PagedAccess:
    """What a model sees of the pool during one step. It stands in for a `CacheAccess`."""

    step: "PagedStep"
    token_positions: Tensor
    slots: Tensor
    picks: Tensor
    tables: Mapping[str, Tensor]

    def positions(self, tokens: Tensor) -> Tensor:
        return self.token_positions.unsqueeze(0)

    def mask(self, tokens: Tensor) -> None:
        """Give nothing, since the tables say what each token sees."""

    def picked(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.picks)

    def attend(
        self,
        layer: int,
        heads: Sequence[Tensor],
        mask: None,
        scale: float | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Store keys and values, and attend. `heads` are those and the query before them."""
        step, (query, *new) = self.step, (each[0].transpose(0, 1) for each in heads)
        paging, window = step.paging, step.windows[layer]
        if str(layer) not in step.cache:
            step.cache[str(layer)] = LayerCache()
        cache: Any = step.cache[str(layer)]
        pools = []
        for name, each in zip(("keys", "values"), new, strict=True):
            shape = (CAPTURED_BLOCKS * paging.block_size, *each.shape[1:])
            pools.append(cache.held(name, each, shape).index_copy_(0, self.slots, each))
        decodes, chunks = (
            [
                self.tables[x]
                for x in (f"{kind}s", f"{kind}_lengths_{window}", f"{kind}_pages_{window}")
            ]
            for kind in ("decode", "chunk")
        )
        chunks += [self.tables["chunk_sizes"], self.tables["chunk_tokens"]]
        return paged_attention(
            *(query, pools, self.tables[f"reach_{window}"], decodes, chunks, sinks),
            *(paging.block_size, paging.decode_rows, window),
            *(query.shape[-1] ** -0.5 if scale is None else scale, cap or 0.0),
        ).unsqueeze(0)


class PagedStep(LanguageStep):
    """The step `step(tokens, positions, slots, picks, tables)`, which gives the picks' logits."""

    def __init__(self, model: nn.Module, paging: Paging, windows: Sequence[int]) -> None:
        super().__init__(model, CAPTURED_BLOCKS * paging.block_size)
        self.paging, self.windows = paging, tuple(windows)  # of each layer; 0 is none

    def forward(  # type: ignore[override]
        self, tokens: Tensor, positions: Tensor, slots: Tensor, picks: Tensor, tables: Any
    ) -> Tensor:
        cache: Any = PagedAccess(self, positions, slots, picks, tables)
        return self.logits(tokens.unsqueeze(0), cache)

    def as_model(self) -> Model:
        """Make the caches, and an example call with dynamic numbers of tokens and picks."""
        paging, device = self.paging, next(self.parameters()).device
        pieces = [(0, paging.decode_rows, 1), (0, 2, 1)] if paging.decode_rows < 2 else [(0, 3, 2)]
        *by_token, tables = paging.inputs(sorted(set(self.windows)), pieces)
        arrays = (by_token[0], *by_token, tables)
        inputs = torch.utils._pytree.tree_map(lambda x: torch.tensor(x, device=device), arrays)
        quickly = quick_meta_calls() if device.type == "meta" else torch.no_grad()
        with quickly, traceable_grouped_mm():
            self(*inputs)
        tokens = {0: Dim("tokens", min=1, max=paging.most_tokens)}
        picks = {0: Dim("picks", min=1, max=max(paging.most_picks, 3))}
        of_tables = {name: tokens if name.startswith("reach") else None for name in tables}
        shapes = (tokens, tokens, tokens, picks, of_tables)
        state = tuple(name for name, _ in self.cache.named_buffers("cache"))
        model = Model(self, inputs, options={"context": paging.context}, state=state)
        return replace(model, dynamic_shapes=shapes)
