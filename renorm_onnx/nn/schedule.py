"""How the limits on r and d relax over training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from renorm_onnx.errors import InputError

__all__ = ["DEFAULT_SCHEDULE", "Ramp", "Schedule"]

_PAPER_STEPS = 130_000  # The length of the paper's training runs.
_UNLIMITED = 1e30  # Stands in for infinity on a ramp, which starts by multiplying it by zero.


class Ramp(NamedTuple):
    """A value that is `base` until step `start`, then rises by `rise` over `length` steps."""

    start: int
    length: int
    base: float
    rise: float

    def at(self, step: Any, dtype: Any = None) -> Any:
        """A float for a number, and a tensor of `dtype` for a tensor."""
        done = step - self.start
        if not isinstance(done, Tensor):
            return self.base + self.rise * (min(max(done, 0), self.length) / self.length)
        return self.base + self.rise * (done.clamp(0, self.length).to(dtype=dtype) / self.length)


@dataclass(frozen=True)
class Schedule:
    """Batch normalization for `warmup_steps`, then limits that widen linearly.

    The limit on r reaches `r_max` at step `r_steps`, and the one on d reaches `d_max` at
    `d_steps`. A step is one training call of a layer. The defaults are the paper's.
    """

    r_max: float = 3.0
    d_max: float = 5.0
    warmup_steps: int = 5_000
    r_steps: int = 40_000
    d_steps: int = 25_000

    def __post_init__(self) -> None:
        if not (self.r_max >= 1 and self.d_max >= 0):
            raise InputError(f"a schedule needs r_max >= 1 and d_max >= 0, got {self}")
        if not (0 <= self.warmup_steps <= self.r_steps and self.warmup_steps <= self.d_steps):
            raise InputError(f"a schedule needs 0 <= warmup_steps <= r_steps, d_steps, got {self}")

    @classmethod
    def constant(cls, r_max: float = 3.0, d_max: float = 5.0) -> Schedule:
        """The same limits from the first step on. `constant(1, 0)` is batch normalization."""
        return cls(r_max, d_max, 0, 0, 0)

    @classmethod
    def for_steps(cls, steps: int, r_max: float = 3.0, d_max: float = 5.0) -> Schedule:
        """The paper's schedule, scaled to a run of `steps` steps."""
        if not steps >= 1:
            raise InputError(f"a run has at least one step, got {steps}")
        marks = (cls.warmup_steps, cls.r_steps, cls.d_steps)
        return cls(r_max, d_max, *(-int(-mark * steps // _PAPER_STEPS) for mark in marks))

    @property
    def end(self) -> int:
        """The first step with both limits at their final values."""
        return max(self.r_steps, self.d_steps)

    def limits(self, step: Any) -> tuple[Any, Any]:
        """(r_max, d_max) after `step` steps: floats for a number, tensors for a tensor."""
        if isinstance(step, int) and step >= self.r_steps and step >= self.d_steps:
            return float(self.r_max), float(self.d_max)
        r, d = self.ramps()
        return r.at(step), d.at(step)

    def ramps(self) -> tuple[Ramp, Ramp]:
        """The limit on r and the limit on d."""
        return self._ramp(self.r_steps, 1, self.r_max), self._ramp(self.d_steps, 0, self.d_max)

    def _ramp(self, end: int, first: float, last: float) -> Ramp:
        length = max(int(end - self.warmup_steps), 1)
        return Ramp(int(end) - length, length, first, min(last - first, _UNLIMITED))


# What a layer follows if it is given no schedule. docs/evidence.md compares it with tuned ones.
DEFAULT_SCHEDULE = Schedule(3.0, 5.0, 50, 500, 300)
