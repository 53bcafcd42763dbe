"""Types and shapes of tensors, inferred on first use from the skeleton alone."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from renorm_onnx.graph.elements import Value
from renorm_onnx.graph.model import INLINE_ELEMENTS, copy_of
from renorm_onnx.graph.storage import numpy_type
from renorm_onnx.graph.view import View
from renorm_onnx.graph.walk import STANDARD_DOMAINS, subgraphs
from renorm_onnx.op.definition import DOMAIN

__all__ = ["Dim", "Shape", "Shapes"]

Dim = int | str | None
Shape = tuple[Dim, ...]
Outline = tuple[Shape | None, np.dtype[Any] | None]
_Address = tuple[int, ...]
_Infos = dict[tuple[_Address, str], onnx.ValueInfoProto]


def _shape(info: onnx.ValueInfoProto | None) -> Shape | None:
    if info is None or not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in dims)


def _layer_outline(value: Value) -> Outline | None:
    node = value.producer
    if node is None or node.kind not in ("Conv", "Gemm") or len(node.inputs) < 2:
        return None
    weight = node.inputs[1].initializer
    if weight is None or len(dims := weight.dims) < 2:
        return None
    channels = dims[0 if node.kind == "Conv" or node.attribute("transB") else 1]
    return (None, channels, *[None] * (len(dims) - 2)), numpy_type(weight.data_type)


def _addressed(graph: onnx.GraphProto, nested: bool) -> list[tuple[_Address, onnx.GraphProto]]:
    graphs: list[tuple[_Address, onnx.GraphProto]] = [((), graph)]
    for address, parent in graphs if nested else ():  # Grows as subgraphs are met.
        bodies = (body for node in parent.node for body in subgraphs(node))
        graphs += [((*address, index), body) for index, body in enumerate(bodies)]
    return graphs


class Shapes:
    """Stored annotations go stale when people edit models, so inference starts without them.

    They fill its gaps only if none of them contradicts it.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._cache: dict[Value, Shape | None] = {}
        self._outlines: dict[Value, Outline] = {}

    def outline(self, value: Value) -> Outline:
        """Shape and type, with only the channels known if that spares us inference.

        It does after a layer, so that a network whose norms all follow layers needs none.
        """
        if value not in self._outlines:
            self._outlines[value] = _layer_outline(value) or (self.of(value), self.dtype(value))
        return self._outlines[value]

    def copy_outline(self, source: Value, target: Value) -> None:
        if outline := self._outlines.get(source) or _layer_outline(source):
            self._outlines[target] = outline

    def of(self, value: Value) -> Shape | None:
        if value not in self._cache:
            tensor = value.initializer
            self._cache[value] = _shape(self._info(value)) if tensor is None else tuple(tensor.dims)
        return self._cache[value]

    def dtype(self, value: Value) -> np.dtype[Any] | None:
        if value.initializer is not None:
            return numpy_type(value.initializer.data_type)
        info = self._info(value)
        return None if info is None else numpy_type(info.type.tensor_type.elem_type)

    def _info(self, value: Value) -> onnx.ValueInfoProto | None:
        return self._inferred.get((value.scope.address, value.source_name))

    @cached_property
    def _inferred(self) -> _Infos:
        bare = self._bare_model()
        inferred = self._infer(bare)
        gaps = {key for key, value in self._computed() if _has_gap(inferred.get(key), value)}
        if not gaps:
            return inferred
        hints = self._layer_input_ranks(gaps, inferred)
        declared = self._collect(self._view.source.proto.graph)
        symbols = {d for i in bare.graph.input for d in _shape(i) or () if isinstance(d, str)}
        if all(_agree(_shape(i), _shape(inferred.get(k)), symbols) for k, i in declared.items()):
            hints |= {key: info for key, info in declared.items() if key in gaps and _shape(info)}
        if not hints:
            return inferred
        graphs = dict(_addressed(bare.graph, len(self._view.scopes) > 1))
        outputs = {(at, info.name): info for at, graph in graphs.items() for info in graph.output}
        for key, info in hints.items():
            (outputs.get(key) or graphs[key[0]].value_info.add()).CopyFrom(info)
        return self._infer(bare)

    def _computed(self) -> list[tuple[tuple[_Address, str], Value]]:
        return [
            ((scope.address, name), value)
            for scope in self._view.scopes
            for name, value in scope.values.items()
            if value.inputs and value.inputs[0].kind not in _SHAPE_KEEPING
        ]

    def _bare_model(self) -> onnx.ModelProto:
        view = self._view
        bare = copy_of(view.source.proto)
        scopes = {scope.address: scope for scope in view.scopes}
        for address, graph in _addressed(bare.graph, len(scopes) > 1):
            scope = scopes[address]
            del graph.value_info[:]
            for info in graph.output:
                value = scope.values.get(info.name)
                if value and value.inputs and info.type.HasField("tensor_type"):
                    info.type.tensor_type.ClearField("shape")
            for info in graph.input:
                for dim in info.type.tensor_type.shape.dim:
                    if dim.dim_value < 0 or dim.dim_param in ("?", "None"):  # Both mean "any".
                        dim.Clear()
            self._settle_initializers(graph, scope.values)
            for index, node in enumerate(scope.nodes):
                if node.domain == DOMAIN:  # Its function may have been stripped.
                    proto = graph.node[index]
                    proto.CopyFrom(
                        onnx.helper.make_node("Identity", proto.input[:1], proto.output[:1])
                    )
        if not any(entry.domain in STANDARD_DOMAINS for entry in bare.opset_import):
            bare.opset_import.add(domain="", version=13)
        return bare

    def _settle_initializers(self, graph: onnx.GraphProto, values: dict[str, Value]) -> None:
        """Inference takes values from initializers: hide the overridable, load the external."""
        source = self._view.source
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if values[tensor.name].initializer is None:
                del graph.initializer[index]
            elif tensor.data_location and math.prod(tensor.dims) <= min(INLINE_ELEMENTS, 16):
                source.storage(tensor).fill(tensor)

    def _infer(self, bare: onnx.ModelProto) -> _Infos:
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            bare = onnx.shape_inference.infer_shapes(bare, data_prop=True)
        return self._collect(bare.graph)

    def _collect(self, root: onnx.GraphProto) -> _Infos:
        return {
            (address, info.name): info
            for address, graph in _addressed(root, len(self._view.scopes) > 1)
            for infos in (graph.output, graph.value_info, graph.input)
            for info in infos
        }

    def _layer_input_ranks(self, gaps: set[tuple[_Address, str]], inferred: _Infos) -> _Infos:
        """Behind an unknown operator inference is lost, but a layer fixes the rank of its input."""
        outlines = {}
        for node in self._view.nodes:
            if node.kind not in ("Conv", "ConvTranspose", "Gemm") or len(node.inputs) < 2:
                continue
            x, weight = node.inputs[0], node.inputs[1].initializer
            while x.producer and x.producer.kind in _SHAPE_KEEPING and x.producer.inputs:
                x = x.producer.inputs[0]
            key = (x.scope.address, x.source_name)
            if weight is not None and key in gaps and _shape(inferred.get(key)) is None:
                unknown = [None] * len(weight.dims)
                outlines[key] = onnx.helper.make_tensor_value_info(
                    key[1], weight.data_type, unknown
                )
        return outlines


_SHAPE_KEEPING = {"BatchNormalization", f"{DOMAIN}::BatchRenorm", "Relu", "Identity"}
_LOSES_SIZES = {"Reshape", "Expand", "Resize", "Slice", "Pad", "Tile", "If", "Loop", "Scan"}


def _has_gap(info: onnx.ValueInfoProto | None, value: Value) -> bool:
    if info is None or not info.type.tensor_type.HasField("shape"):
        return info is None or info.type.tensor_type.elem_type != TensorProto.UNDEFINED
    if value.inputs[0].kind not in _LOSES_SIZES:
        return False
    return not all(isinstance(size, int) for size in (_shape(info) or ())[1:])


def _agree(declared: Shape | None, inferred: Shape | None, symbols: set[str]) -> bool:
    if declared is None or inferred is None:
        return True
    return len(declared) == len(inferred) and not any(
        isinstance(a, int) and a != b and (isinstance(b, int) or b in symbols)
        for a, b in zip(declared, inferred, strict=True)
    )
