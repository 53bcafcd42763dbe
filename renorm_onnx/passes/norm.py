"""One recognized norm: its nodes, its map, and what it says about the size of its signal."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.storage import Array
from renorm_onnx.passes.affine import IDENTITY, Affine

__all__ = ["CHAIN", "Norm", "Signal"]

CHAIN = "chain"


@dataclass(frozen=True)
class Signal:
    """A map, with the mean and the spread that its input is taken to have."""

    affine: Affine
    mean: Array
    sigma: Array

    @classmethod
    def assumed(cls, affine: Affine) -> Signal:
        """For a map that centres nothing: its input or its output, the larger, has spread 1."""
        return cls(affine, np.zeros(()), 1 / np.maximum(1, np.abs(affine.scale)))

    @cached_property
    def is_centred(self) -> bool:
        return bool(np.count_nonzero(self.mean))

    @cached_property
    def gamma(self) -> Array:
        """The spread of the output."""
        return np.asarray(np.abs(self.affine.scale) * self.sigma)

    @cached_property
    def beta(self) -> Array:
        """The size of the output's mean."""
        return np.asarray(np.abs(self.affine.scale * self.mean + self.affine.shift))

    @cached_property
    def cancellation(self) -> float:
        """How many times larger than their sum the two terms of `scale * x + shift` are."""
        if not self.is_centred:  # The shift itself may be cancelling a mean.
            return float((self.beta / np.maximum(1, np.abs(self.affine.scale))).max())
        output = np.maximum(np.maximum(self.gamma, self.beta), 1e-300)
        return float((np.abs(self.affine.scale * self.mean) / output).max())

    def after(self, earlier: Affine) -> Signal:
        """With `earlier` applied to the input first."""
        dead = earlier.scale == 0
        scale = np.where(dead, 1, earlier.scale)
        mean = np.where(dead, 0, (self.mean - earlier.shift) / scale)
        return Signal(earlier.then(self.affine), mean, self.sigma / np.abs(scale))

    def then(self, later: Affine) -> Signal:
        return Signal(self.affine.then(later), self.mean, self.sigma)


_NO_SIGNAL = Signal.assumed(IDENTITY)


@dataclass(eq=False)
class Norm:
    """A BatchRenorm, a BatchNormalization, or a chain of arithmetic nodes."""

    nodes: list[Node]
    form: str
    dtype: np.dtype[Any]
    signal: Signal = _NO_SIGNAL
    data_index: int = 0  # Which input of the first node is the activation.
    steps: list[Affine] = field(default_factory=list)
    centring: int = 0  # How many steps it takes to subtract the mean; 0 if none does.
    # Arithmetic with scalars that was hardly meant as a norm. It folds if it can, or is left alone.
    is_incidental: bool = False
    obstacle: str | None = None  # Why the norm must not be touched at all.
    warnings: list[str] = field(default_factory=list)
    changed: bool = False  # Whether `signal` has outgrown what the nodes compute.
    subtraction: list[Node] = field(default_factory=list)  # Set apart, to keep precision.

    def __post_init__(self) -> None:
        self.name = self.nodes[0].label
        self.spelling = [node.op for node in self.nodes]

    def __str__(self) -> str:
        return f"norm {self.name!r}"

    @property
    def x(self) -> Value:
        value: Value = self.nodes[0].inputs[self.data_index]
        return value

    @property
    def y(self) -> Value:
        value: Value = self.nodes[-1].outputs[0]
        return value

    @property
    def is_lone(self) -> bool:
        return self.form == CHAIN and len(self.nodes) == 1

    def without_mean(self) -> Signal:
        """What remains once the first `centring` steps are done."""
        rest = reduce(Affine.then, self.steps[self.centring :])
        before = reduce(Affine.then, self.steps[: self.centring])
        return Signal(rest, np.zeros(()), self.signal.sigma * np.abs(before.scale))
