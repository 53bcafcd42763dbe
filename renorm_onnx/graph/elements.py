"""graphsurgeon's nodes and tensors, each tied to the protobuf that it came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from renorm_onnx.graph.storage import Storage
from renorm_onnx.graph.walk import STANDARD_DOMAINS

__all__ = ["Node", "Scope", "Value"]


@dataclass(eq=False)
class Scope:
    """The main graph or one subgraph."""

    proto: onnx.GraphProto
    parent: Scope | None = None
    # The position of each enclosing subgraph among those of its parent.
    address: tuple[int, ...] = ()
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    ports: set[str] = field(default_factory=set)  # The names of its inputs.

    def find(self, name: str) -> Value | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.values:
            scope = scope.parent
        return scope.values[name] if scope else None


class Value(gs.Variable):
    """A tensor. Subgraphs share it with its own scope, so `outputs` has every reader."""

    # graphsurgeon compares by name, which is slow, and sibling subgraphs may reuse names.
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__

    initializer: onnx.TensorProto | None = None  # Unless a caller may override it.
    storage: Storage | None = None  # Of a new constant.
    is_output = False
    is_shadowed = False  # Its name means another tensor in a nested or an enclosing scope.

    def __init__(self, name: str, scope: Scope) -> None:
        super().__init__(name)
        self.scope = scope
        self.source_name = name

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def stored(self) -> onnx.TensorProto | None:
        """The tensor of an initializer or of a Constant node."""
        node = self.producer
        return node.attribute("value") if node and node.kind == "Constant" else self.initializer

    @property
    def sole_reader(self) -> Node | None:
        """The one node that sees these values, if it is in the same scope."""
        readers = (node for node in self.outputs if node.reads_values_of(self))
        first = next(readers, None)
        if first is None or self.is_output or next(readers, None) is not None:
            return None
        return first if first.scope is self.scope else None


class Node(gs.Node):
    """An operator. `kind` is its type if it is a standard one, else `domain::type`."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__

    removed = False
    _last_position = 0

    def __init__(self, proto: onnx.NodeProto, scope: Scope, order: int, outputs: list[Value]):
        super().__init__(proto.op_type, proto.name, {}, None, outputs, proto.domain)
        self.proto = proto
        self.scope = scope
        self.order = order
        self.kind: str = self.op if self.domain in STANDARD_DOMAINS else f"{self.domain}::{self.op}"
        self.label: str = self.name or (outputs[0].name if outputs else "")

    def __str__(self) -> str:
        return f"{self.op} {self.label!r}"

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.proto.attribute[:]:
            if attribute.name == name:
                return onnx.helper.get_attribute_value(attribute)
        return default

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
        if self.removed or self.kind in ("Shape", "Size"):
            return False
        return self.kind != "CastLike" or self.inputs[0] is value
