"""A mixture of experts in fixed shapes, which reads only the experts that tokens are routed to.

Tokens are sorted into blocks of one expert each, and each block gathers its expert's weights. There
are as many blocks as the most uneven routing needs.
"""

import torch
from torch import Tensor, nn

from npucc.tools.workloads.llm.weights import Quantized

# Fewer rows than this keep no array busy for as long as their weights take to arrive.
_LEAST_BLOCK_ROWS = 128


def block_shape(tokens: int, per_token: int, experts: int) -> tuple[int, int]:
    """Count the blocks, and the rows of each, that hold every routing."""
    pairs = tokens * per_token
    if pairs <= experts:
        return pairs, 1
    rows = min(tokens, max(-(-pairs // experts), _LEAST_BLOCK_ROWS))
    return min((pairs + experts * (rows - 1)) // rows, experts * -(-tokens // rows)), rows


class RoutedExperts(nn.Module):
    """A stack of gated feed-forward networks, as (experts, outputs, inputs)."""

    def __init__(self, gate_up: Tensor | Quantized, down: Tensor | Quantized, act: nn.Module):
        super().__init__()
        self.gate_up_proj, self.down_proj, self.act_fn = gate_up, down, act

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Mix the experts' results for (tokens, width); the others are (tokens, choices)."""
        (tokens, per_token), experts = chosen.shape, self.down_proj.shape[0]
        blocks, rows = block_shape(tokens, per_token, experts)
        if rows == 1:
            copies = x.unsqueeze(1).expand(-1, per_token, -1).reshape(blocks, 1, -1)
            results = self._through_experts(copies, chosen.flatten())
        else:
            places, owners = _sorted_into_blocks(chosen.flatten(), experts, blocks, rows)
            token_of_pair = torch.arange(tokens * per_token, device=x.device) // per_token
            sources = places.new_zeros(blocks * rows).index_copy(0, places, token_of_pair)
            padded = x.index_select(0, sources).unflatten(0, (blocks, rows))
            results = self._through_experts(padded, owners).flatten(0, 1).index_select(0, places)
        return (results.reshape(tokens, per_token, -1) * shares.unsqueeze(2)).sum(1).to(x.dtype)

    def _through_experts(self, blocks: Tensor, owners: Tensor) -> Tensor:
        gate, up = (blocks @ _gathered(self.gate_up_proj, owners).mT).chunk(2, -1)
        hidden = self.act_fn(gate) * up
        return hidden @ _gathered(self.down_proj, owners).mT


def _gathered(weights: Tensor | Quantized, owners: Tensor) -> Tensor:
    return weights(owners) if isinstance(weights, Quantized) else weights.index_select(0, owners)


def _sorted_into_blocks(
    chosen: Tensor, experts: int, blocks: int, rows: int
) -> tuple[Tensor, Tensor]:
    """Give the row of each choice, and each block's expert. Spare blocks repeat the last one."""
    is_chosen = (chosen == torch.arange(experts, device=chosen.device).unsqueeze(1)).long()
    so_far = is_chosen.cumsum(1)
    needed = (so_far[:, -1] + rows - 1) // rows
    ends = needed.cumsum(0)
    places = (is_chosen * (((ends - needed) * rows).unsqueeze(1) + so_far - 1)).sum(0)
    numbers = torch.minimum(torch.arange(blocks, device=chosen.device), ends[-1] - 1)
    return places, (ends <= numbers.unsqueeze(1)).sum(1)
