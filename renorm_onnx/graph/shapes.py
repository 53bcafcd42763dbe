"""Types and shapes of tensors. Inference runs only when something needs it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from renorm_onnx.graph.elements import Value
from renorm_onnx.graph.inference import Inference, Shape, shape_in
from renorm_onnx.graph.storage import numpy_type
from renorm_onnx.graph.view import View

__all__ = ["Shape", "Shapes"]

Outline = tuple[Shape | None, np.dtype[Any] | None]


class Shapes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._inference: Inference | None = None
        self._shapes: dict[Value, Shape | None] = {}
        self._outlines: dict[Value, Outline] = {}

    @property
    def has_gaps(self) -> bool:
        return self._inference is not None and self._inference.has_gaps

    def of(self, value: Value) -> Shape | None:
        if value not in self._shapes:
            tensor = value.initializer
            self._shapes[value] = (
                shape_in(self._info(value)) if tensor is None else tuple(tensor.dims)
            )
        return self._shapes[value]

    def dtype(self, value: Value) -> np.dtype[Any] | None:
        if value.initializer is not None:
            return numpy_type(value.initializer.data_type)
        info = self._info(value)
        return None if info is None else numpy_type(info.type.tensor_type.elem_type)

    def outline(self, value: Value) -> Outline:
        """Shape and type, with only the channels known if that spares us inference.

        It does after a layer, so a network whose norms all follow layers needs none.
        """
        if value not in self._outlines:
            self._outlines[value] = _layer_outline(value) or (self.of(value), self.dtype(value))
        return self._outlines[value]

    def copy_outline(self, source: Value, target: Value) -> None:
        if outline := self._outlines.get(source) or _layer_outline(source):
            self._outlines[target] = outline

    def _info(self, value: Value) -> onnx.ValueInfoProto | None:
        self._inference = self._inference or Inference(self._view)
        return self._inference.info(value)


def _layer_outline(value: Value) -> Outline | None:
    node = value.producer
    if node is None or node.kind not in ("Conv", "Gemm") or len(node.inputs) < 2:
        return None
    weight = node.inputs[1].stored
    if weight is None or len(dims := weight.dims) < 2:
        return None
    channels = dims[0 if node.kind == "Conv" or node.attribute("transB") else 1]
    return (None, channels, *[None] * (len(dims) - 2)), numpy_type(weight.data_type)
