"""Applying a step's moments, r and d to x, with the gradients of that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from renorm_onnx.nn.moments import (
    Batch,
    Moments,
    along_channels,
    measure,
    other_axes,
    plain_strides,
    widen,
)

__all__ = ["Normalization", "by_formula"]

_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default


def by_formula(
    batch: Batch, weight: Tensor, bias: Tensor, r: Tensor, d: Tensor, moments: Moments, eps: float
) -> Tensor:
    """In plain operators, which every transform and every order of derivative can follow."""
    gain = along_channels(weight * r * (moments.var + eps).rsqrt(), batch.x)
    shift = along_channels(weight * d + bias, batch.x)
    return (_centred(batch, moments.mean) * gain + shift).to(batch.x.dtype)


def _centred(batch: Batch, mean: Tensor) -> Tensor:
    x = batch.x
    if batch.mask is not None and not batch.finite:
        # Keeps NaN in the padding out of the gradients. Elsewhere it has reached the moments.
        x = x.nan_to_num(0.0, 0.0, 0.0)
    return widen(x) - along_channels(mean, x)


def _is_large_matrix(x: Tensor) -> bool:
    """Where one multiply-add takes half the time of the CPU kernel that does the same."""
    return x.dim() == 2 and x.numel() >= 200_000 and x.shape[1] >= 64 and x.is_cpu


def _suits_kernels(mask: Tensor | None, _: Any, channel_axes: int, finite: bool) -> bool:
    """PyTorch's kernels know no microbatches, and would spread NaN from the padding."""
    return channel_axes == 1 and (mask is None or finite)


def _map_by_kernel(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, var: Tensor, std: Tensor, eps: float
) -> Tensor:
    """scale * (x - mean) / std + shift, in one pass."""
    if _is_large_matrix(x) and x.dtype is std.dtype:
        gain = scale / std
        return shift.addcmul(mean, gain, value=-1).addcmul(x, gain)
    return torch.native_batch_norm(x, scale, shift, mean, var, False, 0.0, eps)[0]


def _map_in_place(centred: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    if centred.dim() == gain.dim() + 1:  # Only along channels is `addcmul` vectorized.
        return torch.addcmul(shift, centred, gain, out=centred)
    return centred.mul_(along_channels(gain, centred)).add_(along_channels(shift, centred))


class Normalization(torch.autograd.Function):
    """`by_formula` with a hand-written backward pass, which keeps only x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, constants: tuple) -> Tensor:
        layout, r, d, (mean, var, _), std, eps = constants
        scale, shift = weight.mul(r), bias.addcmul(weight, d)
        ctx.constants, ctx.scale = constants, scale
        ctx.save_for_backward(x, weight)
        if _suits_kernels(*layout):
            return _map_by_kernel(x, scale, shift, mean, var, std, eps)
        return _map_in_place(_centred(Batch(x, *layout), mean), scale / std, shift).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        layout, r, d, (mean, var, counts), std, eps = ctx.constants
        needs_x, scale, grad_x = ctx.needs_input_grad[0], ctx.scale, None
        is_plain = counts is None and r.dim() == 1  # The moments came from exactly x.
        if torch.is_grad_enabled():
            if not is_plain:
                return _differentiable_backward(grad, Batch(x, *layout), weight, r, d, eps)
            scale = weight * r

        if _suits_kernels(*layout):
            grad, x = plain_strides(grad), plain_strides(x)
            wanted = needs_x and is_plain, True, True
            grad_x, grad_scale, grad_shift = _batch_norm_backward(
                grad, x, scale, None, None, mean, std.reciprocal(), True, eps, wanted
            )
            centred = None
        else:
            centred, axes = _centred(Batch(x, *layout), mean), other_axes(x, r.dim())
            grad_scale, grad_shift = (centred * grad).sum(axes).div_(std), widen(grad).sum(axes)

        if needs_x and not is_plain:
            # Through the moments, the gradient of each value that counted is linear in that value.
            mask, group, *_ = layout
            sums, gain = torch.stack((grad_scale, grad_shift)), scale / std
            if group is not None:
                dist.all_reduce(sums, group=group)
            if counts is None:
                slope, offset = sums.mul_(gain * (-r.numel() / x.numel()))
            else:
                slope, offset = sums.mul_((-gain / counts).where(counts > 1, 0.0))
            if centred is None:
                grad_x = _map_by_kernel(x, slope, offset, mean, var, std, eps)
            else:
                grad_x = _map_in_place(centred, slope / std, offset)
            if mask is not None:
                grad_x.mul_(mask.to(grad_x.dtype))
            grad_x.addcmul_(grad, along_channels(gain, x))
        # Autograd sums over the microbatches, as it does for anything that was broadcast.
        return grad_x, grad_scale.mul(r).addcmul_(grad_shift, d), grad_shift, None


def _differentiable_backward(
    grad: Tensor, batch: Batch, weight: Tensor, r: Tensor, d: Tensor, eps: float
) -> tuple[Tensor | None, ...]:
    # Views, so that a weight which also shaped x is differentiated here for this use alone.
    x, weight, bias = (
        tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        for tensor in (batch.x, weight, torch.zeros_like(weight))
    )
    batch = batch._replace(x=x)
    y = by_formula(batch, weight, bias, r, d, measure(batch, fused=False), eps)
    return *torch.autograd.grad(y, (x, weight, bias), grad, create_graph=True), None
