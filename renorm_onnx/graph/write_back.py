"""Writing a view's edits into its copy of the model. All that was not edited stays as it was."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import onnx
from onnx import TensorProto

from renorm_onnx.graph.dims import shape_of
from renorm_onnx.graph.elements import Scope, Value
from renorm_onnx.graph.model import INLINE_ELEMENTS, Model
from renorm_onnx.graph.view import View
from renorm_onnx.graph.walk import replace_items

__all__ = ["write_back"]


def write_back(view: View) -> Model:
    """The edited model, without the constants that the edits left with no reader."""
    is_stale = _has_stale_annotations(view)
    view.sweep()
    unused = view.unused
    added = _name_constants(view, unused)
    for node in view.edited:
        if not node.removed:
            node.proto.input[:] = [value.name for value in node.inputs]
            node.proto.output[:] = [value.name for value in node.outputs]
    for scope in reversed(view.scopes):  # Inner scopes first: outer ones copy them.
        if scope.is_edited or is_stale:
            replace_items(scope.proto.node, [node.proto for node in scope.nodes])
            _write_annotations(scope, unused, is_stale)
            _write_initializers(view.model, scope, unused, added[scope])
    return view.model


def _has_stale_annotations(view: View) -> bool:
    """onnxruntime shares buffers by them, so after any edit a stale one can break a run."""
    sound: set[object] = set()  # Few of them differ, and parsing is slow.
    for scope in view.scopes:
        for info in scope.proto.value_info[:]:
            value = scope.values.get(info.name)
            if value is None or value.producer is None or value.is_static:
                continue
            if (key := (info.type.SerializeToString(), view.shapes.of(value))) not in sound:
                declared = shape_of(info.type.tensor_type)
                if declared is not None and view.shapes.is_stale(value, declared):
                    return True
                sound.add(key)
    return False


def _name_constants(view: View, unused: set[Value]) -> dict[Scope, dict[str, Value]]:
    added: dict[Scope, dict[str, Value]] = defaultdict(dict)
    for value, old in view.new_constants:
        if value.outputs:
            is_vacant = old in unused and old.scope is value.scope and not old.is_shadowed
            if old and is_vacant and old.name not in added[value.scope]:
                value.name = old.name
            added[value.scope][value.name] = value
    return added


def _write_annotations(scope: Scope, unused: set[Value], is_stale: bool) -> None:
    kept = []
    for info in scope.proto.value_info[:]:
        if (value := scope.values.get(info.name)) is not None:
            if value in unused or not (value.producer or value.outputs):
                continue
            if value.name != value.source_name:
                info.name = value.name
        if is_stale and info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
        kept.append(info)
    replace_items(scope.proto.value_info, kept)


def _write_initializers(
    model: Model, scope: Scope, unused: set[Value], added: dict[str, Value]
) -> None:
    graph = scope.proto
    new = {name: _tensor(model, value) for name, value in added.items()}
    gone = {value.name for value in scope.values.values() if value in unused}
    if model.proto.ir_version < 4:  # Every initializer is an input too.
        infos = {
            name: onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            for name, tensor in new.items()
        }
        _update(graph.input, gone, infos)
    _update(graph.initializer, gone, new)


def _update(field: Any, gone: set[str], new: dict[str, Any]) -> None:
    """Drop the entries named in `gone`; one in `new` takes its namesake's place or goes last."""
    named = ((entry.name, entry) for entry in field[:])
    entries = {name: entry for name, entry in named if name not in gone or name in new}
    replace_items(field, list((entries | new).values()))


def _tensor(model: Model, value: Value) -> TensorProto:
    storage = value.storage
    assert storage is not None
    tensor = TensorProto(name=value.name, data_type=storage.data_type, dims=storage.shape)
    if math.prod(storage.shape) > INLINE_ELEMENTS:
        model.attach(tensor, storage)
    else:
        storage.fill(tensor)
    return tensor
