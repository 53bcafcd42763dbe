"""The stateful part of a training step: take r and d, then move the running statistics.

    r = clip(batch sigma / sigma, 1 / r_max, r_max)
    d = clip((batch mean - mean) / sigma, -d_max, d_max)

It is sigma that is averaged, and sigma ** 2 - eps that is stored.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renorm_onnx.nn.moments import Moments
from renorm_onnx.nn.pace import Pace, Rule, pace_on_device, pace_on_host, scalars
from renorm_onnx.torch_internals import foreach

__all__ = ["DEVICE", "HOST", "TRACED", "Running", "Where", "step"]


class Where(Enum):
    """How a step may run."""

    HOST = "decisions are made in Python, on values read from the tensors"
    DEVICE = "no value is read back, and as few kernels as possible are launched"
    TRACED = "plain operators only, for a compiler or a transform"


HOST, DEVICE, TRACED = Where


class Running(NamedTuple):
    """The tensors that a step updates in place."""

    mean: Tensor
    var: Tensor
    steps: Tensor
    clip_counts: Tensor | None = None  # Values seen, r clipped and d clipped.


def step(batch: Moments, running: Running, rule: Rule, where: Where) -> tuple[Tensor, ...]:
    """r, d and the batch's sigma, for detached moments by channel or by microbatch and channel."""
    mean, var, counts = batch
    pace, eps, minus_eps = _settings(rule, running, where)
    if where is DEVICE:  # Pairs of short vectors share a launch.
        std, sigma = sigmas = foreach("add")([var, running.var], [eps, eps])
        foreach("sqrt_")(sigmas)
        r, d = foreach("div")([std, mean.sub(running.mean)], [sigma, sigma])
    else:
        std, sigma = var.add(eps).sqrt_(), running.var.add(eps).sqrt_()
        r, d = std.div(sigma), mean.sub(running.mean).div_(sigma)
    if running.clip_counts is not None:
        _count_clipped(running.clip_counts, r, d, counts, pace)
    free_r, free_d = r, d
    clamp: Any = Tensor.clamp_ if where is HOST and counts is None else Tensor.clamp
    r, d = clamp(r, pace.r_min, pace.r_max), clamp(d, pace.d_min, pace.d_max)
    if counts is not None:
        # One value has no spread. Unclipped, r and d give it the running statistics' map.
        enough = counts > 1
        r, d, counts = r.where(enough, free_r), d.where(enough, free_d), counts * enough
    result = r, d, std
    if not rule.tracks:
        return result
    if counts is not None:
        counts = counts.reshape(-1, mean.shape[-1])
        shares = counts / counts.sum(0)  # NaN if nothing counts, which skips the batch below.
        mean, std = (mean * shares).sum(0), (std * shares).sum(0)
    elif mean.dim() > 1:
        mean, std = mean.mean(0), std.mean(0)

    # An inf or NaN anywhere in the batch, or in its mean, shows in std. That batch is skipped.
    if where is HOST:
        if not std.dot(std).item() < math.inf:
            return result
        running.steps.fill_(max(running.steps.item(), pace.count) + 1)
    else:
        usable = std.dot(std) < math.inf if where is DEVICE else std.isfinite().all()
        _store(running.steps, where, torch.add, pace.count, usable)
        mean = mean.where(usable, running.mean)
    if rule.momentum == 0:  # Even a round trip through sigma would move the variance's last bit.
        return result
    if where is DEVICE:
        rates = [pace.rate] * 2 if isinstance(pace.rate, Tensor) else pace.rate
        foreach("lerp_")([running.mean, sigma], [mean, std], rates)
    else:
        lerp_: Any = Tensor.lerp_ if where is HOST else _lerp_by_copy
        lerp_(running.mean, mean, pace.rate)
        lerp_(sigma, std, pace.rate)
    var = torch.addcmul(minus_eps, sigma, sigma, out=running.var if where is HOST else None)
    if where is not HOST:
        _store(running.var, where, torch.where, usable, var, running.var)
    return result


def _settings(rule: Rule, running: Running, where: Where) -> tuple[Any, ...]:
    """The pace, eps and minus eps, each in the form that suits `where`."""
    var = running.var
    if where is HOST:
        return pace_on_host(rule, int(running.steps.item())), *scalars(rule.eps, var)
    if where is DEVICE:
        return pace_on_device(rule, running.steps, var), *scalars(rule.eps, var)
    eps = torch.full((), rule.eps, dtype=var.dtype, device=var.device)
    return rule.pace(running.steps, var.dtype), eps, -eps


def _lerp_by_copy(tensor: Tensor, end: Tensor, rate: Any) -> Tensor:
    return tensor.copy_(tensor.lerp(end, rate))  # vmap has no rule for `lerp_`.


def _store(buffer: Tensor, where: Where, operator: Any, *operands: Any) -> None:
    if where is TRACED:  # Transforms refuse `out`.
        buffer.copy_(operator(*operands))
    else:
        operator(*operands, out=buffer)


def _count_clipped(totals: Tensor, r: Tensor, d: Tensor, counts: Tensor | None, pace: Pace) -> None:
    seen = r.isfinite() if counts is None else r.isfinite() & (counts > 1)
    flags = (seen, seen & ((r > pace.r_max) | (r < pace.r_min)), seen & (d.abs() > pace.d_max))
    totals.add_(torch.stack(flags).flatten(1).sum(1).to(totals.device))
