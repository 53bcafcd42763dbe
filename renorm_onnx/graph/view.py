"""The live graph of a model: after every edit it knows its nodes, constants and shapes.

graphsurgeon's own importer is not used: it takes overridable initializers for constants,
copies the outer scope for every subgraph, and forgets which protobuf each element came from.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Sequence
from typing import Any

import onnx

from renorm_onnx.errors import InputError
from renorm_onnx.graph.constants import Constants, mark_static
from renorm_onnx.graph.elements import Node, Scope, Value
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.names import Names
from renorm_onnx.graph.shapes import Shapes
from renorm_onnx.graph.storage import Array, InMemory, Storage
from renorm_onnx.graph.walk import MAX_NESTING, STANDARD_DOMAINS, TOO_DEEP, opset_of, subgraphs

__all__ = ["View"]

_WITHOUT_SUBGRAPHS = {"Add", "BatchNormalization", "Concat", "Conv", "Div", "Mul", "Relu", "Sub"}


class View:
    """A copy of `source` as linked nodes and tensors. `write_back` makes a model of its edits."""

    def __init__(self, source: Model) -> None:
        self.source = source
        self.model = source.with_proto(copy_of(source.proto))
        self.opset = opset_of(source.proto)
        self.scopes = [Scope(self.model.proto.graph)]  # Each after the one that encloses it.
        self.names = Names()
        self.constants = Constants(self)
        self.shapes = Shapes(self)
        self.edited: dict[Node, None] = {}  # Ordered, so that the output is deterministic.
        self.unused: set[Value] = set()  # The constants that `sweep` has removed.
        self._released: list[Value] = []  # Each lost a reader, and may now be unused.
        self.new_constants: list[tuple[Value, Value | None]] = []
        domains = (entry.domain for entry in source.proto.opset_import)
        self._domain = next((domain for domain in domains if domain in STANDARD_DOMAINS), "")
        self._orders, self._is_sorted = itertools.count(), True
        for scope in self.scopes:  # Grows as subgraphs are met.
            self._import(scope)
        if not self._is_sorted:
            self._sort()
        for node in self.nodes:
            mark_static(node)

    @property
    def nodes(self) -> list[Node]:
        """The nodes of all scopes, one scope after another."""
        return [node for scope in self.scopes for node in scope.nodes]

    def new_value(self, like: Value, suffix: str) -> Value:
        """A tensor in the scope of `like`, named after it."""
        return Value(self.names.fresh(f"{like.name}_{suffix}"), like.scope)

    def new_constant(
        self, stem: str, values: Storage | Array, replaces: Value | None = None
    ) -> Value:
        """An initializer. It takes the name and place of `replaces` if that falls out of use."""
        # Before IR 4 every initializer is an input too, which those of a subgraph cannot be.
        in_place = replaces is not None and self.model.proto.ir_version >= 4
        scope = replaces.scope if replaces and in_place else self.scopes[0]
        value = Value(self.names.fresh(stem), scope)
        value.storage = values if isinstance(values, Storage) else InMemory(values)
        value.is_static = scope.is_edited = True
        self.new_constants.append((value, replaces))
        return value

    def insert(
        self,
        anchor: Node,
        op_type: str,
        inputs: Sequence[Value],
        output: Value,
        *,
        after: bool = False,
        name: str = "",
        **attributes: Any,
    ) -> Node:
        """Add a standard operator next to `anchor`, which may have just been removed."""
        if anchor.name and not name:
            name = self.names.fresh(f"{anchor.name}_{op_type}")
        domain = self._domain or None
        proto = onnx.helper.make_node(op_type, [], [], name or None, None, domain, **attributes)
        node = Node(proto, anchor.scope, anchor.order, [output])
        _connect(node, list(inputs))
        mark_static(node)
        anchor.scope.beside[anchor, after].append(node)
        anchor.has_neighbours = True
        self.touch(node)
        return node

    def remove(self, node: Node) -> None:
        """Take `node` out. It still lists its inputs and outputs, but they no longer list it."""
        node.removed = True
        for value in node.inputs:
            value.outputs.pop(node, None)
        for value in node.outputs:
            value.producer = None
        self._released += node.inputs
        self.touch(node)

    def set_input(self, node: Node, index: int, value: Value) -> None:
        """Replace an input, or give one that was optional."""
        while len(node.inputs) <= index:
            _connect(node, [Value("", node.scope)])
        old, node.inputs[index] = node.inputs[index], value
        old.outputs[node] -= 1
        if not old.outputs[node]:
            del old.outputs[node]
        value.outputs[node] = value.outputs.get(node, 0) + 1
        self._released.append(old)
        self.touch(node)

    def set_output(self, node: Node, old: Value, new: Value) -> None:
        node.outputs[node.outputs.index(old)] = new
        old.producer, new.producer = None, node
        self.touch(node)

    def move_readers(self, old: Value, new: Value) -> None:
        for reader, count in list(old.outputs.items()):
            for _ in range(count):
                self.set_input(reader, reader.position(old), new)

    def rename(self, value: Value) -> None:
        """Give a new name to a tensor whose values have changed."""
        if value.name == value.source_name:
            value.name = self.names.fresh(f"{value.name}_rescaled")
            for node in (*value.inputs, *value.outputs):
                self.touch(node)

    def sweep(self) -> None:
        """Remove the constants that edits have left with no reader, and what computed them."""
        while self._released:
            value = self._released.pop()
            if value.is_static and not (value.outputs or value.is_output):
                self.unused.add(value)
                value.scope.is_edited = True
                if value.producer:
                    self.remove(value.producer)

    def touch(self, node: Node) -> None:
        """Note that `node` has to be written anew."""
        self.edited[node] = None
        node.scope.is_edited = True

    def _import(self, scope: Scope) -> None:
        if scope.depth > MAX_NESTING:
            raise self._error(TOO_DEEP)
        graph, values = scope.proto, scope.values
        inputs = dict.fromkeys(info.name for info in graph.input)
        # From IR 4 on, an initializer that is also an input is only a default.
        overridable = inputs if self.model.proto.ir_version >= 4 else ()
        trained = len(self.model.proto.training_info) > 0
        for tensor in graph.initializer[:]:
            value = Value(tensor.name, scope)
            values[value.name] = value
            if value.name not in overridable and not trained:
                value.initializer = value.stored = tensor
                value.is_static = True
            else:
                value.is_default = not trained
        for name in (*inputs, *(sparse.values.name for sparse in graph.sparse_initializer)):
            if name not in values:
                values[name] = Value(name, scope)
        scope.inputs = [values[name] for name in inputs]
        for proto in graph.node[:]:
            outputs = [Value(name, scope) for name in proto.output[:]]
            for value in outputs:
                if value.name and values.setdefault(value.name, value) is not value:
                    raise self._error(f"tensor {value.name!r} is defined twice")
            scope.listed.append(Node(proto, scope, next(self._orders), outputs))
        self.names.update(values, (node.name for node in scope.listed))
        self._link(scope)

    def _link(self, scope: Scope) -> None:
        values = scope.values
        for node in scope.listed:
            _connect(node, [values.get(n) or self._outer(scope, n) for n in node.proto.input[:]])
            for value in node.inputs:
                if value.producer and not _precedes(value.producer, node):
                    self._is_sorted = False
            if node.kind not in _WITHOUT_SUBGRAPHS:
                node.bodies = tuple(Scope(body, node) for body in subgraphs(node.proto))
                self.scopes += node.bodies
        scope.outputs = [self._outer(scope, info.name) for info in scope.proto.output]
        for value in scope.outputs:
            value.is_output = True
        for name, value in values.items() if scope.owner else ():
            if scope.owner and (outer := scope.owner.scope.find(name)):
                value.is_shadowed = outer.is_shadowed = True

    def _outer(self, scope: Scope, name: str) -> Value:
        value = scope.find(name) if name else Value("", scope)
        if value is None:
            raise self._error(f"tensor {name!r} is used, but nothing defines it")
        return value

    def _sort(self) -> None:
        sorter: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter()
        for node in self.nodes:
            sorter.add(node, *(value.producer for value in node.inputs if value.producer))
            if node.scope.owner:
                sorter.add(node.scope.owner, node)
        try:
            for order, node in enumerate(sorter.static_order()):
                node.order = order
        except graphlib.CycleError as error:
            raise self._error(f"the graph has a cycle through {error.args[1][0]}") from error
        for scope in self.scopes:
            scope.listed.sort(key=lambda node: node.order)

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.source.label}: {cause}")


def _connect(node: Node, inputs: list[Value]) -> None:
    node.inputs += inputs
    for value in inputs:
        value.outputs[node] = value.outputs.get(node, 0) + 1


def _precedes(producer: Node, reader: Node) -> bool:
    while reader.scope is not producer.scope and reader.scope.owner:
        reader = reader.scope.owner
    return producer.order < reader.order
