"""What the rules may ask about a graph. A question without a certain answer raises `Blocked`."""

from __future__ import annotations

from typing import Any

from renorm_onnx.graph.dims import Shape
from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.storage import Array
from renorm_onnx.graph.view import View
from renorm_onnx.passes.blocked import Blocked

__all__ = ["CONSTANT_WEIGHTS", "Context"]

CONSTANT_WEIGHTS = "if no caller replaces weights, pass --constant-weights (constant_weights=True)"


class Context:
    """A graph, asked only for what is certain."""

    def __init__(self, view: View) -> None:
        self.view, self.shapes, self.constants = view, view.shapes, view.constants
        self.kinds = {node.kind for node in view.nodes}  # Of the source.
        self.places: dict[Node, list[tuple[Any, ...]]] = {}  # Where each Concat puts its parts.

    def shape(self, value: Value) -> Shape:
        shape = self.shapes.of(value)
        if shape is None:
            raise Blocked("the shape of {} is unknown", value)
        return shape

    def size(self, value: Value, axis: int) -> int:
        shape = value.shape or self.shape(value)
        size = shape[axis] if -len(shape) <= axis < len(shape) else 1
        if not isinstance(size, int):
            raise Blocked("the size of {} along an axis that matters is not fixed", value)
        return size

    def constant(self, value: Value) -> Array:
        array = self.constants.array(value)
        if array is None:
            raise self.not_constant(value)
        return array

    def not_constant(self, value: Value) -> Blocked:
        if value.is_default:
            return Blocked(
                "{} is listed as an input, so it is not a constant", value, remedy=CONSTANT_WEIGHTS
            )
        return Blocked("{} is not a constant, or too large to compute", value)

    def argument(self, node: Node, index: int) -> Array | None:
        """An optional input that has to be constant."""
        value = node.operand(index)
        return None if value is None else self.constant(value)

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
