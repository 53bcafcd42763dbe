"""Reading a run of Add, Sub, Mul and Div with per-channel constants as one norm.

A chain is cut where a second norm begins, so that each has at most one mean: the shift that a
scale follows. The guards need that mean; neighbouring norms merge later if it is safe.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.shapes import Shape
from renorm_onnx.graph.storage import Array, numpy_type
from renorm_onnx.passes.affine import IDENTITY, Affine, compact
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.guards import KEPT_APART, LIMITS
from renorm_onnx.passes.norm import CHAIN, Norm, Signal

__all__ = ["ARITHMETIC", "channel_constant", "find_chain"]

ARITHMETIC = {"Add", "Sub", "Mul", "Div"}

_LONGEST = 32  # Nodes in one norm. A longer run becomes several.
_LARGEST_SPELLED_CONSTANT = 1 << 22  # A larger one is not read to see whether it is per-channel.


@dataclass
class _Step:
    node: Node
    affine: Affine
    data_index: int
    dtype: np.dtype[Any] | None = None  # None for a node that changes nothing.

    @property
    def shifts(self) -> bool:
        return self.node.op in ("Add", "Sub")

    @property
    def scales(self) -> bool:
        return self.node.op in ("Mul", "Div")


def channel_constant(context: Context, value: Value, x: Value) -> Array | None:
    """`value`, if it is a float constant that varies along at most one axis of `x`."""
    node = value.producer
    if node is not None and node.kind == "Expand":  # As `expand_as` exports.
        shape = context.shapes.of(x)
        if shape is not None and None not in shape and shape == context.shapes.of(value):
            context.constants.evaluated.append(node)
            value = node.inputs[0]
    if value.initializer is not None:
        dims = value.initializer.dims[:]
        if math.prod(dims) > max([_LARGEST_SPELLED_CONSTANT, *dims]):
            return None
    array = context.constants.array(value)
    if array is None or array.dtype not in LIMITS or not array.size:
        return None
    fits = not array.ndim or _keeps_shape(context.shapes.outline(x)[0], array)
    if not (fits or _keeps_shape(context.shapes.of(x), array)):
        return None
    if array.size > max(array.shape, default=1):
        array = compact(array)
    return array if array.size == max(array.shape, default=1) else None


def _keeps_shape(shape: Shape | None, constant: Array) -> bool:
    if shape is None or constant.ndim > len(shape):
        return False
    return all(
        size in (1, dim) for size, dim in zip(constant.shape[::-1], shape[::-1], strict=False)
    )


def _step(context: Context, node: Node) -> _Step | None:
    if node.kind not in ARITHMETIC or len(node.inputs) != 2 or len(node.outputs) != 1:
        return None
    first, second = map(context.constants.is_static, node.inputs)
    if first == second or (first and node.op == "Div"):
        return None
    x, operand = node.inputs[::-1] if first else node.inputs
    stored = channel_constant(context, operand, x)
    if stored is None:
        return None
    context.shapes.copy_outline(x, node.outputs[0])
    constant = stored.astype(np.float64)
    if node.op in ("Mul", "Div"):
        affine = Affine(constant if node.op == "Mul" else 1 / constant, np.zeros(constant.shape))
    elif node.op == "Add":
        affine = Affine(np.ones(constant.shape), constant)
    else:
        sign = np.full(constant.shape, -1.0 if first else 1.0)
        affine = Affine(sign, -sign * constant)
    return _Step(node, affine, int(first), stored.dtype)


def _is_kept_apart(node: Node) -> bool:
    return bool(node.proto.doc_string.endswith(KEPT_APART))


def _run(context: Context, first: _Step, taken: Container[Node]) -> list[_Step]:
    steps, last, axes = [first], first, set(first.affine.axes)
    centred, shift_at = False, 0 if first.shifts else None
    while len(steps) < _LONGEST and (node := steps[-1].node.outputs[0].sole_reader):
        if node in taken or _is_kept_apart(node) != _is_kept_apart(first.node):
            break
        if context.changes_nothing(node):
            steps.append(_Step(node, IDENTITY, 0))
            continue
        step = _step(context, node)
        if step is None or len(axes.union(step.affine.axes)) > 1 or (step.shifts and last.shifts):
            break
        if step.scales and last.shifts:
            if centred:  # That shift is the mean of the next norm.
                del steps[shift_at:]
                break
            centred = True
        shift_at = len(steps) if step.shifts else shift_at
        axes.update(step.affine.axes)
        steps.append(last := step)
    while steps[-1].dtype is None:
        steps.pop()
    return steps


def _centring(steps: list[_Step]) -> int:
    shift = next((index for index, step in enumerate(steps) if step.shifts), len(steps))
    return shift + 1 if any(step.scales for step in steps[shift:]) else 0


def _signal(steps: list[_Step], centring: int) -> Signal:
    affine = reduce(Affine.then, (step.affine for step in steps))
    if not centring:
        return Signal.assumed(affine)
    before = reduce(Affine.then, (step.affine for step in steps[:centring]))
    scales = [step for step in steps[centring:] if step.scales]
    if divisions := [step.affine.scale for step in scales if step.node.op == "Div"]:
        gain = np.abs(reduce(np.multiply, divisions))
    else:  # Any of the factors may be 1 / sigma; err towards a small sigma.
        factors = [step.affine.scale for step in scales]
        gain = np.maximum(np.abs(factors[0]), np.abs(reduce(np.multiply, factors)))
    gain = gain * np.abs(before.scale)
    live = gain > 0
    return Signal(
        affine, np.where(live, -before.shift / before.scale, 0), np.where(live, 1 / gain, 1)
    )


def find_chain(context: Context, node: Node, taken: Container[Node]) -> Norm | None:
    """The norm that starts at `node`, if one does."""
    first = _step(context, node)
    if first is None or first.dtype is None:
        return _doubtful_step(context, node)
    steps = _run(context, first, taken)
    centring = _centring(steps)
    norm = Norm(
        [step.node for step in steps],
        CHAIN,
        first.dtype,
        _signal(steps, centring),
        first.data_index,
        [step.affine for step in steps],
        centring,
    )
    if not norm.signal.affine.axes:
        norm.is_incidental = not centring or len(context.shapes.outline(norm.x)[0] or ()) < 2
    if not np.isfinite(norm.signal.affine.scale + norm.signal.affine.shift).all():
        norm.obstacle = "its constants are not finite, or it divides by zero"
        norm.warnings.append(norm.obstacle)
    elif _is_kept_apart(node):
        norm.obstacle = "it subtracts a mean so large that folding it would cancel the signal"
    elif fused := _fused_operator(norm):
        norm.obstacle = f"it is part of a spelled-out {fused}, which runtimes fuse only if whole"
    return norm


def _doubtful_step(context: Context, node: Node) -> Norm | None:
    """A step that would count if the shape of its input were known, so that the report has it."""
    if node.op == "Add" or len(node.inputs) != 2 or len(node.outputs) != 1:
        return None
    x, tensor = node.inputs[0], node.inputs[1].stored
    if (
        tensor is None
        or context.constants.is_static(x)
        or numpy_type(tensor.data_type) not in LIMITS
    ):
        return None
    axes = [axis for axis in range(-len(tensor.dims), 0) if tensor.dims[axis] != 1]
    shape = context.shapes.of(x) if len(axes) == 1 else ()
    if shape is not None and (
        len(shape) < len(tensor.dims) or not shape or isinstance(shape[axes[0]], int)
    ):
        return None
    obstacle = f"the shape of {x.name!r} is not fixed, so the constant may be what widens it"
    return Norm([node], CHAIN, np.dtype(np.float32), obstacle=obstacle)


def _comes_from(value: Value, *kinds: Container[str]) -> bool:
    """Whether some path back from `value` passes operators of these kinds, in this order."""
    node = value.producer
    if node is None or node.kind not in kinds[0]:
        return False
    return len(kinds) == 1 or any(_comes_from(operand, *kinds[1:]) for operand in node.inputs)


def _fused_operator(norm: Norm) -> str | None:
    if norm.signal.affine.axes:
        is_affine_tail = norm.spelling in (["Mul"], ["Mul", "Add"])
        divided = is_affine_tail and _comes_from(norm.x, {"Div"}, {"Sqrt"}, {"Add"}, {"ReduceMean"})
        return "LayerNormalization" if divided else None
    gate = {"Erf", "Tanh"}
    if norm.spelling == ["Mul"] and _comes_from(norm.x, {"Mul"}, {"Add"}, gate):
        return "Gelu"
    reader = norm.y.sole_reader
    return "Gelu" if _comes_from(norm.x, gate) and reader and reader.kind == "Mul" else None
