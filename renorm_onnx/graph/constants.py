"""Values that are known before the model runs, computed on demand by onnx's evaluator."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.shapes import Shapes
from renorm_onnx.graph.storage import Array, InMemory, Storage
from renorm_onnx.graph.view import View

__all__ = ["MAX_ELEMENTS", "Constants"]

MAX_ELEMENTS = 1 << 26  # Of one computed constant.
MAX_TOTAL_ELEMENTS = 1 << 29

_UNKNOWN = np.iinfo(np.int64).min  # Stands for a dynamic dimension in the result of Shape.
_MOVES_DIMENSIONS = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity"}
_NEVER_GROWS = _MOVES_DIMENSIONS - {"Gather"} | {
    *("Abs", "Cast", "CastLike", "Ceil", "Clip", "Exp", "Flatten", "Floor", "Log", "Neg", "Not"),
    *("Reciprocal", "Relu", "Round", "Sigmoid", "Softplus", "Sqrt", "Tanh", "Transpose"),
    *("ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "QuantizeLinear", "DequantizeLinear"),
}
_GROWS_BY_PRODUCT = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mod"),
    *("Equal", "Greater", "Less", "Where", "Gather", "Concat"),
}
_GROWS_FREELY = {"ConstantOfShape", "Expand", "Range", "Tile"}
_PURE = _NEVER_GROWS | _GROWS_BY_PRODUCT | _GROWS_FREELY
_NUMBER_TYPES = {"value_float": np.float32, "value_int": np.int64}


class Constants:
    def __init__(self, view: View, shapes: Shapes) -> None:
        self._view = view
        self._shapes = shapes
        self._results: dict[Value, Array | None] = {}
        self._evaluators: dict[bytes, Any] = {}
        self._elements_left = MAX_TOTAL_ELEMENTS
        self.evaluated: list[Node] = []
        self._static: set[Node] = set()
        self._dequantized: set[Value] = set()
        for node in view.nodes:
            if node.kind in ("Constant", "Shape", "Size"):
                self._static.add(node)
            elif node.kind in _PURE and len(node.outputs) == 1:
                self._classify(node)

    def is_static(self, value: Value) -> bool:
        """Whether `value` depends on nothing but constants and shapes."""
        return value.initializer is not None or value.producer in self._static

    def is_pure(self, node: Node) -> bool:
        return node in self._static

    def is_dequantized(self, value: Value) -> bool:
        return value in self._dequantized

    def array(self, value: Value) -> Array | None:
        """The values, or None if they are unknown or would take too much work."""
        if (tensor := value.initializer) is not None and not tensor.data_location:
            return self._view.model.array(tensor)  # Small, or it would be a stub.
        result = self._evaluate(value) if self.is_static(value) else None
        return None if result is None or _is_partial(result) else result

    def storage(self, value: Value) -> Storage | None:
        """As `array`, but a stored tensor is not read."""
        while (node := value.producer) and node.kind == "Identity" and node in self._static:
            self.evaluated.append(node)
            value = node.inputs[0]
        if (tensor := value.stored) is not None:
            return self._view.model.storage(tensor)
        array = self.array(value)
        return None if array is None else InMemory(array)

    def _classify(self, node: Node) -> None:
        operands = _value_operands(node)
        if not operands or not all(map(self.is_static, operands)):
            return
        self._static.add(node)
        tensor = operands[0].stored if node.kind in ("Cast", "CastLike") else None
        widens_codes = tensor is not None and tensor.data_type in _CODE_TYPES
        if (
            node.kind == "DequantizeLinear"
            or widens_codes
            or self._dequantized.intersection(operands)
        ):
            self._dequantized.add(node.outputs[0])

    def _evaluate(self, wanted: Value) -> Array | None:
        pending = [wanted]
        while pending:  # Not recursive: chains of constants can be long.
            value = pending.pop()
            if value in self._results:
                continue
            node = value.producer
            operands = _value_operands(node) if node and node.kind in _PURE else []
            if missing := [operand for operand in operands if operand not in self._results]:
                pending += [value, *missing]
            else:
                self._results[value] = self._compute(value, node)
        return self._results[wanted]

    def _compute(self, value: Value, node: Node | None) -> Array | None:
        if node is not None:
            self.evaluated.append(node)
        if (tensor := value.stored) is not None:
            size = math.prod(tensor.dims)
            return self._view.model.array(tensor) if self._afford(size) else None
        if node is None:
            return None
        if node.kind == "Constant":
            for attribute in node.proto.attribute:
                if dtype := _NUMBER_TYPES.get(attribute.name.removesuffix("s")):
                    return np.array(onnx.helper.get_attribute_value(attribute), dtype)
            return None
        if node.kind in ("Shape", "Size"):
            return self._dimensions(node)
        return self._run(node)

    def _afford(self, elements: float) -> bool:
        if elements > min(MAX_ELEMENTS, self._elements_left):
            return False
        self._elements_left -= int(elements)
        return True

    def _dimensions(self, node: Node) -> Array | None:
        shape = self._shapes.of(node.inputs[0]) if node.inputs else None
        if shape is None:
            return None
        sizes = np.array([d if isinstance(d, int) else _UNKNOWN for d in shape], np.int64)
        if node.kind == "Size":
            return None if _is_partial(sizes) else np.array(sizes.prod())
        return sizes[node.attribute("start", 0) : node.attribute("end")]

    def _run(self, node: Node) -> Array | None:
        feed = {}
        for index, operand in enumerate(node.inputs):
            if not operand.name:
                continue
            if node.kind == "CastLike" and index == 1:
                dtype = self._shapes.dtype(operand)
                array = None if dtype is None else np.zeros((), dtype)
            else:
                array = self._results[operand]
            if array is None or (_is_partial(array) and not _moves_dimensions(node, index)):
                return None
            feed[f"in{index}"] = array
        names = [f"in{index}" if v.name else "" for index, v in enumerate(node.inputs)]
        proto = onnx.NodeProto(op_type=node.op, input=names, output=["out"])
        proto.attribute.extend(node.proto.attribute)
        try:
            if not self._afford(self._result_size(proto, feed)):
                return None
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                return np.asarray(self._evaluator(proto).run(None, feed)[0])
        except Exception:  # The evaluator has no error class of its own.
            return None

    def _result_size(self, proto: onnx.NodeProto, feed: dict[str, Array]) -> float:
        if proto.op_type in _NEVER_GROWS:
            return int(feed["in0"].size)
        bound = math.prod(array.size + 1 for array in feed.values())
        if proto.op_type in _GROWS_BY_PRODUCT and bound < 1 << 14:
            return bound
        types = {
            name: onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in feed.items()
        }
        data = {name: numpy_helper.from_array(a) for name, a in feed.items() if a.size <= 16}
        schema = onnx.defs.get_schema(proto.op_type, self._view.opset)
        result = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)["out"]
        dims = result.tensor_type.shape.dim
        known = result.tensor_type.HasField("shape") and all(d.HasField("dim_value") for d in dims)
        return math.prod(abs(d.dim_value) for d in dims) if known else math.inf

    def _evaluator(self, proto: onnx.NodeProto) -> Any:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

        key = proto.SerializeToString()
        if key not in self._evaluators:
            inputs = [onnx.ValueInfoProto(name=name) for name in proto.input if name]
            graph = onnx.helper.make_graph([proto], "", inputs, [onnx.ValueInfoProto(name="out")])
            self._evaluators[key] = ReferenceEvaluator(graph, opsets={"": self._view.opset})
        return self._evaluators[key]


_CODE_TYPES = {onnx.TensorProto.DataType.Value(f"{u}INT{n}") for u in ("", "U") for n in (4, 8, 16)}


def _value_operands(node: Node) -> list[Value]:
    return [v for v in (node.inputs[:1] if node.kind == "CastLike" else node.inputs) if v.name]


def _is_partial(array: Array) -> bool:
    return array.dtype == np.int64 and bool((array == _UNKNOWN).any())


def _moves_dimensions(node: Node, index: int) -> bool:
    if node.kind == "Cast":
        return bool(node.attribute("to") == onnx.TensorProto.INT64)
    return node.kind == "Concat" or (index == 0 and node.kind in _MOVES_DIMENSIONS)
