"""`verify_fold`: checking what a fold made of a model."""

from __future__ import annotations

from typing import Any

from renorm_onnx.checking.result import Verification
from renorm_onnx.checking.verification import verify
from renorm_onnx.graph.model import Model
from renorm_onnx.runtime.inputs import Shapes

__all__ = ["verify_fold"]


def verify_fold(
    original: Model,
    folded: Model,
    *,
    inputs: Any = None,
    shapes: Shapes | None = None,
    rtol: float | None = None,
) -> Verification:
    """Check that `folded` computes what `original` does. The options are `verify`'s."""
    return verify(original, folded, inputs, shapes=shapes, rtol=rtol)
