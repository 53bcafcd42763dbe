"""Linear layers, which absorb a map on either side.

For y = W x + b, a map (s, t) on the output gives W' = s W and b' = s b + t.
On the input it gives W' = W s and b' = b + W t, provided that every tap of W sees the shift.
A rule only says where a layer keeps its channels. To support another layer, add one here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.storage import Array
from renorm_onnx.passes.affine import Affine, Blocked
from renorm_onnx.passes.chains import channel_constant
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.guards import LIMITS
from renorm_onnx.passes.kernel import Kernel, Scales
from renorm_onnx.passes.quantized import QuantizedKernel

__all__ = ["RULES", "Layer", "Layers", "Parameters"]


@dataclass(frozen=True)
class Parameters:
    """What folds have made of a layer so far. `bias` broadcasts against its output."""

    bias: Array
    scales: Scales = field(default_factory=Scales)


@dataclass(eq=False)
class Layer:
    node: Node
    kernel: Kernel
    weight_index: int
    input_axis: int
    output_axis: int
    parameters: Parameters
    bias_node: Node | None  # The layer itself, the Add after a MatMul, or None.
    bias_index: int = 2
    alpha: float = 1.0
    misses_shift: str | None = None  # Why a shift of the input does not reach every tap.
    transpose: Node | None = None  # Between the stored weights and the layer.

    def __post_init__(self) -> None:
        self.original = self.parameters
        self.dtype = self.kernel.dtype

    def __str__(self) -> str:
        return str(self.node)

    @property
    def x(self) -> Value:
        value: Value = self.node.inputs[1 - self.weight_index]
        return value

    @property
    def y(self) -> Value:
        value: Value = (self.bias_node or self.node).outputs[0]
        return value

    def vectors(self, affine: Affine, *, on_inputs: bool) -> Affine:
        """`affine` by channel of one side, if the layer can take it there."""
        axis = self.input_axis if on_inputs else self.output_axis
        vectors = affine.along(
            axis, self.kernel.input_count if on_inputs else self.kernel.output_count
        )
        if vectors is None:
            raise Blocked(f"the norm's axis is not the channel axis of {self}")
        if on_inputs and self.misses_shift and vectors.has_shift:
            raise Blocked(f"{self} {self.misses_shift}", by_shift=True)
        return vectors

    def absorbing(self, old: Parameters, vectors: Affine, *, on_inputs: bool) -> Parameters:
        column = (-1,) + (1,) * (-self.output_axis - 1)
        bias, scales = old.bias, old.scales
        if not on_inputs:
            bias = bias * vectors.scale.reshape(column) + vectors.shift.reshape(column)
        elif vectors.has_shift:
            shift = vectors.shift if scales.inputs is None else vectors.shift * scales.inputs
            gain = self.alpha if scales.outputs is None else self.alpha * scales.outputs
            bias = bias + (gain * self.kernel.respond(shift)).reshape(column)
        if vectors.has_scale:
            scales = scales.times(vectors.scale, on_inputs=on_inputs)
        return Parameters(bias, scales)


class Layers:
    """The layers of a graph, each read when a plan first reaches it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._read: dict[Node, Layer | str] = {}
        self._bias_of: dict[Node, tuple[Node, int, Array]] = {}
        for node in context.view.nodes:
            if node.kind == "MatMul" and len(node.inputs) == 2 and len(node.outputs) == 1:
                self._find_bias(node)
        self.biases = {add: matmul for matmul, (add, _, _) in self._bias_of.items()}

    def at(self, node: Node) -> Layer | None:
        """The layer that `node` is part of. Raises `Blocked` for one that cannot be changed."""
        node = self.biases.get(node, node)
        if node.kind not in RULES:
            return None
        if node not in self._read:
            try:
                if len(node.inputs) < 2 or len(node.outputs) != 1:
                    raise Blocked("it is malformed")
                self._read[node] = RULES[node.kind](self, node)
            except Blocked as blocked:
                self._read[node] = f"{node} cannot be changed: {blocked}"
        if isinstance(layer := self._read[node], str):
            raise Blocked(layer)
        return layer

    def changed(self) -> list[Layer]:
        layers = (layer for layer in self._read.values() if isinstance(layer, Layer))
        return [layer for layer in layers if layer.parameters is not layer.original]

    def weight_index(self, node: Node) -> int:
        """Of a product: the right operand, unless only the left one is constant."""
        left, right = map(self.context.constants.is_static, node.inputs[:2])
        return 0 if left and not right else 1

    def kernel(
        self, value: Value, outputs_first: bool, groups: int = 1
    ) -> tuple[Kernel, Node | None]:
        constants, transpose = self.context.constants, None
        node = value.producer
        if node and node.kind == "Transpose" and node.attribute("perm") == [1, 0]:
            transpose, value, outputs_first = node, node.inputs[0], not outputs_first
        while (node := value.producer) and node.kind == "Identity":
            value = node.inputs[0]
        kernel: Kernel
        if node is not None and node.kind == "DequantizeLinear":
            kernel = QuantizedKernel(self.context, node, groups, outputs_first)
        elif constants.is_dequantized(value):
            raise Blocked("its weights are quantized in a form that folding would undo")
        elif (storage := constants.storage(value)) is None:
            raise Blocked(
                f"its weight {value.source_name!r} is not a constant, or too large to compute"
            )
        elif (dtype := storage.dtype) is None or dtype not in LIMITS or len(storage.shape) < 2:
            raise Blocked("its weight is not a float matrix")
        else:
            kernel = Kernel(storage, dtype, groups, outputs_first)
            if self.context.postpones_checks and dtype.itemsize >= 4:
                kernel.postponed = []
        if min(kernel.layout) < 1 or kernel.storage.shape[0] % groups:
            raise Blocked("its weight is empty or does not divide into its groups")
        return kernel, transpose

    def bias(self, node: Node) -> Array:
        value = node.operand(2)
        array = np.zeros(()) if value is None else self.context.constants.array(value)
        if array is None:
            raise Blocked("its bias is not a constant")
        return array.astype(np.float64)

    def separate_bias(self, matmul: Node) -> tuple[Node | None, int, Array]:
        return self._bias_of.get(matmul, (None, 1, np.zeros(())))

    def _find_bias(self, matmul: Node) -> None:
        y, is_static = matmul.outputs[0], self.context.constants.is_static
        add = y.sole_reader
        if add is None or add.kind != "Add" or len(add.inputs) != 2:
            return
        index = 1 - add.inputs.index(y)
        if sum(map(is_static, matmul.inputs)) == 1 and is_static(add.inputs[index]):
            bias = channel_constant(self.context, add.inputs[index], y)
            if bias is not None:
                self._bias_of[matmul] = (add, index, bias.astype(np.float64))


