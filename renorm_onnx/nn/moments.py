"""Per-channel mean and biased variance of a batch, in float32 or wider."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

__all__ = [
    "HALF_TYPES",
    "Moments",
    "along_channels",
    "measure",
    "other_axes",
    "plain_strides",
    "widen",
]

HALF_TYPES = (torch.float16, torch.bfloat16)
_DETOURS_PAY_FROM = 50_000  # Elements; below this the extra calls cost more than they save.
_MANY_EXAMPLES, _MANY_POSITIONS = 16, 49


class Moments(NamedTuple):
    mean: Tensor
    var: Tensor
    counts: Tensor | None = None  # Values behind each channel; None if just the whole of x.


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def plain_strides(x: Tensor) -> Tensor:
    """x, with regular strides on its axes of size 1.

    PyTorch's batch-norm backward kernel gives wrong gradients for a channels-last tensor with
    irregular ones, such as `image.permute(2, 0, 1)[None]`.
    """
    if x.is_contiguous() or 1 not in x.shape:
        return x
    moved = x.movedim(1, -1)
    return moved.flatten().view(moved.shape).movedim(-1, 1)


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


def measure(x: Tensor, mask: Tensor | None, group: Any, *, fused: bool) -> Moments:
    """Moments of the values that `mask` keeps, over all processes of `group`.

    They are differentiable unless `fused`.
    """
    if mask is not None:
        moments = _masked(widen(x), mask)
    elif fused:
        moments = _fused(x.detach())
    else:
        var, mean = torch.var_mean(widen(x), other_axes(x), correction=0)
        moments = Moments(mean, var)
    return moments if group is None else _across_processes(moments, x, group)


def _fused(x: Tensor) -> Moments:
    if x.dtype in HALF_TYPES:
        # Only float32 running statistics make the CPU kernel return float32.
        unused = x.new_zeros(2, x.shape[1], dtype=torch.float32)
        return Moments(*torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))
    # On contiguous images the CPU kernel is not vectorized, and takes most of the step.
    if x.numel() >= _DETOURS_PAY_FROM and x.is_cpu and x.stride(1) > 1 and x.is_contiguous():
        if x.shape[0] >= _MANY_EXAMPLES:
            return _by_columns(x)
        if x.stride(1) >= _MANY_POSITIONS:
            mean = x.mean(other_axes(x))
            return Moments(mean, (x - along_channels(mean, x)).square_().mean(other_axes(x)))
    return Moments(*torch.batch_norm_update_stats(x, None, None, 0.0))


def _by_columns(x: Tensor) -> Moments:
    """The kernel is vectorized across channels, so make each position a channel."""
    columns = torch.batch_norm_update_stats(x.flatten(1), None, None, 0.0)
    means, variances = (column.view(x.shape[1], -1) for column in columns)
    mean = means.mean(1, keepdim=True)
    offsets = means.sub_(mean)
    return Moments(mean.view(-1), variances.addcmul_(offsets, offsets).mean(1))


def _masked(x: Tensor, mask: Tensor) -> Moments:
    axes = other_axes(x)
    weights = mask.to(x.dtype)
    count = weights.sum(axes)
    divisor = count.clamp(min=1)
    kept = torch.where(mask, x, 0.0)  # Not a product: padding may hold NaN.
    mean = kept.sum(axes) / divisor
    offsets = kept.addcmul_(weights, along_channels(mean, x), value=-1)
    return Moments(mean, offsets.square_().sum(axes) / divisor, count.expand_as(mean))


def _across_processes(local: Moments, x: Tensor, group: Any) -> Moments:
    count = local.counts
    if count is None:
        count = torch.full_like(local.mean, x.numel() // x.shape[1])
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    # Each process fills its own row. Raw sums of squares would cancel under a large mean.
    row = torch.stack((local.mean, local.var, count))[None]
    table = torch.nn.functional.pad(row, (0, 0, 0, 0, rank, size - rank - 1))
    means, variances, counts = _AllSum.apply(table, group).unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return Moments(mean, (shares * (variances + (means - mean).square())).sum(0), count)


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllSum.apply(grad, ctx.group), None
