"""The training pass: y = weight * ((x - mean) / std * r + d) + bias, with r and d constant.

That is batch normalization with the scale weight * r and the shift weight * d + bias, so it runs
on PyTorch's batch-norm kernels and keeps only x for the backward pass. A compiler gets the
formula itself, which also gives the second derivatives that those kernels lack.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from renorm_onnx.nn.corrections import correct
from renorm_onnx.nn.moments import (
    Moments,
    along_channels,
    measure,
    other_axes,
    plain_strides,
    widen,
)

if TYPE_CHECKING:
    from renorm_onnx.nn.layers import BatchRenorm

__all__ = ["renormalize"]

_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default


def renormalize(
    layer: BatchRenorm, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None
) -> Tensor:
    """One training step of `layer`. `mask` is boolean, with the shape of x but one channel."""
    if x.numel() == 0:
        # One masked value stands in, since other processes may be waiting for this one.
        nothing = x.sum(other_axes(x), keepdim=True).to(x.dtype)
        mask = torch.zeros_like(nothing[:, :1], dtype=torch.bool)
        return _normalize(layer, nothing, weight, bias, mask).expand_as(x).clone()
    size = layer.microbatch_size
    if size is None or size >= x.shape[0]:
        return _normalize(layer, x, weight, bias, mask)
    return _in_microbatches(layer, x, weight, bias, mask, size)


def _in_microbatches(
    layer: BatchRenorm, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, size: int
) -> Tensor:
    """Lay the microbatches side by side, as further channels of one batch."""
    rows, padded = x.shape[0], x
    groups = (rows + size - 1) // size
    if missing := groups * size - rows:
        mask = torch.ones_like(x[:, :1], dtype=torch.bool) if mask is None else mask
        padded, mask = (torch.cat((t, torch.zeros_like(t[:missing]))) for t in (x, mask))

    def side_by_side(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (groups, size)).transpose(0, 1).flatten(1, 2)

    mask = None if mask is None else side_by_side(mask.expand_as(padded))
    y = _normalize(layer, side_by_side(padded), weight.repeat(groups), bias.repeat(groups), mask)
    y = y.unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 1)
    y = y[:rows] if missing else y
    return y.contiguous() if x.is_contiguous() else torch.empty_like(x).copy_(y)


def _normalize(
    layer: BatchRenorm, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None
) -> Tensor:
    group, eps = layer.peers(), layer.eps
    traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    if traced or not (x.is_cpu or x.is_cuda):
        moments = measure(x, mask, group, fused=False)
        std = (moments.var.detach() + eps).sqrt()
        r, d = correct(layer, moments.mean.detach(), std, moments.counts, traced)
        return _formula(x, weight, bias, r, d, moments, eps, mask)
    moments = measure(x if mask is None else x.detach(), mask, group, fused=True)
    std = moments.var.add(_scalar(eps, weight.dtype)).sqrt_()
    r, d = correct(layer, moments.mean, std, moments.counts, traced)
    return _Fused.apply(x, weight, bias, (r, d, moments, std, eps, mask, group))


@functools.lru_cache(64)
def _scalar(value: float, dtype: torch.dtype) -> Tensor:
    """Adding a Python number to a short vector takes three times as long as adding this."""
    return torch.from_numpy(np.array(value, np.float64 if dtype is torch.float64 else np.float32))


def _tidy(x: Tensor) -> Tensor:
    """Keep NaN in the padding out of the gradients. Elsewhere it has reached the moments."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def _formula(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    r: Tensor,
    d: Tensor,
    moments: Moments,
    eps: float,
    mask: Tensor | None,
) -> Tensor:
    gain = along_channels(weight * r * (moments.var + eps).rsqrt(), x)
    shift = along_channels(weight * d + bias, x)
    centered = widen(x if mask is None else _tidy(x)) - along_channels(moments.mean, x)
    return (centered * gain + shift).to(x.dtype)


def _is_large_matrix(x: Tensor) -> bool:
    """Where one multiply-add takes half the time of the CPU kernel that does the same."""
    return x.numel() >= 200_000 and x.dim() == 2 and x.shape[1] >= 64 and x.is_cpu


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, constants: tuple) -> Tensor:
        r, d, (mean, var, _), std, eps, mask, _ = constants
        scale, shift = weight.mul(r), bias.addcmul(weight, d)
        ctx.constants, ctx.scale = constants, scale
        ctx.save_for_backward(x, weight)
        x = x if mask is None else _tidy(x)
        if _is_large_matrix(x) and x.dtype is std.dtype:
            gain = scale / std
            return shift.addcmul_(mean, gain, value=-1).addcmul(x, gain)
        return torch.native_batch_norm(x, scale, shift, mean, var, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        r, d, (mean, var, count), std, eps, mask, group = ctx.constants
        needs_x, scale = ctx.needs_input_grad[0], ctx.scale
        if torch.is_grad_enabled():
            if count is not None:
                return _differentiable_backward(grad, x, weight, ctx.constants)
            scale = weight * r

        # The kernel's own input gradient holds only if the moments came from exactly x.
        wanted = (needs_x and count is None, True, True)
        x = plain_strides(x if mask is None else _tidy(x))
        grad_x, grad_scale, grad_shift = _batch_norm_backward(
            plain_strides(grad), x, scale, None, None, mean, std.reciprocal(), True, eps, wanted
        )
        if needs_x and count is not None:
            sums = torch.stack((grad_scale, grad_shift))
            if group is not None:
                dist.all_reduce(sums, group=group)
            gain = scale / std
            slope, offset = sums.mul_(gain / count.clamp(min=1).neg_())
            grad_x = torch.native_batch_norm(x, slope, offset, mean, var, False, 0.0, eps)[0]
            if mask is not None:
                grad_x.mul_(mask.to(x.dtype))
            grad_x.addcmul_(grad, along_channels(gain, x))
        return grad_x, grad_scale.mul(r).addcmul_(grad_shift, d), grad_shift, None


def _differentiable_backward(
    grad: Tensor, x: Tensor, weight: Tensor, constants: tuple
) -> tuple[Tensor | None, ...]:
    r, d, _, _, eps, mask, group = constants
    # Views, so that a weight which also shaped x is differentiated here for this use alone.
    x, weight, bias = (
        tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        for tensor in (x, weight, torch.zeros_like(weight))
    )
    y = _formula(x, weight, bias, r, d, measure(x, mask, group, fused=False), eps, mask)
    return *torch.autograd.grad(y, (x, weight, bias), grad, create_graph=True), None
