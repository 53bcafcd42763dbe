"""The stateful part of a training step: take r and d, then move the running statistics.

r = clip(std / running_std, 1 / r_max, r_max)
d = clip((mean - running_mean) / running_std, -d_max, d_max)
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from renorm_onnx.nn.replay import once
from renorm_onnx.nn.schedule import Schedule

if TYPE_CHECKING:
    from renorm_onnx.nn.layers import BatchRenorm

__all__ = ["correct"]


def correct(
    layer: BatchRenorm, mean: Tensor, std: Tensor, count: Tensor | None, traced: bool
) -> tuple[Tensor, Tensor]:
    """r and d for detached batch statistics, which hold a value per microbatch and channel."""
    buffers: Any = layer._buffers  # Module.__getattr__ costs as much as a tensor operation.
    state = buffers["running_mean"], buffers["running_std"], buffers["num_batches_tracked"]
    arguments = (mean, std, count, *state, layer.clip_counts, layer.momentum)
    plan = layer.schedule
    if not traced:
        return once(id(layer), _step, *arguments, plan, mean.is_cpu)
    if torch.compiler.is_exporting() or not torch.compiler.is_compiling():
        return _step(*arguments, plan, False)
    marks = [plan.warmup_steps, plan.r_steps, plan.d_steps]
    return torch.ops.renorm_onnx.saved_step(*arguments, plan.r_max, plan.d_max, marks)


def _step(
    mean: Tensor,
    std: Tensor,
    count: Tensor | None,
    running_mean: Tensor,
    running_std: Tensor,
    steps: Tensor,
    clip_counts: Tensor | None,
    momentum: float | None,
    schedule: Schedule,
    on_host: bool,
) -> tuple[Tensor, Tensor]:
    """Unless `on_host`, no value is read back, since that would stall an accelerator."""
    in_rows = count is not None or mean.numel() != running_mean.numel()
    if in_rows:
        mean, std = mean.view(-1, running_mean.numel()), std.view(-1, running_mean.numel())
    step: Any = steps.item() if on_host else steps.to(mean.dtype)
    r_max, d_max = schedule.limits(step)
    r, d = std.div(running_std), mean.sub(running_mean).div_(running_std)
    if clip_counts is not None:
        seen = std.isfinite() if count is None else std.isfinite() & (count.view_as(std) > 0)
        flags = torch.stack(
            (seen, seen & ((r > r_max) | (r < 1 / r_max)), seen & (d.abs() > d_max))
        )
        clip_counts.add_(flags.flatten(1).sum(1).to(clip_counts.device))
    r.clamp_(1 / r_max, r_max)
    d.clamp_(-d_max, d_max)

    if in_rows:
        r, d = r.view(-1), d.view(-1)
        if count is None:
            mean, std = mean.mean(0), std.mean(0)
        else:
            # With no values at all the shares are NaN, and the batch is passed over below.
            counts = count.view_as(mean)
            shares = counts / counts.sum(0)
            mean, std = (mean * shares).sum(0), (std * shares).sum(0)

    # An inf or NaN anywhere in the batch, or in its mean, shows in std.
    if not on_host:
        usable = std.isfinite().all()
        mean, std = mean.where(usable, running_mean), std.where(usable, running_std)
        steps.add_(usable)
    elif math.isfinite(std.dot(std).item()):
        steps.fill_(step + 1)
    else:
        return r, d
    rate = 1 / (step + 1) if momentum is None else momentum
    running_mean.lerp_(mean, rate)
    running_std.lerp_(std, rate)
    return r, d


@torch.library.custom_op(
    "renorm_onnx::step", mutates_args=("running_mean", "running_std", "steps", "clip_counts")
)
def _opaque_step(
    mean: Tensor,
    std: Tensor,
    count: Tensor | None,
    running_mean: Tensor,
    running_std: Tensor,
    steps: Tensor,
    clip_counts: Tensor | None,
    momentum: float | None,
    r_max: float,
    d_max: float,
    marks: list[int],
) -> tuple[Tensor, Tensor]:
    """Runs as Python inside a compiled graph, so that it notices a checkpoint around the graph."""
    state = running_mean, running_std, steps, clip_counts
    schedule = Schedule(r_max, d_max, *marks)
    r, d = once(None, _step, mean, std, count, *state, momentum, schedule, mean.is_cpu)
    return r.clone(), d.clone()  # The compiler reuses the memory of what it is given.


@_opaque_step.register_fake
def _(mean: Tensor, *_rest: object) -> tuple[Tensor, Tensor]:
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape)


torch.library.define("renorm_onnx::saved_step", _opaque_step._schema)


@torch.library.impl("renorm_onnx::saved_step", "CompositeImplicitAutograd")
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Has the compiler keep r and d under a checkpoint inside the graph, not run the step again."""
    saving, _ = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    with saving:
        return _opaque_step(*arguments)
