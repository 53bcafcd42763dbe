"""What the rules may ask about a graph."""

from __future__ import annotations

from renorm_onnx.graph.constants import Constants
from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.shapes import Shape, Shapes
from renorm_onnx.graph.storage import Array
from renorm_onnx.graph.view import View
from renorm_onnx.passes.affine import Blocked

__all__ = ["Context"]


class Context:
    def __init__(self, view: View, postpones_checks: bool) -> None:
        self.view = view
        self.postpones_checks = postpones_checks
        self.reads_differently = False  # Set if a rewritten norm may fare better when read again.
        self.shapes = Shapes(view)
        self.constants = Constants(view, self.shapes)

    def shape(self, value: Value) -> Shape:
        shape = self.shapes.of(value)
        if shape is None:
            raise Blocked(f"the shape of {value.source_name!r} is unknown")
        return shape

    def size(self, value: Value, axis: int) -> int:
        shape = self.shape(value)
        size = shape[axis] if -len(shape) <= axis < len(shape) else 1
        if not isinstance(size, int):
            raise Blocked(f"the size of {value.source_name!r} on axis {axis} is not fixed")
        return size

    def argument(self, node: Node, index: int) -> Array | None:
        """An optional input that has to be constant."""
        value = node.operand(index)
        array = None if value is None else self.constants.array(value)
        if value is not None and array is None:
            raise Blocked(f"input {index} of {node} is not constant")
        return array

    def integers(self, node: Node, name: str, index: int) -> list[int] | None:
        """A list that older opsets give as attribute `name`, and newer ones as input `index`."""
        array = self.argument(node, index)
        return node.attribute(name) if array is None else [int(v) for v in array.reshape(-1)]

    def changes_nothing(self, node: Node) -> bool:
        """Whether `node` is an Identity, or a cast to the type that its input has."""
        if node.kind not in ("Identity", "Cast", "CastLike") or not node.inputs or not node.outputs:
            return False
        if node.kind == "Identity":
            return True
        source, target = (self.shapes.dtype(v) for v in (node.inputs[0], node.outputs[0]))
        return source is not None and target is not None and source == target
