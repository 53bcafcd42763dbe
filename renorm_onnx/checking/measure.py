"""The error of one output over several runs, relative to its scale."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renorm_onnx.checking.result import OutputCheck
from renorm_onnx.runtime.signature import is_float

__all__ = ["Array", "arrays_in", "check_output", "has_nan", "widened"]

Array = NDArray[Any]
_Pair = tuple[Array, Array]

_OWN_SCALE_SIZE = 16  # Fewer values can all be near zero by chance.
_QUIET_ALLOWANCE = 10  # A quiet channel's own scale is an estimate, so it gets this much more.


def arrays_in(value: Any) -> list[Array]:
    """The tensors of a tensor, sequence, map or optional."""
    if value is None:
        return []
    if isinstance(value, dict):
        keys = sorted(value)
        return [np.array(keys), np.array([value[key] for key in keys])]
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays_in(item)]
    return [np.asarray(value)]


def widened(array: Array) -> Array:
    return array if array.dtype.kind == "c" or array.itemsize >= 4 else array.astype(np.float32)


def _is_continuous(array: Array) -> bool:
    return is_float(array.dtype) or array.dtype.kind == "c"


def has_nan(value: Any) -> bool:
    return any(_is_continuous(a) and bool(np.isnan(widened(a)).any()) for a in arrays_in(value))


def check_output(
    name: str, expected: Sequence[Any], actual: Sequence[Any], tolerance: float, rounding: float
) -> OutputCheck:
    """Compare an output's values, one for each run."""

    def refuse(problem: str) -> OutputCheck:
        return OutputCheck(name, math.inf, math.inf, tolerance, problem)

    floats: list[_Pair] = []
    differing = total = 0
    for wanted, given in zip(map(arrays_in, expected), map(arrays_in, actual), strict=True):
        if len(wanted) != len(given):
            return refuse(f"holds {len(given)} tensors, not {len(wanted)}")
        for want, got in zip(wanted, given, strict=True):
            if problem := _incomparable(want, got):
                return refuse(problem)
            if not _is_continuous(want):
                differing, total = differing + int((want != got).sum()), total + want.size
            elif want.size:
                floats.append(_without_infinities(widened(want), widened(got)))
    if differing:
        return refuse(f"{differing} of {total} values differ")
    with np.errstate(over="ignore"):
        gaps = [float(np.abs(got - want).max()) for want, got in floats]
        if not any(gaps):
            return OutputCheck(name, 0.0, 0.0, tolerance)
        peaks = [float(np.abs(want).max()) for want, _ in floats]
        pooled = max(peaks) or max(gaps)
        scales = [
            peak if np.count_nonzero(want) >= _OWN_SCALE_SIZE else pooled
            for peak, (want, _) in zip(peaks, floats, strict=True)
        ]
        error = max(gap / scale for gap, scale in zip(gaps, scales, strict=True))
        # Functions such as erf round at the scale of 1, however small their result.
        ignored = rounding * min(pooled, 8.0)
        if max(gaps) > ignored:
            error = max(error, *(_quiet_error(floats, axis, ignored) for axis in (1, -1)))
    return OutputCheck(name, error, max(gaps), tolerance)


def _incomparable(want: Array, got: Array) -> str | None:
    if want.shape != got.shape:
        return f"shape {list(got.shape)}, not {list(want.shape)}"
    if not (_is_continuous(want) and _is_continuous(got)):
        texts = want.dtype.kind in "OUS" and got.dtype.kind in "OUS"
        return None if texts or want.dtype == got.dtype else f"type {got.dtype}, not {want.dtype}"
    want, got = widened(want), widened(got)
    if np.isfinite(want).all() and np.isfinite(got).all():
        return None
    sides = [side for side, a in (("reference", want), ("candidate", got)) if np.isnan(a).any()]
    if sides:
        return f"NaN in the {' and the '.join(sides)}"
    infinite = np.isinf(want) | np.isinf(got)
    return "infinities differ" if (want[infinite] != got[infinite]).any() else None


def _without_infinities(want: Array, got: Array) -> _Pair:
    infinite = np.isinf(want)
    if not infinite.any():
        return want, got
    return np.where(infinite, 0, want), np.where(infinite, 0, got)


def _quiet_error(pairs: list[_Pair], axis: int, ignored: float) -> float:
    """The largest error of a channel against its own scale, so that loud ones do not hide it.

    A channel can also be small because large terms cancel in it, and then its rounding error is
    as large as the others'. So is its spread over the inputs, which tells the two apart.
    """
    by_width = defaultdict(list)
    for pair in pairs:
        if pair[0].ndim >= (2 if axis == 1 else 3) and pair[0].dtype.kind != "c":
            width = pair[0].shape[axis]
            by_width[width].append([np.moveaxis(a, axis, 0).reshape(width, -1) for a in pair])
    worst = 0.0
    for parts in by_width.values():
        want, got = (np.concatenate(side, axis=1) for side in zip(*parts, strict=True))
        gap, peak, spread = np.abs(got - want).max(1), np.abs(want).max(1), np.ptp(want, axis=1)
        known = (np.count_nonzero(want, axis=1) >= 4) & (spread > 0) & np.isfinite(spread)
        if known.any():
            gap, peak, spread = gap[known], peak[known], spread[known]
            scale = _QUIET_ALLOWANCE * np.maximum(peak, spread * np.median(peak / spread))
            worst = max(worst, float((gap / scale)[gap > ignored].max(initial=0.0)))
    return worst
