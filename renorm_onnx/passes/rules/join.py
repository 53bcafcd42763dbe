"""Operators with several data inputs or outputs that commute with maps.

A rule gets the maps that some of the node's tensors have so far, and returns those of the rest.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.passes.affine import IDENTITY, Affine
from renorm_onnx.passes.blocked import Blocked
from renorm_onnx.passes.context import Context

__all__ = ["RULES", "SUMS", "Junction", "signed_operands"]

SUMS = {"Add", "Sub", "Sum"}

Assignments = list[tuple[Value, Affine]]


@dataclass
class Junction:
    """`node`, with the maps that the search has so far."""

    context: Context
    node: Node
    maps: Mapping[Value, Affine]
    # How a sum's shift is divided: any weights will do for this node, but not for the graph.
    shares: Callable[[Sequence[Value]], Sequence[float]]
    has_own_bias: Callable[[Value], bool]


def concatenate(j: Junction) -> Assignments:
    """Concat, and Split, which is Concat read backwards."""
    node = j.node
    wholes, parts = (
        (node.outputs, node.inputs) if node.op == "Concat" else (node.inputs, node.outputs)
    )
    whole, axis = wholes[0], node.attribute("axis", 0)
    axis = axis if axis < 0 else axis - len(j.context.shape(whole))
    if (affine := j.maps.get(whole)) is not None:
        if axis not in affine.axes:
            return [(part, affine) for part in parts]
        return [
            (part, Affine(affine.scale[place], affine.shift[place]))
            for part, place in zip(parts, _places(j, parts, axis), strict=True)
        ]
    known = [j.maps[part] for part in parts if part in j.maps]
    first = known[0]
    if all(axis not in affine.axes and affine.matches(first) for affine in known):
        # Joined along another axis than the channels, so the other parts have to follow.
        sized = all(isinstance(j.context.shape(part)[axis], int) for part in parts)
        if first.axes or not sized or len(known) == len(parts):
            return [(value, first) for value in (*parts, whole)]
    return [(whole, _joined(j, parts, axis))]


def _places(j: Junction, parts: Sequence[Value], axis: int) -> list[tuple[Any, ...]]:
    """The index of each part in the whole."""
    if (places := j.context.places.get(j.node)) is None:
        ends = itertools.accumulate((j.context.size(part, axis) for part in parts), initial=0)
        rest = (slice(None),) * (-axis - 1)
        places = [(..., slice(start, end), *rest) for start, end in itertools.pairwise(ends)]
    return j.context.places.setdefault(j.node, places)


def _joined(j: Junction, parts: Sequence[Value], axis: int) -> Affine:
    places = _places(j, parts, axis)
    known = [
        (j.maps[part], place) for part, place in zip(parts, places, strict=True) if part in j.maps
    ]
    shapes = {affine.scale.shape for affine, _ in known}
    rank = max(-axis, *map(len, shapes))
    shape = [max(sizes) for sizes in zip(*(((1,) * rank + s)[-rank:] for s in shapes), strict=True)]
    shape[axis] = places[-1][1].stop
    joined = Affine(np.ones(shape), np.zeros(shape))
    for affine, place in known:
        if affine is not IDENTITY:
            joined.scale[place], joined.shift[place] = affine.scale, affine.shift
    return joined


def _check_not_broadcast(j: Junction, value: Value, affine: Affine) -> None:
    """`value` must be as long as `affine` on the axes along which that varies."""
    if all(j.context.size(value, axis) == affine.scale.shape[axis] for axis in affine.axes):
        return
    raise Blocked("{} broadcasts {} along the norm's axis", j.node, value)


def signed_operands(node: Node) -> dict[Value, int]:
    signs: Counter[Value] = Counter()
    for index, value in enumerate(node.inputs):
        signs[value] += -1 if node.op == "Sub" and index else 1
    return signs


def add(j: Junction) -> Assignments:
    """Every operand has the scale of the sum, and their shifts add up to its shift."""
    signs, total = signed_operands(j.node), j.node.outputs[0]
    known = {value: j.maps[value] for value in signs if value in j.maps}
    wanted = j.maps.get(total)
    scale = Affine((wanted or next(iter(known.values()))).scale, np.zeros(()))
    if not all(scale.matches(affine.with_shift(np.zeros(()))) for affine in known.values()):
        raise Blocked("the operands of {} would need different scales", j.node)
    shift = sum((signs[value] * affine.shift for value, affine in known.items()), np.zeros(()))
    shifts = dict.fromkeys((value for value in signs if value not in known), np.zeros(()))
    takers = [value for value in shifts if signs[value]]
    if wanted is None and not scale.has_scale and (biased := list(filter(j.has_own_bias, takers))):
        wanted, takers = IDENTITY, biased  # A bias undoes the shift here, so it need not travel on.
    if wanted is not None and takers and np.count_nonzero(missing := wanted.shift - shift):
        shares = j.shares(takers)
        if whole := sum(signs[value] * share for value, share in zip(takers, shares, strict=True)):
            shifts |= {
                v: missing * (share / whole) for v, share in zip(takers, shares, strict=True)
            }
            shift = wanted.shift
    assignments = [(value, scale.with_shift(own)) for value, own in shifts.items()]
    for value, affine in assignments:
        if not affine.is_identity:
            _check_not_broadcast(j, value, affine)
    return [*assignments, (total, scale.with_shift(shift))]


def select(j: Junction) -> Assignments:
    """Max, Min and Mean: all operands have the map of the result."""
    values = [*j.node.outputs, *j.node.inputs]
    affine = next(j.maps[value] for value in values if value in j.maps)
    if j.node.op != "Mean" and affine.scale.min() < 0:
        raise Blocked("{} does not commute with a negative scale", j.node)
    for value in j.node.inputs:
        _check_not_broadcast(j, value, affine)
    return [(value, affine) for value in values]


RULES: dict[str, Callable[[Junction], Assignments]] = {
    **dict.fromkeys(("Concat", "Split"), concatenate),
    **dict.fromkeys(SUMS, add),
    **dict.fromkeys(("Max", "Min", "Mean"), select),
}
