"""Running onnx's shape inference on a skeleton, without trusting more than the model needs to run.

Stored annotations go stale when people edit models, so inference starts without them. They fill
its gaps only if none of them contradicts it.
"""

from __future__ import annotations

import math
from contextlib import suppress

import onnx
from onnx import TensorProto, helper

from renorm_onnx.domain import DOMAIN, INFERENCE
from renorm_onnx.graph.elements import Node, Scope, Value
from renorm_onnx.graph.model import copy_of
from renorm_onnx.graph.view import View
from renorm_onnx.graph.walk import subgraphs

__all__ = ["Dim", "Inference", "Shape", "shape_in"]

Dim = int | str | None
Shape = tuple[Dim, ...]
_Address = tuple[int, ...]
_Infos = dict[tuple[_Address, str], onnx.ValueInfoProto]

_LONGEST_ARGUMENT = 16  # Shapes, axes and pads have at most this many elements.
_SHAPE_KEEPING = {"BatchNormalization", f"{DOMAIN}::{INFERENCE}", "Relu", "Identity"}
_LOSES_SIZES = {"Reshape", "Expand", "Resize", "Slice", "Pad", "Tile", "If", "Loop", "Scan"}


def shape_in(info: onnx.ValueInfoProto | None) -> Shape | None:
    if info is None or not (kind := info.type.tensor_type).HasField("shape"):
        return None
    return tuple(
        [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in kind.shape.dim[:]]
    )


def _key(value: Value) -> tuple[_Address, str]:
    return value.scope.address, value.source_name


