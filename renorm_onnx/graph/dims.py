"""Reading the shape that a type declares."""

from __future__ import annotations

import onnx

__all__ = ["Dim", "Shape", "dim_of", "is_fixed", "shape_of"]

Dim = int | str | None  # A fixed size, a symbol, or unknown.
Shape = tuple[Dim, ...]


def shape_of(tensor_type: onnx.TypeProto.Tensor) -> Shape | None:
    """None if even the rank is unknown."""
    return tuple(map(dim_of, tensor_type.shape.dim[:])) if tensor_type.HasField("shape") else None


def dim_of(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    """Exporters spell "unknown" as a negative size, "?" or "None". Zero is a real size."""
    if (size := dim.dim_value) > 0 or (size == 0 and dim.HasField("dim_value")):
        return size
    return None if dim.dim_param in ("", "?", "None") else dim.dim_param


def is_fixed(shape: Shape | None) -> bool:
    """Whether every size is a number."""
    return shape is not None and all(isinstance(size, int) for size in shape)
