"""Per-channel mean and biased variance of a batch, in float32 or wider."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

__all__ = ["HALF_TYPES", "Moments", "along_channels", "measure", "other_axes", "plain_strides", "widen"]

HALF_TYPES = (torch.float16, torch.bfloat16)
_COLUMNS_PAY_FROM = 16_384  # Elements; below this the extra calls cost more than they save.


class Moments(NamedTuple):
    mean: Tensor
    var: Tensor
    count: Tensor | None = None  # Values behind each channel; None if just the whole of x.


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def plain_strides(x: Tensor) -> Tensor:
    """x, with regular strides on its axes of size 1.

    PyTorch's batch-norm backward kernel gives wrong gradients for a channels-last tensor with
    irregular ones, such as `image.permute(2, 0, 1)[None]`.
    """
    if x.is_contiguous() or not x.requires_grad or torch.jit.is_tracing():
        return x
    if torch.compiler.is_compiling() or 1 not in x.shape:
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
    if x.is_cpu:
        x = widen(x)  # Or the kernel rounds its results to the type of x.
        if x.numel() >= _COLUMNS_PAY_FROM and x.stride(1) > 1 and len(x) > 3 and x.is_contiguous():
            return _by_columns(x)
    return Moments(*torch.batch_norm_update_stats(x, None, None, 0.0))


def _by_columns(x: Tensor) -> Moments:
    """The CPU kernel is vectorized only across channels, so make each position a channel."""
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
    return Moments(mean, (offsets * offsets).sum(axes) / divisor, count.expand_as(mean))


def _across_processes(local: Moments, x: Tensor, group: Any) -> Moments:
    count = local.count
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
