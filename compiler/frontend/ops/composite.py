"""Operators written with other PyTorch operators, where PyTorch's export table has no way."""

from math import nan
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from npucc.compiler.frontend.builder import Unsupported
from npucc.compiler.frontend.ops.registry import DECOMPOSITIONS, aten, decomposes
from npucc.compiler.frontend.ops.segments import segment_sums

_LONGEST_COUNTED = 64  # boundaries; more are searched by halving

# PyTorch has these, but leaves them out when it exports.
DECOMPOSITIONS.update(
    get_decompositions(
        [
            aten.addmv.default,
            aten.dist.default,
            aten.grid_sampler_2d.default,
            aten.linalg_vector_norm.default,
            aten.narrow_copy.default,
            aten.unbind_copy.int,
        ]
    )
)


@decomposes(aten._batch_norm_with_update_functional.default)
def batch_norm_with_update(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, momentum, eps = arguments
    results = aten._native_batch_norm_legit_functional(*tensors, True, momentum, eps)
    return *results[:3], tensors[0].new_empty(0, dtype=torch.uint8), *results[3:]


@decomposes(aten.addbmm.default)
def addbmm(bias: Tensor, lhs: Tensor, rhs: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, lhs.transpose(0, 1).flatten(1), rhs.flatten(0, 1), **factors)


@decomposes(aten._trilinear.default)
def trilinear(*arguments: Any) -> Tensor:
    tensors, added, summed = arguments[:3], arguments[3:6], arguments[6]
    axes = range(tensors[0].dim() + len(added[0]))
    *own, kept = ([axis for axis in axes if axis not in each] for each in (*added, summed))
    pair = sorted({*own[0], *own[1]} & {*own[2], *kept})
    first = torch.einsum(tensors[0], own[0], tensors[1], own[1], pair)
    return torch.einsum(first, pair, tensors[2], own[2], kept)


@decomposes(aten._cdist_forward.default)
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if x.shape[-1] else differences.sum(-1)


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    differences = x.index_select(0, first) - x.index_select(0, second)
    return torch.linalg.vector_norm(differences, p, -1) if x.shape[-1] else differences.sum(-1)


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales_gradients: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding_id: int = -1,
) -> tuple[Tensor | None, ...]:
    """Gather rows and merge them into their bags. A spare bag takes those in none."""
    count = len(offsets) - has_last_offset
    bags = bags_of(ids, offsets)
    targets = bags if padding_id < 0 else torch.where(ids == padding_id, count, bags)
    rows = table.index_select(0, ids)
    rows = rows if weights is None else rows * weights[:, None]
    starts = offsets if padding_id < 0 else None
    sizes = segment_sums(torch.ones_like(bags), targets, count, starts)
    inner = torch.promote_types(table.dtype, torch.float32)
    if mode == 2:
        merged = table.new_zeros(count + 1, table.shape[1], dtype=inner)
        merged = merged.index_reduce(0, targets, rows.to(inner), "amax", include_self=False)[:count]
    else:
        merged = segment_sums(rows.to(inner), targets, count, starts)
    merged = merged / sizes.clamp(min=1)[:, None] if mode == 1 else merged
    # The other results are for the backward pass, in the shapes that PyTorch's host kernel gives.
    omits_bags = mode == 0 and padding_id < 0 and table.dtype in (torch.float32, torch.float16)
    return (
        merged.to(table.dtype),
        bags[:0] if omits_bags else bags,
        sizes,
        None if mode == 2 else sizes,
    )


def bags_of(ids: Tensor, offsets: Tensor) -> Tensor:
    """Return the bag that each id is in."""
    ones = torch.ones_like(offsets, dtype=ids.dtype)
    return ids.new_zeros(len(ids) + 1).index_add(0, offsets, ones)[:-1].cumsum(0) - 1


_MOST_COMPARED_BINS = 1024  # comparing with each is quicker than a scatter of single elements


@decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    low: Any
    high: Any
    low, high = (min, max) if min != max or not len(values) else (values.amin(), values.amax())
    is_flat = (low == high) * 1
    low, high = low - is_flat, high + is_flat
    is_inside = (values >= low) & (values <= high)
    places = (
        torch.where(is_inside, (values - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    )
    if bins <= _MOST_COMPARED_BINS:
        numbers = torch.arange(bins, device=x.device).unsqueeze(1)
        return ((places == numbers) & is_inside).sum(1).to(x.dtype)
    return places.new_zeros(bins).index_add(0, places, is_inside.long()).to(x.dtype)


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    boundaries: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if not isinstance(x, Tensor):
        x = boundaries.new_full((), x, dtype=torch.result_type(boundaries, x))
    boundaries = boundaries if sorter is None else boundaries.gather(-1, sorter)
    values, length = x.flatten() if boundaries.dim() == 1 else x, boundaries.shape[-1]

    def is_past(value: Tensor, boundary: Tensor) -> Tensor:
        return ~(boundary > value if right or side == "right" else boundary >= value)

    if length <= _LONGEST_COUNTED:
        passed = is_past(values.unsqueeze(-1), boundaries.unsqueeze(-2)).sum(-1)
    else:
        passed = torch.zeros_like(values, dtype=torch.int64)
        for step in reversed(range(length.bit_length())):
            further = (passed + 2**step).clamp(max=length)
            passed = torch.where(
                is_past(values, boundaries.gather(-1, further - 1)), further, passed
            )
    return passed.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Tensor | float, boundaries: Tensor, **options: bool) -> Tensor:
    return searchsorted(boundaries, x, **options)  # type: ignore[arg-type]


@decomposes(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if source.numel() == 0:
        return x
    # Where the mask is alike along the last axes, it takes whole rows of the source.
    compact, width = mask, 1
    while compact.dim() and (compact.stride(-1) == 0 or compact.shape[-1] == 1):
        if not 0 < width * compact.shape[-1] <= source.numel():
            break
        compact, width = compact[..., 0], width * compact.shape[-1]
    rows = source.flatten()[: source.numel() // width * width].view(-1, width)
    places = (compact.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, rows.index_select(0, places).view(x.shape), x)


@decomposes(aten.put.default)
def put(x: Tensor, places: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((places.flatten(),), source.flatten(), accumulate).view(x.shape)


@decomposes(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if x.dim() == 0 or x.numel() == 0:
        return x.new_full((size, x.dim()), fill_value, dtype=torch.int64)
    is_set = x.flatten() != 0
    slots = torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)
    flat = slots.new_full((size + 1,), -1).scatter(
        0, slots, torch.arange(len(slots), device=x.device)
    )[:size]
    strides = x.contiguous().stride()
    columns = [flat // stride % length for stride, length in zip(strides, x.shape, strict=True)]
    return torch.where(flat[:, None] < 0, fill_value, torch.stack(columns, 1))


def _at_rank(x: Tensor, dim: int, rank: Tensor | int, keepdim: bool) -> tuple[Tensor, ...]:
    ordered = x.sort(dim=dim, stable=True)
    if x.dim() == 0:
        return tuple(ordered)
    picked = (
        each.narrow(dim, rank, 1) if isinstance(rank, int) else each.gather(dim, rank)
        for each in ordered
    )
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _at_rank(x, dim, k - 1, keepdim)


@decomposes(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Return the lower middle element, or the first NaN, which sorts just after the numbers."""
    length, numbers = x.shape[dim] if x.dim() else 1, (x == x).sum(dim, keepdim=True)
    return _at_rank(x, dim, torch.where(numbers < length, numbers, (length - 1) // 2), keepdim)


@decomposes(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _at_rank(x, dim, ((x == x).sum(dim, keepdim=True) - 1).clamp(min=0) // 2, keepdim)


@decomposes(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    return median(x.flatten(), 0)[0] if x.numel() else x.new_full((), nan)


@decomposes(aten.nanmedian.default)
def nanmedian_of_all(x: Tensor) -> Tensor:
    return nanmedian(x.flatten(), 0)[0] if x.numel() else x.new_full((), nan)


@decomposes(aten.take.default)
def take(x: Tensor, places: Tensor) -> Tensor:
    return x.flatten()[places.flatten()].view(places.shape)


@decomposes(aten.repeat_interleave.Tensor)
def repeated_positions(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        raise Unsupported("without output_size")
    places = torch.arange(output_size, device=counts.device)
    return searchsorted(counts.cumsum(0), places, right=True).to(counts.dtype)
