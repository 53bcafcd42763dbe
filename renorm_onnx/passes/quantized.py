"""Weights behind a DequantizeLinear. A fold goes into its scales, and the codes stay codes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.storage import Array, InMemory
from renorm_onnx.passes.affine import Blocked, compact
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.guards import LIMITS
from renorm_onnx.passes.kernel import Kernel, Scales

__all__ = ["QuantizedKernel"]


class QuantizedKernel(Kernel):
    def __init__(self, context: Context, node: Node, groups: int, outputs_first: bool) -> None:
        codes = context.constants.storage(node.inputs[0])
        scale, zero = context.argument(node, 1), context.argument(node, 2)
        if codes is None or scale is None or len(codes.shape) < 2 or scale.dtype not in LIMITS:
            raise Blocked("its quantized weights are not constant")
        dtype = context.shapes.dtype(node.outputs[0])
        super().__init__(codes, scale.dtype if dtype is None else dtype, groups, outputs_first)
        self._view = context.view
        self._node = node
        self._scale = scale
        self._zero = zero
        self._block_size = node.attribute("block_size", 0)
        per_tensor = scale.size == 1 and not self._block_size
        self._axis = None if per_tensor else node.attribute("axis", 1) % len(codes.shape)

    def respond(self, shift: Array) -> Array:
        return self._dequantized.respond(shift)

    def check(
        self, scales: Scales, step: Array, faintest: Callable[[], float], *, on_inputs: bool
    ) -> None:
        factor, _ = self._factor(scales)
        size, limits = np.abs(factor), LIMITS[self._scale.dtype]
        old = np.abs(self._aligned(self._scale).astype(np.float64))
        shrinks = (size < 1 / 4) & (size >= faintest()) & (size > 0) & (old > 0)
        if (shrinks & (old * size < limits.smallest / 4)).any() or (
            old * size
        ).max() > limits.largest:
            raise Blocked(f"the scales of its quantized weights would leave {self._scale.dtype}")
        if self.dtype.itemsize < 4:
            self._dequantized.check(scales, step, faintest, on_inputs=on_inputs)

    def write(self, scales: Scales, anchor: Node) -> Value:
        """Add the DequantizeLinear for the scaled weights before `anchor`."""
        view, node = self._view, self._node
        factor, axis = self._factor(scales)
        codes, factor = self._move_signs(factor)
        scale = self._aligned(self._scale).astype(np.float64) * factor
        shape = scale.shape if self._block_size else self._scale.shape if axis is None else (-1,)
        arrays: dict[int, Array] = {1: scale.astype(self._scale.dtype).reshape(shape)}
        if codes is not None:
            arrays[0] = codes
        if self._zero is not None and axis != self._axis:
            arrays[2] = np.full(scale.size, self._zero.reshape(()), self._zero.dtype)
        inputs = list(node.inputs)
        for index, array in arrays.items():
            old = inputs[index]
            inputs[index] = view.new_constant(f"{old.name}_folded", InMemory(array), old)
        attributes = {a.name: node.attribute(a.name) for a in node.proto.attribute}
        attributes |= {} if axis is None else {"axis": axis}
        output = view.new_value(node.outputs[0], "folded")
        view.insert(anchor, node.op, inputs, output, **attributes)
        return output

    def _factor(self, scales: Scales) -> tuple[Array, int | None]:
        """The factor in the rank of the weights, and the axis that they are then quantized on."""
        groups, rows, columns, _ = self.layout
        factor = np.ones((1, 1, 1, 1))
        for part in self.factors(scales):
            factor = factor * compact(part)
        if factor.shape[0] > 1 or factor.shape[1] > 1:
            factor = np.broadcast_to(factor, (groups, rows, *factor.shape[2:]))
        factor = factor.reshape(-1, factor.shape[2], *[1] * (len(self.storage.shape) - 2))
        axes = {axis for axis in (0, 1) if factor.shape[axis] > 1}
        if self._block_size:
            if self._axis not in axes:
                return factor, self._axis
        elif axes <= {self._axis}:
            return factor, self._axis
        # Integer kernels take one scale per output channel, so no other axis is introduced.
        elif (
            self._axis is None and axes == {int(not self.outputs_first)} and self._view.opset >= 13
        ):
            return factor, axes.pop()
        raise Blocked(
            f"its {groups * rows}x{columns} weights are not quantized along the norm's axis"
        )

    def _aligned(self, parameter: Array) -> Array:
        """A scale or zero point in the rank of the weights."""
        rank = len(self.storage.shape)
        along = [-1 if axis == self._axis else 1 for axis in range(rank)]
        return parameter if self._block_size else parameter.reshape(along)

    def _per_weight(self, parameter: Array | None) -> Array:
        aligned = np.zeros(()) if parameter is None else self._aligned(parameter).astype(np.float64)
        if parameter is None or not self._block_size or self._axis is None:
            return aligned
        return aligned.take(
            np.arange(self.storage.shape[self._axis]) // self._block_size, self._axis
        )

    def _move_signs(self, factor: Array) -> tuple[Array | None, Array]:
        """Runtimes prefer positive scales, so mirror the codes instead where all of them fit."""
        if factor.min() > 0:
            return None, factor
        codes = self.storage.array()
        if codes.dtype.kind not in "iu":
            return None, factor
        zero = self._per_weight(self._zero)
        mirrored, limits = zero + (codes - zero) * np.sign(factor), np.iinfo(codes.dtype)
        if mirrored.min() < limits.min or mirrored.max() > limits.max:
            return None, factor
        return mirrored.astype(codes.dtype), np.where(factor == 0, 1, np.abs(factor))

    @cached_property
    def _dequantized(self) -> Kernel:
        codes = self.storage.array().astype(np.float64)
        values = (codes - self._per_weight(self._zero)) * self._per_weight(self._scale)
        return Kernel(InMemory(values), self.dtype, self.layout[0], self.outputs_first)
