"""A mixture of experts as two grouped products, so that each expert costs what its tokens do."""

import torch
from torch import Tensor, nn

from npucc.compiler.frontend.ops.grouped import grouped_mm


class RoutedExperts(nn.Module):
    """A stack of gated feed-forward networks, as (experts, outputs, inputs)."""

    def __init__(self, gate_up: Tensor, down: Tensor, act: nn.Module):
        super().__init__()
        self.gate_up_proj, self.down_proj, self.act_fn = gate_up, down, act

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Mix the experts' results for (tokens, width); the others are (tokens, choices)."""
        (tokens, per_token), experts = chosen.shape, self.down_proj.shape[0]
        owners, order = chosen.flatten().sort(stable=True)
        ends = owners.float().histc(experts, 0, experts).cumsum(0, dtype=torch.int32)
        gate_up, down = self.gate_up_proj, self.down_proj
        rows = x.index_select(0, order // per_token)
        gate, up = grouped_mm(rows, gate_up.mT, ends).chunk(2, -1)
        results = grouped_mm(self.act_fn(gate) * up, down.mT, ends)
        places = torch.empty_like(order).scatter(
            0, order, torch.arange(order.shape[0], device=x.device)
        )
        results = results.index_select(0, places).reshape(tokens, per_token, -1)
        return (results * shares.unsqueeze(2)).sum(1).to(x.dtype)
