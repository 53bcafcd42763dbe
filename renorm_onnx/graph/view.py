"""The editable view of a model. Edits are recorded here and reach the model in `write_back`.

graphsurgeon's own importer is not used: it takes overridable initializers for constants,
copies the outer scope for every subgraph, and forgets which protobuf each element came from.
"""

from __future__ import annotations

import graphlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import onnx

from renorm_onnx.errors import InputError
from renorm_onnx.graph.elements import Node, Scope, Value
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.storage import Storage
from renorm_onnx.graph.walk import MAX_NESTING, TOO_DEEP, opset_of, subgraphs

__all__ = ["View"]


class View:
    def __init__(self, source: Model) -> None:
        self.source = source
        self.model = source.with_proto(copy_of(source.proto))
        self.opset = opset_of(source.proto)
        self.nodes: list[Node] = []
        self.scopes = [Scope(self.model.proto.graph)]
        self.edited: dict[Node, None] = {}  # Ordered, so that the output is deterministic.
        self.before: dict[Node, list[Node]] = defaultdict(list)
        self.after: dict[Node, list[Node]] = defaultdict(list)
        self.released: list[Value] = []  # Each lost a reader, and may now be unused.
        self.new_constants: list[tuple[Value, Value | None]] = []
        self._names: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._owners: dict[Scope, Node] = {}
        self._is_sorted = True
        for scope in self.scopes:  # Grows as subgraphs are met.
            self._import(scope)
        if not self._is_sorted:
            self._refuse_cycles()

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._names.add(name)
        return name

    def new_value(self, like: Value, suffix: str) -> Value:
        """A tensor with the shape and type of `like`."""
        value = Value(self.fresh_name(f"{like.name}_{suffix}"), like.scope)
        value.source_name = like.source_name
        return value

    def new_constant(self, stem: str, storage: Storage, replaces: Value | None = None) -> Value:
        """An initializer. It takes the name and place of `replaces` if that falls out of use."""
        value = Value(self.fresh_name(stem), self.scopes[0])
        value.storage = storage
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
        """Add a standard operator next to `anchor`, which may be a removed node."""
        if anchor.name and not name:
            name = self.fresh_name(f"{anchor.name}_{op_type}")
        proto = onnx.helper.make_node(op_type, [], [], name or None, **attributes)
        node = Node(proto, anchor.scope, anchor.order, [output])
        node.inputs.extend(inputs)
        (self.after if after else self.before)[anchor].append(node)
        self.edited[node] = None
        return node

    def remove(self, node: Node) -> None:
        # It stays in the reader lists of its inputs: leaving those takes linear time.
        node.removed = True
        node.outputs.clear()
        self.released += node.inputs
        self.edited[node] = None

    def set_input(self, node: Node, index: int, value: Value) -> None:
        if index == len(node.inputs):
            node.inputs.append(value)
        else:
            self.released.append(node.inputs[index])
            node.inputs[index] = value
        self.edited[node] = None

    def set_output(self, node: Node, old: Value, new: Value) -> None:
        node.outputs[node.outputs.index(old)] = new
        self.edited[node] = None

    def move_readers(self, old: Value, new: Value) -> None:
        for reader in list(old.outputs):
            if not reader.removed:
                self.set_input(reader, reader.position(old), new)

    def rename(self, value: Value) -> None:
        """Give a new name to a tensor whose values have changed."""
        if value.name == value.source_name:
            value.name = self.fresh_name(f"{value.name}_rescaled")
        self.edited.update(dict.fromkeys(value.inputs + value.outputs))

    def _import(self, scope: Scope) -> None:
        if len(scope.address) > MAX_NESTING:
            raise self._error(TOO_DEEP)
        graph, values = scope.proto, scope.values
        inputs = scope.ports = {info.name for info in graph.input}
        # From IR 4 on, an initializer that is also an input is only a default.
        overridable = inputs if self.model.proto.ir_version >= 4 else ()
        trained = len(self.model.proto.training_info) > 0
        for tensor in graph.initializer:
            name = tensor.name
            value = values[name] = Value(name, scope)
            if name not in overridable and not trained:
                value.initializer = tensor
        for name in (*inputs, *(sparse.values.name for sparse in graph.sparse_initializer)):
            if name not in values:
                values[name] = Value(name, scope)
        for proto in graph.node:
            outputs = [Value(name, scope) for name in proto.output[:]]
            for value in outputs:
                if value.name and values.setdefault(value.name, value) is not value:
                    raise self._error(f"tensor {value.name!r} is defined twice")
            node = Node(proto, scope, len(self.nodes), outputs)
            self.nodes.append(node)
            scope.nodes.append(node)
            self._names.add(node.name)
        self._names.update(values)
        self._link(scope)

    def _link(self, scope: Scope) -> None:
        values, owner, children = scope.values, self._owners.get(scope), 0
        for node in scope.nodes:
            inputs = [values.get(name) or self._outer(scope, name) for name in node.proto.input[:]]
            node.inputs.extend(inputs)
            for value in inputs:
                if value.inputs and not _precedes(value.inputs[0], node, self._owners):
                    self._is_sorted = False
            for body in subgraphs(node.proto):
                child = Scope(body, scope, (*scope.address, children))
                children += 1
                self._owners[child] = node
                self.scopes.append(child)
        for info in scope.proto.output:
            (values.get(info.name) or self._outer(scope, info.name)).is_output = True
        if owner is not None:
            for name, value in values.items():
                if outer := owner.scope.find(name):
                    value.is_shadowed = outer.is_shadowed = True

    def _outer(self, scope: Scope, name: str) -> Value:
        value = scope.find(name) if name else Value("", scope)
        if value is None:
            raise self._error(f"tensor {name!r} is used, but nothing defines it")
        return value

    def _refuse_cycles(self) -> None:
        sorter: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter()
        for node in self.nodes:
            sorter.add(node, *(value.producer for value in node.inputs if value.producer))
            if node.scope in self._owners:
                sorter.add(self._owners[node.scope], node)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise self._error(f"the graph has a cycle through {error.args[1][0]}") from error

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.source.label}: {cause}")


def _precedes(producer: Node, reader: Node, owners: dict[Scope, Node]) -> bool:
    while reader.scope is not producer.scope:
        reader = owners[reader.scope]
    return producer.order < reader.order
