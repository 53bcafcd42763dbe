"""Carrying out plans. Weights are only recorded here; they are computed when they are written.

A tensor that keeps its name keeps its values, so that two models can be compared layer by layer.
"""

from __future__ import annotations

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.storage import InMemory
from renorm_onnx.graph.view import View
from renorm_onnx.passes.absorb import Layer
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.guards import KEPT_APART, LIMITS
from renorm_onnx.passes.norm import Norm
from renorm_onnx.passes.quantized import QuantizedKernel
from renorm_onnx.passes.vetting import Plan

__all__ = ["commit", "detach", "drop_round_trips", "write_layer"]


def commit(view: View, plan: Plan) -> None:
    for layer, parameters in plan.layers.items():
        layer.parameters = parameters
    for norm, signal in plan.signals.items():
        norm.signal, norm.changed = signal, True
    replaced = {norm.x if plan.upstream else norm.y for norm in plan.norms}
    for value, affine in plan.maps.items():
        if value not in replaced and not affine.is_identity:
            view.rename(value)
    for norm in plan.norms:
        _bypass(view, norm, upstream=plan.upstream)


def detach(view: View, norm: Norm) -> tuple[Value, Value]:
    """Remove the nodes of `norm`. Returns its input, and its output, which now has no producer."""
    x, y = norm.x, norm.y
    inner = [node.outputs[0] for node in norm.nodes[:-1]]
    for node in norm.nodes:
        view.remove(node)
    del norm.nodes[0].inputs[norm.data_index]
    for value in inner:
        view.move_readers(value, x)  # They read only its shape.
    for node in norm.subtraction:
        if not node.proto.doc_string.endswith(KEPT_APART):
            node.proto.doc_string = f"{node.proto.doc_string} {KEPT_APART}".lstrip()
            view.edited[node] = None
    return x, y


def _bypass(view: View, norm: Norm, *, upstream: bool) -> None:
    x, y = detach(view, norm)
    if upstream and x.producer and x.scope is y.scope and not y.is_shadowed:
        view.set_output(x.producer, x, y)
        view.move_readers(x, y)
        return
    if upstream:
        view.rename(x)
    if y.is_output or x.is_shadowed:
        view.insert(norm.nodes[-1], "Identity", [x], y)
        if not upstream:
            view.rename(y)
    else:
        view.move_readers(y, x)


def drop_round_trips(context: Context) -> None:
    """Remove a lossless pair of casts that had a norm between them.

    onnxruntime removes such a pair too, and forgets the subgraphs that read its result.
    """
    view = context.view
    casts = (node for node in view.edited if node.kind == "Cast" and not node.removed)
    touched = [reader for node in casts for reader in (node, *node.outputs[0].outputs)]
    for second in dict.fromkeys(touched):
        first = second.inputs[0].producer if second.kind == "Cast" and not second.removed else None
        if first is None or first.kind != "Cast" or second.proto.input[:] == first.proto.output[:]:
            continue
        x, y = first.inputs[0], second.outputs[0]
        before, between, after = map(context.shapes.dtype, (x, first.outputs[0], y))
        if before is None or between is None or after is None or y.is_output or x.is_shadowed:
            continue
        widens = between in LIMITS and between.itemsize > before.itemsize
        if before == after and (between == before or (before in LIMITS and widens)):
            view.move_readers(y, x)
            view.remove(second)
            if not first.outputs[0].is_output and all(n.removed for n in first.outputs[0].outputs):
                view.remove(first)


def write_layer(view: View, layer: Layer) -> None:
    node, parameters = layer.node, layer.parameters
    if parameters.scales is not layer.original.scales:
        view.set_input(node, layer.weight_index, _weight(view, layer))
    if parameters.bias is not layer.original.bias and (
        parameters.bias.any() or layer.original.bias.any()
    ):
        _write_bias(view, layer)
    if layer.bias_node not in (None, node):
        view.rename(node.outputs[0])


def _weight(view: View, layer: Layer) -> Value:
    node, kernel, scales = layer.node, layer.kernel, layer.parameters.scales
    old = (layer.transpose or node).inputs[0 if layer.transpose else layer.weight_index]
    if isinstance(kernel, QuantizedKernel):
        weight = kernel.write(scales, node)
    else:
        weight = view.new_constant(f"{old.name}_folded", kernel.scaled(scales), old)
    if layer.transpose is None:
        return weight
    transposed = view.new_value(layer.transpose.outputs[0], "folded")
    view.insert(node, "Transpose", [weight], transposed, perm=[1, 0])
    return transposed


def _write_bias(view: View, layer: Layer) -> None:
    node, holder = layer.node, layer.bias_node
    values = layer.parameters.bias.astype(layer.dtype)
    if node.op.startswith("Conv"):
        values = values.reshape(-1)
    old = holder.operand(layer.bias_index) if holder else None
    stem = f"{old.name}_folded" if old else f"{node.label}_bias"
    bias = view.new_constant(stem, InMemory(np.asarray(values)), old)
    if holder is None:
        _append_add(view, node, bias)
        return
    view.set_input(holder, layer.bias_index, bias)
    for attribute in node.proto.attribute:
        if attribute.name == "beta":  # Gemm's factor on the bias is now inside it.
            attribute.f = 1.0


def _append_add(view: View, matmul: Node, bias: Value) -> None:
    y = matmul.outputs[0]
    product = view.new_value(y, "product")
    view.set_output(matmul, y, product)
    view.insert(matmul, "Add", [product, bias], y, after=True)
