"""Norms that stay: each becomes as few standard nodes as is safe."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from renorm_onnx.domain import INFERENCE, INPUTS
from renorm_onnx.graph.elements import Value
from renorm_onnx.graph.storage import Array, InMemory
from renorm_onnx.graph.view import View
from renorm_onnx.op.function import make_function
from renorm_onnx.passes.commit import detach
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.guards import LIMITS, is_storable
from renorm_onnx.passes.norm import CHAIN, Norm
from renorm_onnx.passes.recognize import FIRST_OPSET

__all__ = ["set_mean_apart", "write_leftover"]

_MOST_CHANNELS_FOR_SCALARS = 4096  # A BatchNormalization repeats them for every channel.


def set_mean_apart(context: Context, norm: Norm) -> None:
    """Leave the subtraction of a large mean where it is; the norm is the rest from here on."""
    view, rest = context.view, norm.without_mean()
    if norm.form == CHAIN:
        norm.subtraction, norm.nodes = norm.nodes[: norm.centring], norm.nodes[norm.centring :]
        norm.data_index = norm.nodes[0].inputs.index(norm.subtraction[-1].outputs[0])
    else:
        node, centred = norm.nodes[0], view.new_value(norm.x, "centred")
        mean = _constant(view, norm, "mean", norm.signal.mean)
        norm.subtraction = [view.insert(node, "Sub", [norm.x, mean], centred)]
        view.set_input(node, 0, centred)
        view.set_input(node, 3, _constant(view, norm, "zeros", np.zeros(norm.signal.mean.size)))
    norm.signal, norm.centring = rest, 0


def write_leftover(context: Context, norm: Norm) -> list[str]:
    """Returns the operators that the norm now consists of."""
    signal, view = norm.signal, context.view
    current = [node.op for node in norm.nodes]
    if not norm.changed and (
        norm.is_lone or norm.is_incidental or norm.form not in (CHAIN, INFERENCE)
    ):
        return current
    # Scalars pin down a size once they are vectors, and half types blur the statistics.
    context.reads_differently |= not signal.affine.axes or norm.dtype.itemsize < 4
    is_safe = norm.changed or (
        not norm.obstacle
        and signal.cancellation <= LIMITS[norm.dtype].cancellation
        and is_storable(signal, norm.dtype)
    )
    if is_safe and (parameters := _batch_norm_parameters(context, norm)):
        return _write_batch_norm(view, norm, parameters)
    stored = signal.affine.rearranged(lambda values: values.astype(norm.dtype).astype(np.float64))
    steps = {"Mul": stored.scale} if stored.has_scale or not stored.has_shift else {}
    steps |= {"Add": stored.shift} if stored.has_shift else {}
    if norm.form == INFERENCE and not norm.changed:
        return _write_function_body(view, norm)
    if not norm.changed and not (is_safe and len(steps) < len(current)):
        return current
    x, y = detach(view, norm)
    for index, (op_type, values) in enumerate(steps.items(), 1):
        output = y if index == len(steps) else view.new_value(y, "scaled")
        constant = _constant(view, norm, op_type.lower(), values)
        view.insert(norm.nodes[-1], op_type, [x, constant], output)
        x = output
    return list(steps)


def _constant(view: View, norm: Norm, role: str, values: Array) -> Value:
    return view.new_constant(f"{norm.name}_{role}", InMemory(np.asarray(values.astype(norm.dtype))))


def _batch_norm_parameters(context: Context, norm: Norm) -> dict[str, Array] | None:
    signal, shape = norm.signal, context.shapes.of(norm.x)
    if (
        shape is None
        or len(shape) < 2
        or (context.view.opset < 14 and norm.dtype.name == "bfloat16")
    ):
        return None
    channels = signal.affine.scale.size if signal.affine.axes else shape[1]
    if not isinstance(channels, int) or signal.affine.axes not in ((), (1 - len(shape),)):
        return None
    if norm.form == CHAIN:
        is_norm = signal.affine.axes or (
            signal.is_centred and channels <= _MOST_CHANNELS_FOR_SCALARS
        )
        if not (is_norm and signal.affine.has_scale and signal.affine.has_shift):
            return None
    zeros = np.zeros(channels)
    arrays = (signal.affine.scale, signal.affine.shift, signal.mean, signal.sigma)
    scale, shift, mean, sigma = (values.reshape(-1) + zeros for values in arrays)
    limits = LIMITS[norm.dtype]
    variance = np.minimum(np.maximum(sigma**2, limits.smallest), limits.largest / 2)
    # The statistics are rounded first, and gamma and beta make up for it.
    rounded = [values.astype(norm.dtype).astype(np.float64) for values in (mean, variance)]
    for mean, variance in (rounded, (zeros, zeros + 1)):  # Neutral ones, if those do not fit.
        gamma, beta = scale * np.sqrt(variance), shift + scale * mean
        if is_storable(signal, norm.dtype, gamma, beta, mean):
            return {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
    return None


def _write_batch_norm(view: View, norm: Norm, parameters: dict[str, Array]) -> list[str]:
    x, y = detach(view, norm)
    inputs = [x, *(_constant(view, norm, role, values) for role, values in parameters.items())]
    # Before opset 14, onnx's evaluator mixes in batch statistics unless the momentum is 1.
    attributes: dict[str, Any] = {"epsilon": 0.0}
    attributes |= {"momentum": 1.0} if view.opset < 14 else {}
    view.insert(
        norm.nodes[-1], "BatchNormalization", inputs, y, name=norm.nodes[0].name, **attributes
    )
    return ["BatchNormalization"]


def _write_function_body(view: View, norm: Norm) -> list[str]:
    node = norm.nodes[0]
    function = make_function(INFERENCE, max(view.opset, FIRST_OPSET))
    values = dict(zip(INPUTS, node.inputs, strict=True))
    _, values[function.output[0]] = detach(view, norm)
    for step in function.node:
        name = step.output[0]
        if name not in values:
            values[name] = Value(view.fresh_name(f"{norm.name}_{name}"), node.scope)
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in step.attribute}
        view.insert(node, step.op_type, [values[i] for i in step.input], values[name], **attributes)
    return ["BatchNormalization"]
