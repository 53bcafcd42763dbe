"""Turning BatchRenormTraining nodes into BatchRenorm nodes with given statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from renorm_onnx.domain import DOMAIN, INFERENCE, TRAINING
from renorm_onnx.errors import InputError
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.storage import numpy_type
from renorm_onnx.graph.walk import all_nodes
from renorm_onnx.op.function import attach_functions

__all__ = ["freeze"]

_MEAN, _SIGMA = 3, 4  # Input positions. Their updates are outputs 1 and 2.


def freeze(model: Model, statistics: Mapping[str, Any], label: str) -> Model:
    """The inference form of `model`, without the inputs and outputs that carried statistics.

    Each statistic may be given under the name of its input or of its updated output, which wins.
    Arrays under the model's other input and output names are ignored, so a whole feed will do.
    """
    proto = copy_of(model.proto)
    graph = proto.graph
    nodes = [n for n in graph.node if (n.domain, n.op_type) == (DOMAIN, TRAINING)]
    if not nodes:
        raise InputError(f"{model.label}: statistics were given, but it has no {TRAINING} node")
    origin: dict[str, str] = {}  # A layer that is called twice passes its updates along.
    sigmas = set()
    for node in nodes:
        for index in (_MEAN, _SIGMA):
            node.input[index] = origin.get(node.input[index], node.input[index])
            origin[node.output[index - 2]] = node.input[index]
        sigmas.add(node.input[_SIGMA])
        node.op_type = INFERENCE
        del node.output[1:], node.attribute[:]
    if used := next((name for n in all_nodes(proto) for name in n.input if name in origin), None):
        raise InputError(f"{model.label}: cannot freeze it, because it computes with {used!r}")
    names = {name: name for name in origin.values()} | origin
    if unknown := set(statistics) - {*names, *(v.name for v in (*graph.input, *graph.output))}:
        raise InputError(f"{label}: {model.label} has no statistic named {min(unknown)!r}")
    given = {target: statistics[name] for name, target in names.items() if name in statistics}
    if missing := [name for name in origin.values() if name not in given]:
        raise InputError(
            f"{label}: {len(set(missing))} statistics are missing, such as {missing[0]!r}"
        )
    frozen = [_tensor(graph, name, values, name in sigmas, label) for name, values in given.items()]
    for field in (graph.input, graph.output, graph.value_info, graph.initializer):
        for index in reversed(range(len(field))):
            if field[index].name in names:
                del field[index]
    graph.initializer.extend(frozen)
    attach_functions(proto)
    return model.with_proto(proto)


def _tensor(
    graph: onnx.GraphProto, name: str, values: Any, is_sigma: bool, label: str
) -> onnx.TensorProto:
    declared = [(t.data_type, list(t.dims)) for t in graph.initializer if t.name == name]
    for info in graph.input:
        if info.name == name:
            kind = info.type.tensor_type
            declared.append((kind.elem_type, [dim.dim_value for dim in kind.shape.dim]))
    if not declared:
        raise InputError(f"{label}: {name!r} is computed by the model, so it cannot be frozen")
    (data_type, shape), array = declared[0], np.asarray(values)
    if array.dtype.kind in "OSUc" or array.ndim != 1 or (all(shape) and list(array.shape) != shape):
        raise InputError(
            f"{label}: {name!r} must be numbers of shape {shape}, "
            f"not {array.dtype}{list(array.shape)}"
        )
    with np.errstate(over="ignore"):
        array = array.astype(numpy_type(data_type))
    if not np.isfinite(array).all() or (is_sigma and not (array > 0).all()):
        raise InputError(f"{label}: {name!r} must be finite{' and positive' if is_sigma else ''}")
    return numpy_helper.from_array(array, name)