def convolution(layers: Layers, node: Node) -> Layer:
    transposed, groups = node.op == "ConvTranspose", max(1, node.attribute("group", 1))
    kernel, transpose = layers.kernel(node.inputs[1], not transposed, groups)
    taps, bias = kernel.storage.shape[2:], layers.bias(node)
    if transpose or bias.shape not in ((), (kernel.output_count,)):
        raise Blocked("it is malformed")
    pads_itself = node.attribute("auto_pad", b"").startswith(b"SAME") and max(taps, default=1) > 1
    misses_shift = None
    if transposed:
        misses_shift = "would spread the shift unevenly over its output"
    elif pads_itself or any(node.attribute("pads", ())):
        misses_shift = "pads with zeros, which would miss the shift"
    axis, parameters = -len(taps) - 1, Parameters(bias.reshape(-1, *[1] * len(taps)))
    return Layer(node, kernel, 1, axis, axis, parameters, node, misses_shift=misses_shift)


def gemm(layers: Layers, node: Node) -> Layer:
    index = layers.weight_index(node)
    flips = [bool(node.attribute(name)) for name in ("transA", "transB")]
    kernel, transpose = layers.kernel(node.inputs[index], flips[index] == bool(index))
    output_axis = index - 2
    input_axis = -3 - output_axis if flips[1 - index] else output_axis
    parameters = Parameters(layers.bias(node) * node.attribute("beta", 1.0))
    alpha = node.attribute("alpha", 1.0)
    return Layer(
        node, kernel, index, input_axis, output_axis, parameters, node, 2, alpha, None, transpose
    )


def matmul(layers: Layers, node: Node) -> Layer:
    index = layers.weight_index(node)
    kernel, transpose = layers.kernel(node.inputs[index], outputs_first=index == 0)
    if len(kernel.storage.shape) != 2 or (
        index == 0 and len(layers.context.shape(node.inputs[1])) < 2
    ):
        raise Blocked("it is not a product of one weight matrix with a batch")
    add, bias_index, bias = layers.separate_bias(node)
    axis = index - 2
    return Layer(
        node, kernel, index, axis, axis, Parameters(bias), add, bias_index, transpose=transpose
    )


RULES: dict[str, Callable[[Layers, Node], Layer]] = {
    "Conv": convolution,
    "ConvTranspose": convolution,
    "Gemm": gemm,
    "MatMul": matmul,
}
