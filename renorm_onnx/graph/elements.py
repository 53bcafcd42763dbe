"""graphsurgeon's nodes and tensors, each tied to the protobuf that it came from.

`View` keeps their edges, because graphsurgeon's own lists take linear time to edit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from renorm_onnx.graph.dims import Shape
from renorm_onnx.graph.storage import Storage
from renorm_onnx.graph.walk import STANDARD_DOMAINS

__all__ = ["Node", "Scope", "Value"]


class Scope:
    """The main graph, or a subgraph of the node `owner`."""

    def __init__(self, proto: onnx.GraphProto, owner: Node | None = None) -> None:
        self.proto = proto
        self.owner = owner
        self.depth: int = owner.scope.depth + 1 if owner else 0
        self.values: dict[str, Value] = {}  # By their names in the source.
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.is_edited = False
        self.listed: list[Node] = []
        # New nodes wait beside their neighbour until `nodes` is read, so that inserting is quick.
        self.beside: dict[tuple[Node, bool], list[Node]] = defaultdict(list)

    @property
    def nodes(self) -> list[Node]:
        """In an order of execution."""
        if self.is_edited:
            self.listed = list(self._with_neighbours(self.listed))
            self.beside.clear()
        return self.listed

    def find(self, name: str) -> Value | None:
        """The tensor that `name` means here, which may belong to an enclosing scope."""
        return self.values.get(name) or (self.owner.scope.find(name) if self.owner else None)

    def _with_neighbours(self, nodes: list[Node]) -> Iterator[Node]:
        for node in nodes:
            if node.has_neighbours:
                yield from self._with_neighbours(self.beside.get((node, False), []))
            if not node.removed:
                yield node
            if node.has_neighbours:
                yield from self._with_neighbours(self.beside.get((node, True), []))


class Value(gs.Variable):
    """A tensor. Subgraphs share it with its own scope, so `outputs` has every reader."""

    # graphsurgeon compares by name, which is slow, and sibling subgraphs may reuse names.
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__

    noun = "a tensor"
    producer: Node | None = None
    initializer: onnx.TensorProto | None = None  # Unless a caller may override it.
    stored: onnx.TensorProto | None = None  # The tensor of an initializer or a Constant node.
    storage: Storage | None = None  # Of a new constant.
    shape: Shape | None = None  # `Shapes` fills in these three on demand.
    dtype: np.dtype[Any] | None = None
    is_inferred = False
    is_static = False  # It depends on nothing but constants and shapes.
    is_default = False  # It is an initializer, but a caller may override it.
    is_output = False
    is_shadowed = False  # Its name means another tensor in a nested or an enclosing scope.

    def __init__(self, name: str, scope: Scope) -> None:
        self.name = self.source_name = name
        self.scope = scope
        self.outputs: dict[Node, int] = {}  # How many of each reader's inputs it is.

    def __str__(self) -> str:
        return repr(self.source_name)

    @property
    def inputs(self) -> list[Node]:
        return [self.producer] if self.producer else []

    @property
    def sole_reader(self) -> Node | None:
        """The one node that sees these values, if it sees them once and is in the same scope."""
        found = None
        for node, count in () if self.is_output else self.outputs.items():
            if node.reads_values_of(self):
                if found or count > 1 or node.scope is not self.scope:
                    return None
                found = node
        return found

    @property
    def is_inner(self) -> bool:
        """Whether one node in its scope is all that needs it, even for its shape."""
        return len(self.outputs) == 1 and self.sole_reader is not None


class Node(gs.Node):
    """An operator. `kind` is its type if it is a standard one, else `domain::type`."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__

    bodies: tuple[Scope, ...] = ()
    removed = has_neighbours = False
    _attributes: dict[str, onnx.AttributeProto] | None = None
    _last_position = 0

    def __init__(self, proto: onnx.NodeProto, scope: Scope, order: int, outputs: list[Value]):
        self.proto, self.scope, self.order = proto, scope, order
        self.op = self.noun = proto.op_type
        self.name, self.domain = proto.name, proto.domain
        self.kind: str = self.op if self.domain in STANDARD_DOMAINS else f"{self.domain}::{self.op}"
        self.label: str = self.name or (outputs[0].name if outputs else "")
        self.inputs: list[Value] = []
        self.outputs = outputs
        for value in outputs:
            value.producer = self

    def __str__(self) -> str:
        return f"{self.op} {self.label!r}"

    @property
    def attrs(self) -> dict[str, Any]:
        return {
            attribute.name: self.attribute(attribute.name) for attribute in self.proto.attribute
        }

    def attribute(self, name: str, default: Any = None) -> Any:
        if self._attributes is None:
            self._attributes = {attribute.name: attribute for attribute in self.proto.attribute[:]}
        if (attribute := self._attributes.get(name)) is None:
            return default
        if attribute.type == onnx.AttributeProto.INTS:  # Far the commonest case.
            return attribute.ints[:]
        return onnx.helper.get_attribute_value(attribute)

    def operand(self, index: int) -> Value | None:
        """An optional input."""
        present = index < len(self.inputs) and self.inputs[index].name
        return self.inputs[index] if present else None

    def position(self, value: Value) -> int:
        """Where `value` is among the inputs. Going through a wide node in order takes one pass."""
        try:
            self._last_position = self.inputs.index(value, self._last_position)
        except ValueError:
            self._last_position = self.inputs.index(value)
        return self._last_position

    def reads_values_of(self, value: Value) -> bool:
        """False if the node needs only the shape or the type of `value`."""
        if self.kind == "CastLike":
            return self.inputs[0] is value
        return self.kind not in ("Shape", "Size")
