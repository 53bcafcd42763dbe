"""The algebra of frozen norms: x -> scale * x + shift, in float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from renorm_onnx.graph.storage import Array

__all__ = ["IDENTITY", "Affine", "compact"]


def compact(values: Array) -> Array:
    """Cut each axis along which nothing changes to length 1."""
    for axis, size in enumerate(values.shape):
        if size > 1 and (values == (first := values.take([0], axis))).all():
            values = first
    return values


@lru_cache(maxsize=4096)
def _varying_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] != 1)


class Affine:
    """`scale` and `shift` have one shape, which broadcasts against the tensor as in ONNX.

    So axes count from the end. A map may vary along several, as it does in a channel shuffle.
    """

    __slots__ = ("axes", "scale", "shift")

    def __init__(self, scale: Array, shift: Array) -> None:
        if (shape := scale.shape) != shift.shape:
            zeros = np.zeros(shape := np.broadcast(scale, shift).shape)
            scale, shift = scale + zeros, shift + zeros
        self.scale = scale
        self.shift = shift
        self.axes = _varying_axes(shape)  # Negative, in order.

    @property
    def has_scale(self) -> bool:
        return self.scale.item(0) != 1 or bool(np.count_nonzero(self.scale - 1))

    @property
    def has_shift(self) -> bool:
        return self.shift.item(0) != 0 or bool(np.count_nonzero(self.shift))

    @property
    def is_identity(self) -> bool:
        return self is IDENTITY or not (self.has_shift or self.has_scale)

    def then(self, later: Affine) -> Affine:
        return Affine(later.scale * self.scale, later.scale * self.shift + later.shift)

    def inverse(self) -> Affine:
        return Affine(1 / self.scale, -self.shift / self.scale)

    def with_shift(self, shift: Array) -> Affine:
        return Affine(self.scale, shift)

    def rearranged(self, move: Callable[[Array], Array]) -> Affine:
        return Affine(move(self.scale), move(self.shift))

    def ranked(self, rank: int) -> Affine:
        """The same map with `rank` axes, so that positive axes index it."""
        shape = self.scale.shape
        padded = ((1,) * rank + shape)[len(shape) :]
        return self if padded == shape else self.rearranged(lambda values: values.reshape(padded))

    def compacted(self) -> Affine:
        return Affine(compact(self.scale), compact(self.shift))

    def matches(self, other: Affine) -> bool:
        return self is other or all(
            np.all(np.abs(a - b) <= 1e-14 * np.abs(a))
            for a, b in ((self.scale, other.scale), (self.shift, other.shift))
        )

    def along(self, axis: int, size: int) -> Affine | None:
        """The map as vectors of `size`, if it varies along no other axis."""
        if self.axes == (axis,) and self.scale.size == size:  # Far the commonest case.
            return Affine(self.scale.ravel(), self.shift.ravel())
        source = self.compacted() if any(varying != axis for varying in self.axes) else self
        if any(varying != axis for varying in source.axes) or source.scale.size not in (1, size):
            return None
        copies = size // source.scale.size
        return source.rearranged(lambda v: v.reshape(-1) if copies == 1 else v.repeat(copies))


IDENTITY = Affine(np.ones(()), np.zeros(()))
