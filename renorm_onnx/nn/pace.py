"""A step's limits and moving-average rate, from the layer's count of steps."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from renorm_onnx.nn.schedule import Ramp, Schedule

__all__ = [
    "DEFAULT_MOMENTUM",
    "OWN_COUNT",
    "Pace",
    "Rule",
    "pace_on_device",
    "pace_on_host",
    "scalars",
]

DEFAULT_MOMENTUM = 0.01
# Under the default schedule `num_batches_tracked` counts on from here. A lower count therefore
# comes from a BatchNorm, whichever loader put it there, and the schedule starts anew.
OWN_COUNT = 1_000_000_000

_SETTLING_STEPS = 10  # While settling, the average spans one more batch every so many steps.
_ENDLESS = 1 << 62


class Pace(NamedTuple):
    """Numbers on the host, else scalar tensors."""

    r_min: Any
    r_max: Any
    d_min: Any
    d_max: Any
    rate: Any
    count: Any  # The count of steps, brought into the schedule's range.


class Rule(NamedTuple):
    """What steers a training step, besides tensors."""

    eps: float
    schedule: Schedule
    first_count: int  # The count at which the schedule starts.
    momentum: float | None
    settles: bool  # Whether the rate starts at 1 and falls to `momentum`.
    tracks: bool  # Whether the step moves the statistics and the count.

    def ramps(self) -> tuple[Ramp, Ramp, Ramp | None]:
        """By step: r_max, d_max, and the reciprocal of the rate unless that is constant."""
        r, d = self.schedule.ramps()
        if self.momentum is None:
            # An average of no batches has nothing to correct towards, so step 0 is a BatchNorm's.
            r, d = (Ramp(max(ramp.start, 0), *ramp[1:]) for ramp in (r, d))
            return r, d, Ramp(0, _ENDLESS, 1, float(_ENDLESS))
        if not self.settles:
            return r, d, None
        rise = 1 / self.momentum - 1
        return r, d, Ramp(0, max(math.ceil(_SETTLING_STEPS * rise), 1), 1, rise)

    def pace(self, count: Any, dtype: torch.dtype | None = None) -> Pace:
        """For a count that is a number, or a tensor that a compiler or a transform is tracing."""
        first, (r, d, span) = self.first_count, self.ramps()
        count = max(count, first) if isinstance(count, int) else count.clamp(min=first)
        r_max, d_max = r.at(count - first, dtype), d.at(count - first, dtype)
        rate = self.momentum if span is None else 1 / span.at(count - first, dtype)
        return Pace(1 / r_max, r_max, -d_max, d_max, rate, count)


def pace_on_host(rule: Rule, count: int) -> Pace:
    """`rule.pace`, remembered: past the last ramp it stays, and a model's layers keep in step."""
    return _remembered_pace(rule, min(count, _last_count(rule)))


_remembered_pace = functools.lru_cache(64)(Rule.pace)


@functools.lru_cache(64)
def _last_count(rule: Rule) -> int:
    return rule.first_count + max(ramp.start + ramp.length for ramp in rule.ramps() if ramp)


_constants: dict[object, Any] = {}  # Never evicted: a captured CUDA graph may point into them.


def _kept(key: Any, like: Tensor, *values: Any) -> tuple[Tensor, ...]:
    """Numbers as tensors of the type and device of `like`, copied there only once."""
    key = (key, like.dtype, like.device, getattr(like, "fake_mode", None))
    if (tensors := _constants.get(key)) is None:
        tensors = tuple(torch.tensor(v, dtype=like.dtype, device=like.device) for v in values)
        if type(tensors[0]) is type(like):  # Not fake ones, made for a real layer in a dry run.
            _constants[key] = tensors
    return tensors


def scalars(eps: float, like: Tensor) -> tuple[Tensor, ...]:
    """Plus and minus `eps`. Adding a Python number to a short vector takes twice as long."""
    return _kept(eps, like, eps, -eps)


def pace_on_device(rule: Rule, count: Tensor, like: Tensor) -> Pace:
    """`rule.pace` in four kernels: all ramps at once, as the entries of one vector."""
    r, d, span = rule.ramps()
    if max(r.start, d.start) < 0 and not rule.first_count:  # Limits that never change.
        return rule.pace(0)._replace(count=count)
    ramps = (r, d, d._replace(rise=-d.rise), span or r)
    # One further entry raises the count itself to the schedule's start.
    starts = (*(rule.first_count + ramp.start for ramp in ramps), 0)
    bounds = (0, 0, 0, 0, rule.first_count), (*(ramp.length for ramp in ramps), _ENDLESS)
    lines = (*(ramp.base for ramp in ramps), 1), (*(ramp.rise / ramp.length for ramp in ramps), 0)
    start, low, high = _kept((starts, bounds), count, starts, *bounds)
    base, slope = _kept(lines, like, *lines)
    done = (count - start).clamp_(low, high)
    values = base.addcmul(slope, done)
    (r_max, d_max, d_min, _, _), (r_min, _, _, rate, _) = values, values.reciprocal()
    return Pace(r_min, r_max, d_min, d_max, rule.momentum if span is None else rate, done[-1])
