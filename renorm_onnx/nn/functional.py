"""The training pass: y = weight * ((x - mean) / std * r + d) + bias, with r and d constant.

That is batch normalization with the scale weight * r and the shift weight * d + bias, so it runs
on PyTorch's batch-norm kernels and keeps only x for the backward pass. Tracers and torch.func
get the formula itself. Nothing here knows the layer.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from renorm_onnx import torch_internals
from renorm_onnx.nn.compiling import compiled_step
from renorm_onnx.nn.corrections import DEVICE, HOST, TRACED, Running, step
from renorm_onnx.nn.moments import Batch, Moments, measure, other_axes
from renorm_onnx.nn.normalization import Normalization, by_formula
from renorm_onnx.nn.pace import Rule
from renorm_onnx.nn.replay import once

__all__ = ["Training", "is_traced", "renormalize"]


class Training(NamedTuple):
    """The state and the settings of one training call."""

    running: Running
    rule: Rule
    microbatch_size: int | None = None
    group: Any = None  # The processes that share the batch.
    caller: Hashable = None  # Matches a checkpoint's recomputation with the call that it repeats.


def renormalize(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, training: Training
) -> Tensor:
    """One training step. `mask` is boolean, with the shape of x but one channel."""
    if x.numel() == 0:
        # One masked value stands in, since other processes may be waiting for this one.
        nothing = x.sum(other_axes(x), keepdim=True).to(x.dtype)
        mask = torch.zeros_like(nothing[:, :1], dtype=torch.bool)
        return _normalize(nothing, weight, bias, mask, training).expand_as(x).clone()
    shape = x.shape
    rows, channels = shape[0], shape[1]
    size = min(training.microbatch_size or rows, rows)
    if mask is None and x.numel() * size == rows * channels:  # One value for each channel.
        mask = torch.ones_like(x[:, :1], dtype=torch.bool)
    if size == rows:
        return _normalize(x, weight, bias, mask, training)
    return _in_microbatches(x, weight, bias, mask, training, size)


def is_traced(*tensors: Tensor) -> bool:
    """Whether a compiler, a tracer, torch.func or forward-mode differentiation is at work."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_internals.is_transformed():
        return True
    return torch_internals.is_dual_level_open() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def is_accelerated(x: Tensor) -> bool:
    """Whether kernel launches set the pace. Tests send CPU tensors down this branch too."""
    return not x.is_cpu


def _in_microbatches(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None, training: Training, size: int
) -> Tensor:
    """View the microbatches side by side, as a further axis of channels."""
    rows, padded = x.shape[0], x
    groups = (rows + size - 1) // size
    if missing := groups * size - rows:
        mask = torch.ones_like(x[:, :1], dtype=torch.bool) if mask is None else mask
        padded, mask = (torch.cat((t, torch.zeros_like(t[:missing]))) for t in (x, mask))

    def side_by_side(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (groups, size)).transpose(0, 1)

    mask = None if mask is None else side_by_side(mask)
    y = _normalize(side_by_side(padded), weight, bias, mask, training, channel_axes=2)
    y = y.transpose(0, 1).flatten(0, 1)
    y = y[:rows] if missing else y
    return y if torch.compiler.is_compiling() or y.stride() == x.stride() else _laid_out_like(x, y)


def _laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    return y.contiguous() if x.is_contiguous() else torch.empty_like(x).copy_(y)


def _normalize(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    training: Training,
    channel_axes: int = 1,
) -> Tensor:
    running, rule, _, group, caller = training
    if is_traced(x, weight, bias):
        batch = Batch(x, mask, group, channel_axes)
        moments = measure(batch, fused=False)
        fixed = Moments(moments.mean.detach(), moments.var.detach(), moments.counts)
        if torch_internals.is_exporting():
            r, d, _ = step(fixed, running, rule, TRACED)
        elif torch.compiler.is_compiling():
            r, d = compiled_step(fixed, running, rule)
            if moments.counts is None and channel_axes == 1:  # Its backward compiles leaner.
                return _by_batch_norm(x, weight * r, bias + weight * d, rule.eps)
        else:
            r, d, _ = once(caller, step, fixed, running, rule, TRACED)
        return by_formula(batch, weight, bias, r, d, moments, rule.eps)

    accelerated = is_accelerated(x)
    on_host = not (accelerated or type(x) is not Tensor or torch_internals.is_dispatch_watched())
    finite = mask is not None and on_host and math.isfinite(x.detach().sum())
    batch = Batch(x, mask, group, channel_axes, finite)
    moments = measure(batch, fused=True)
    r, d, std = once(caller, step, moments, running, rule, HOST if on_host else DEVICE)
    if not accelerated or moments.counts is not None or channel_axes > 1:
        return Normalization.apply(x, weight, bias, (batch[1:], r, d, moments, std, rule.eps))
    # PyTorch's own layer measures x once more, but it brings cuDNN and needs no Python backward.
    scale, offset = torch_internals.foreach("mul")([weight, weight], [r, d])
    return _by_batch_norm(x, scale, bias + offset, rule.eps)


def _by_batch_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    cudnn = torch.backends.cudnn.enabled
    return torch.batch_norm(x, scale, shift, None, None, True, 0.0, eps, cudnn)