class Inference:
    """`has_gaps` says that some operator lost a shape, so an edited model may tell more."""

    def __init__(self, view: View) -> None:
        self._view = view
        bare = self._bare_model()
        self._infos = self._infer(bare)
        self.has_gaps = self._finds_gaps()
        if self.has_gaps and (
            hints := self._reshapes() | self._layer_inputs() | self._declarations(bare)
        ):
            graphs = dict(self._graphs(bare.graph))
            ports = {(at, i.name): i for at, g in graphs.items() for i in (*g.input, *g.output)}
            for key, info in hints.items():
                (ports.get(key) or graphs[key[0]].value_info.add()).CopyFrom(info)
            self._infos = self._infer(bare)

    def info(self, value: Value) -> onnx.ValueInfoProto | None:
        return self._infos.get(_key(value))

    def _graphs(self, root: onnx.GraphProto) -> list[tuple[_Address, onnx.GraphProto]]:
        graphs: list[tuple[_Address, onnx.GraphProto]] = [((), root)]
        for address, parent in graphs if len(self._view.scopes) > 1 else ():  # The list grows.
            bodies = (body for node in parent.node for body in subgraphs(node))
            graphs += [((*address, index), body) for index, body in enumerate(bodies)]
        return graphs

    def _collect(self, root: onnx.GraphProto) -> _Infos:
        return {
            (address, info.name): info
            for address, graph in self._graphs(root)
            for infos in (graph.output, graph.value_info, graph.input)
            for info in infos
        }

    def _infer(self, bare: onnx.ModelProto) -> _Infos:
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            bare = onnx.shape_inference.infer_shapes(bare, data_prop=True)
        return self._collect(bare.graph)

    def _bare_model(self) -> onnx.ModelProto:
        bare = copy_of(self._view.source.proto)
        if not self._view.opset:
            bare.opset_import.add(domain="", version=13)
        source = self._view.source
        for stub, storage in source.stubs(bare) if source.data_files else ():
            if math.prod(storage.shape) <= _LONGEST_ARGUMENT:
                storage.fill(stub)
        scopes = {scope.address: scope for scope in self._view.scopes}
        for address, graph in self._graphs(bare.graph):
            scope = scopes[address]
            del graph.value_info[:]
            for info in graph.output:
                if info.name not in scope.ports and info.type.HasField("tensor_type"):
                    info.type.tensor_type.ClearField("shape")
            for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
                if dim.dim_value < 0 or dim.dim_param in ("?", "None"):  # All three mean "any".
                    dim.Clear()
            self._settle_initializers(graph, scope)
            for index, node in enumerate(scope.nodes):
                if node.domain == DOMAIN:  # Its function may have been stripped.
                    proto = graph.node[index]
                    proto.op_type, proto.domain = "Identity", ""
                    del proto.input[1:], proto.output[1:], proto.attribute[:]
        return bare

    def _settle_initializers(self, graph: onnx.GraphProto, scope: Scope) -> None:
        """Inference reads initializers, but only those inside the graph at hand."""
        source = self._view.source
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if scope.ports and tensor.name in scope.ports and source.proto.ir_version >= 4:
                del graph.initializer[index]  # A caller may override it.
        names = (name for node in graph.node for name in node.input) if scope.parent else ()
        for name in dict.fromkeys(names):
            outer = None if name in scope.values else scope.find(name)
            stored = outer and outer.stored
            if stored and math.prod(stored.dims) <= _LONGEST_ARGUMENT:
                graph.initializer.append(onnx.numpy_helper.from_array(source.array(stored), name))

    def _finds_gaps(self) -> bool:
        for scope in self._view.scopes:
            for value in scope.values.values():
                if value.initializer is not None:
                    continue
                info = self._infos.get(_key(value))
                if info is None or not info.type.tensor_type.HasField("shape"):
                    return True
                node = value.producer
                if node is not None and node.kind in _LOSES_SIZES:
                    # A reshape usually leaves the batch as -1.
                    sizes = (shape_in(info) or ())[node.kind == "Reshape" :]
                    if any(size is None or str(size).startswith("unk__") for size in sizes):
                        return True
        return False

    def _declarations(self, bare: onnx.ModelProto) -> _Infos:
        declared = self._collect(self._view.source.proto.graph)
        symbols = {dim for info in bare.graph.input for dim in shape_in(info) or ()}
        hints = {}
        for key, info in declared.items():
            stated, inferred = shape_in(info), shape_in(self._infos.get(key))
            if stated is not None and inferred is not None:
                if _contradicts(stated, inferred, symbols - {None}):
                    return {}
                if _fixed_sizes(stated) <= _fixed_sizes(inferred):
                    continue
            if stated is not None:
                hints[key] = info
        return hints

    def _reshapes(self) -> _Infos:
        """Before opset 14, inference gives up on a Reshape whose target is computed."""
        hints = {}
        for node in self._view.nodes:
            if node.kind != "Reshape" or len(node.inputs) != 2 or not node.outputs:
                continue
            y, (rank, *_) = node.outputs[0], shape_in(self.info(node.inputs[1])) or (None,)
            info = self.info(y)
            if (
                info is not None
                and shape_in(info) is None
                and isinstance(rank, int)
                and rank <= _LONGEST_ARGUMENT
            ):
                element = info.type.tensor_type.elem_type
                sizes = self._listed_sizes(node.inputs[1], rank)
                hints[_key(y)] = helper.make_tensor_value_info(y.source_name, element, sizes)
        return hints

    def _listed_sizes(self, target: Value, rank: int) -> list[int | None]:
        """The constant entries of a shape that a Concat puts together one by one."""
        concat, sizes = target.producer, []
        for piece in concat.inputs if concat and concat.kind == "Concat" else ():
            node = piece.producer
            stored = (node.inputs[0] if node and node.kind == "Unsqueeze" else piece).stored
            if stored is not None:
                sizes += [
                    s if s > 0 else None for s in self._view.model.array(stored).ravel().tolist()
                ]
            elif shape_in(self.info(piece)) == (1,):
                sizes.append(None)
        return sizes if len(sizes) == rank else [None] * rank

    def _layer_inputs(self) -> _Infos:
        """Where inference is lost, a layer still fixes the rank and the channels of its input."""
        hints = {}
        for node in self._view.nodes:
            if node.kind not in ("Conv", "ConvTranspose", "Gemm") or len(node.inputs) < 2:
                continue
            x, weight = node.inputs[0], node.inputs[1].stored
            if weight is None or len(weight.dims) < 2:
                continue
            shape = _input_shape(node, weight)
            while x.producer and x.producer.kind in _SHAPE_KEEPING and x.producer.inputs:
                x = x.producer.inputs[0]
            # A layer in a branch that is never taken says nothing about the outer scope.
            if x.scope is node.scope and not _fixed_sizes(shape_in(self.info(x)) or ()):
                hints[_key(x)] = helper.make_tensor_value_info(
                    x.source_name, weight.data_type, shape
                )
        return hints


def _input_shape(layer: Node, weight: TensorProto) -> list[int | None]:
    dims = weight.dims
    if layer.kind == "Gemm":
        channels = dims[1 if layer.attribute("transB") else 0]
        return [channels, None] if layer.attribute("transA") else [None, channels]
    channels = dims[1] * layer.attribute("group", 1) if layer.kind == "Conv" else dims[0]
    return [None, channels, *[None] * (len(dims) - 2)]


def _fixed_sizes(shape: Shape) -> int:
    return sum(isinstance(size, int) for size in shape)


def _contradicts(stated: Shape, inferred: Shape, input_symbols: set[Dim]) -> bool:
    return len(stated) != len(inferred) or any(
        isinstance(a, int) and a != b and (isinstance(b, int) or b in input_symbols)
        for a, b in zip(stated, inferred, strict=True)
    )
