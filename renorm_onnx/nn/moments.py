"""Per-channel mean and biased variance of a batch, in float32 or wider."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

__all__ = [
    "HALF_TYPES",
    "Batch",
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


class Batch(NamedTuple):
    """What one step normalizes."""

    x: Tensor
    mask: Tensor | None = None  # Boolean, with the shape of x but one channel.
    group: Any = None  # The processes that share the batch.
    channel_axes: int = 1  # 2 if x is (example, microbatch, channel, ...).
    finite: bool = False  # Whether the padding is known to hold no inf or NaN.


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


def other_axes(x: Tensor, channel_axes: int = 1) -> list[int]:
    return [0, *range(1 + channel_axes, x.dim())]


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (x.dim() - 1 - values.dim()))


def measure(batch: Batch, *, fused: bool) -> Moments:
    """Moments of the values that the mask keeps, over all processes that share the batch.

    They are differentiable unless `fused`. A channel with fewer than two values has no variance
    to measure, so its moments are constants, with a variance of 1.
    """
    x, mask, group, channel_axes, _ = batch
    x = x.detach() if fused else x
    if mask is not None and batch.finite and x.dim() == 2:
        moments = _of_kept_rows(x, mask)
    elif mask is not None:
        moments = _masked(widen(x), mask, other_axes(x, channel_axes), batch.finite)
    elif fused and channel_axes == 1 and type(x) is Tensor and (x.is_cpu or x.is_cuda):
        moments = _fused(x)  # Its kernel has no form for fake tensors or other devices.
    elif fused and x.is_cpu:
        moments = _in_two_passes(widen(x), other_axes(x, channel_axes))
    else:
        # Spelled as in PyTorch's batch norm, so that a compiler sees one reduction in the two.
        axes = other_axes(x, channel_axes)
        var, mean = torch.var_mean(widen(x), axes, correction=0, keepdim=True)
        moments = Moments(mean.squeeze(axes), var.squeeze(axes))
    if group is not None:
        moments = _across_processes(moments, x, group)
    mean, var, counts = moments
    if counts is None:
        return moments
    enough = counts > 1
    return Moments(
        mean if fused else mean.where(enough, mean.detach()), var.where(enough, 1), counts
    )


def _in_two_passes(x: Tensor, axes: list[int]) -> Moments:
    mean = x.mean(axes)
    return Moments(mean, (x - along_channels(mean, x)).square_().mean(axes))


def _fused(x: Tensor) -> Moments:
    if x.dtype in HALF_TYPES and x.is_cpu:
        # Only float32 running statistics make the CPU kernel return float32.
        unused = x.new_zeros(2, x.shape[1], dtype=torch.float32)
        return Moments(*torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))
    # On contiguous images the CPU kernel is not vectorized, and takes most of the step.
    if x.numel() >= _DETOURS_PAY_FROM and x.is_cpu and x.stride(1) > 1 and x.is_contiguous():
        if x.shape[0] >= _MANY_EXAMPLES:
            return _by_columns(x)
        if x.stride(1) >= _MANY_POSITIONS:
            return _in_two_passes(x, other_axes(x))
    return Moments(*torch.batch_norm_update_stats(x, None, None, 0.0))


def _by_columns(x: Tensor) -> Moments:
    """The kernel is vectorized across channels, so make each position a channel."""
    columns = torch.batch_norm_update_stats(x.flatten(1), None, None, 0.0)
    means, variances = (column.view(x.shape[1], -1) for column in columns)
    mean = means.mean(1, keepdim=True)
    offsets = means.sub_(mean)
    return Moments(mean.view(-1), variances.addcmul_(offsets, offsets).mean(1))


def _of_kept_rows(x: Tensor, mask: Tensor) -> Moments:
    rows = mask.nonzero()[:, 0]
    mean, var, _ = _fused(x.index_select(0, rows) if len(rows) else torch.zeros_like(x[:1]))
    return Moments(mean, var, torch.full_like(mean, len(rows)))


def _masked(x: Tensor, mask: Tensor, axes: list[int], finite: bool) -> Moments:
    weights = mask.to(x.dtype)
    count = weights.sum(axes)
    divisor = count.clamp(min=1)
    kept = x * weights if finite else x.where(mask, 0.0)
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
