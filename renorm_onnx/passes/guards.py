"""When a fold that is exact in real arithmetic is also safe in the stored type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from renorm_onnx.graph.storage import Array, numpy_type
from renorm_onnx.passes.affine import Blocked
from renorm_onnx.passes.norm import Signal

__all__ = [
    "KEPT_APART",
    "LIMITS",
    "Limits",
    "cancellation_reason",
    "check_cancellation",
    "check_inverse",
    "check_rescaling",
    "faintest_scale",
    "is_storable",
]

# Ends the doc string of a subtraction that was set apart, so that a later fold leaves it too.
KEPT_APART = "[kept apart by renorm-onnx: folding this mean would cancel the signal]"


@dataclass(frozen=True)
class Limits:
    epsilon: float
    smallest: float  # The smallest normal number.
    largest: float
    cancellation: float
    # A layer's output was already rounded at the size of its mean, so upstream less is lost.
    upstream_cancellation: float
    inverse_loss: float
    rescaling: float  # By how much activations may grow or shrink on the way to a layer.


_LIMITS_BY_ELEMENT_TYPE = {
    TensorProto.FLOAT16: Limits(2**-10, 2**-14, 65504, 8, 64, 4, 2**8),
    TensorProto.BFLOAT16: Limits(2**-7, 2**-126, 3.38e38, 8, 16, 4, 2**40),
    TensorProto.FLOAT: Limits(2**-23, 2**-126, 3.4e38, 512, 1024, 64, 2**40),
    TensorProto.DOUBLE: Limits(2**-52, 2**-1022, 1.79e308, 2**20, 2**21, 2**16, 2**300),
}
LIMITS = {numpy_type(element): limits for element, limits in _LIMITS_BY_ELEMENT_TYPE.items()}


def cancellation_reason(signal: Signal, dtype: np.dtype[Any]) -> str:
    return (
        f"its mean is {signal.cancellation:.3g} times its signal, "
        f"which one multiply-add in {dtype} would cancel"
    )


def check_cancellation(signal: Signal, dtype: np.dtype[Any], *, upstream: bool = False) -> None:
    limits = LIMITS[dtype]
    if not signal.cancellation <= (
        limits.upstream_cancellation if upstream else limits.cancellation
    ):
        raise Blocked(cancellation_reason(signal, dtype))


def check_inverse(signal: Signal, dtype: np.dtype[Any]) -> None:
    """Undoing a map recovers the signal only if the shift has not drowned it."""
    # A large sigma may be a guess that stands for a tiny gamma, so it earns no credit here.
    spread = np.abs(signal.affine.scale) * np.minimum(signal.sigma, 1)
    level = np.maximum(signal.beta, np.abs(signal.affine.shift))
    if not (level < spread * LIMITS[dtype].inverse_loss).all():
        raise Blocked("another reader would have to undo it, but a scale is zero or too small")
    check_cancellation(signal, dtype)
    check_rescaling(signal, dtype, float(np.abs(signal.affine.scale).min()))


def check_rescaling(signal: Signal, dtype: np.dtype[Any], faintest: float) -> None:
    limit = LIMITS[dtype].rescaling
    if np.abs(signal.affine.scale).max() > limit or faintest < 1 / limit:
        raise Blocked(f"activations on the way could leave the range of {dtype}")


def faintest_scale(signal: Signal, dtype: np.dtype[Any]) -> float:
    """The smallest scale that matters. Trained networks have dead channels far below it."""
    gamma = signal.gamma
    matters = gamma > gamma.max() * 8 * LIMITS[dtype].epsilon
    return float(np.where(matters, np.abs(signal.affine.scale), np.inf).min())


def is_storable(signal: Signal, dtype: np.dtype[Any], *more: Array) -> bool:
    """Whether the scale and the shift, and `more`, survive a cast to `dtype`."""
    limits = LIMITS[dtype]
    arrays = (signal.affine.scale, signal.affine.shift, *more)
    in_range = all(np.abs(values).max() <= limits.largest for values in arrays)
    return in_range and faintest_scale(signal, dtype) >= limits.smallest / 4
