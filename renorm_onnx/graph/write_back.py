"""Writing a view's edits into its copy of the model. All that was not edited stays as it was."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx
from onnx import TensorProto

from renorm_onnx.graph.elements import Node, Scope, Value
from renorm_onnx.graph.model import INLINE_ELEMENTS, Model
from renorm_onnx.graph.view import View

__all__ = ["write_back"]


def write_back(view: View, is_pure: Callable[[Node], bool]) -> Model:
    """The edited model. Nodes that are `is_pure` go if the edits left them without a reader."""
    unused = _sweep(view, is_pure)
    added = _name_constants(view, unused)
    for node in view.edited:
        if not node.removed:
            _replace(node.proto.input, [value.name for value in node.inputs])
            _replace(node.proto.output, [value.name for value in node.outputs])
    changed = {view.scopes[0], *(n.scope for n in view.edited), *(v.scope for v in unused)}
    for scope in reversed(view.scopes):  # Inner scopes first: outer ones copy them.
        if scope in changed:
            _write_nodes(view, scope)
            _write_value_info(scope, unused)
            _write_initializers(view, scope, unused, added if scope.parent is None else {})
    return view.model


def _replace(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)


def _sweep(view: View, is_pure: Callable[[Node], bool]) -> set[Value]:
    unused: set[Value] = set()
    readers: dict[Value, int] = {}
    while view.released:
        value = view.released.pop()
        if value not in readers:
            readers[value] = sum(not reader.removed for reader in value.outputs)
        if readers[value] or value.is_output or value in unused:
            continue
        producer = value.producer
        if producer is None:
            if value.initializer is not None or value.storage is not None:
                unused.add(value)
        elif len(producer.outputs) == 1 and is_pure(producer):
            view.remove(producer)
            for operand in producer.inputs:
                if operand in readers:
                    readers[operand] -= 1
    return unused


def _name_constants(view: View, unused: set[Value]) -> dict[str, Value]:
    added: dict[str, Value] = {}
    for value, replaced in view.new_constants:
        if value in unused:
            continue
        vacant = replaced in unused and replaced.scope.parent is None and not replaced.is_shadowed
        if vacant and replaced is not None and replaced.name not in added:
            value.name = replaced.name
        added[value.name] = value
    return added


def _with_neighbours(view: View, node: Node) -> Iterator[onnx.NodeProto]:
    for earlier in view.before.get(node, ()):
        yield from _with_neighbours(view, earlier)
    if not node.removed:
        yield node.proto
    for later in view.after.get(node, ()):
        yield from _with_neighbours(view, later)


def _write_nodes(view: View, scope: Scope) -> None:
    _replace(scope.proto.node, [p for node in scope.nodes for p in _with_neighbours(view, node)])


def _write_value_info(scope: Scope, unused: set[Value]) -> None:
    kept = []
    for info in scope.proto.value_info:
        value = scope.values.get(info.name)
        if value is not None:
            is_gone = (
                value.producer is None
                and value.initializer is None
                and info.name not in scope.ports
            )
            if is_gone or value in unused:
                continue
            info.name = value.name
        kept.append(info)
    _replace(scope.proto.value_info, kept)


def _write_initializers(
    view: View, scope: Scope, unused: set[Value], added: dict[str, Value]
) -> None:
    graph = scope.proto
    new = {name: _tensor(view.model, value) for name, value in added.items()}
    gone = {value.name for value in scope.values.values() if value in unused}
    if view.model.proto.ir_version < 4:  # Every initializer is an input too.
        infos = {
            name: onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            for name, tensor in new.items()
        }
        _update(graph.input, gone, infos)
    _update(graph.initializer, gone, new)


def _update(field: Any, gone: set[str], new: dict[str, Any]) -> None:
    """Drop the entries named in `gone`; one in `new` takes its namesake's place or goes last."""
    named = ((entry.name, entry) for entry in field)
    entries = {name: entry for name, entry in named if name not in gone or name in new}
    _replace(field, list((entries | new).values()))


def _tensor(model: Model, value: Value) -> TensorProto:
    # The graph's elements are cyclic garbage, which must not keep weights in memory.
    storage, value.storage = value.storage, None
    assert storage is not None
    tensor = TensorProto(name=value.name, data_type=storage.data_type, dims=storage.shape)
    if math.prod(storage.shape) > INLINE_ELEMENTS:
        model.attach(tensor, storage)
    else:
        storage.fill(tensor)
    return tensor
