"""The stateful step under torch.compile, with activation checkpoints inside or around the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from renorm_onnx.nn import replay
from renorm_onnx.nn.corrections import DEVICE, HOST, TRACED, Running, step
from renorm_onnx.nn.moments import Moments
from renorm_onnx.nn.pace import Rule
from renorm_onnx.nn.schedule import Schedule

__all__ = ["compiled_step"]


def compiled_step(batch: Moments, running: Running, rule: Rule) -> tuple[Tensor, Tensor]:
    """r and d. The compiler sees all the arithmetic, unless a checkpoint reruns the graph."""
    if replay.in_checkpoint:
        plan = rule.schedule
        settings = rule.eps, plan.r_max, plan.d_max, rule.momentum, rule.settles, rule.tracks
        counts = [plan.warmup_steps, plan.r_steps, plan.d_steps, rule.first_count]
        r, d = _replayed_step(*batch, *running, *settings, counts)
    else:
        r, d, _ = step(batch, running, rule, TRACED)
    return torch.ops.renorm_onnx.saved_stack([r, d]).unbind()


@torch.library.custom_op(
    "renorm_onnx::replayed_step",
    mutates_args=("running_mean", "running_var", "steps", "clip_counts"),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _replayed_step(
    mean: Tensor,
    var: Tensor,
    values: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    steps: Tensor,
    clip_counts: Tensor | None,
    eps: float,
    r_max: float,
    d_max: float,
    momentum: float | None,
    settles: bool,
    tracks: bool,
    counts: list[int],
) -> tuple[Tensor, Tensor]:
    """Runs as Python inside a compiled graph, so that it can tell a recomputation."""
    rule = Rule(eps, Schedule(r_max, d_max, *counts[:3]), counts[3], momentum, settles, tracks)
    running = Running(running_mean, running_var, steps, clip_counts)
    where = HOST if mean.is_cpu else DEVICE
    r, d, _ = replay.once(None, step, Moments(mean, var, values), running, rule, where)
    return r.clone(), d.clone()  # The compiler reuses the memory of what it is given.


@_replayed_step.register_fake
def _(mean: Tensor, *_rest: object) -> tuple[Tensor, Tensor]:
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape)


torch.library.define("renorm_onnx::saved_stack", "(Tensor[] tensors) -> Tensor")


@torch.library.impl("renorm_onnx::saved_stack", "CompositeImplicitAutograd")
def _(tensors: list[Any]) -> Tensor:
    """A plain `stack` whose result the compiler has to keep for the backward pass.

    Left to itself it may work r and d out again there, from statistics that have moved since.
    """
    saving, _ = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    with saving:
        return torch.stack(tensors)
