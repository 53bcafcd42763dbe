"""Keeping a fold from making the file larger.

Scaled weights take the place of the stored ones, unless those are shared or the model computes
its weights from something smaller, such as 8-bit codes. Then they are a copy, and cost bytes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.graph.view import View
from renorm_onnx.passes.blocked import Blocked
from renorm_onnx.passes.layer import Layer, Parameters
from renorm_onnx.passes.norm import Norm
from renorm_onnx.passes.quantized import QuantizedWeights

__all__ = ["Growth", "users_of", "version_of"]

SHARE = 0.01  # Of the model's size.
SPARE_BYTES = 4096  # For a model so small that its share is less.

Version = tuple[tuple[tuple[int, ...], bytes], ...]
_STORED: Version = ()


def version_of(layer: Layer, parameters: Parameters) -> Version:
    """Equal for layers that make the same of the same weights, and so can share the result."""
    offsets = [parameters.bias] if layer.bias_index is None and parameters.bias.any() else []
    parts = layer.weights.factors(parameters.scales) + [each.ravel() for each in offsets]
    return tuple((part.shape, part.tobytes()) for part in parts)


def users_of(value: Value) -> list[Node]:
    """The nodes that read `value`, directly or through Identity and Transpose."""
    users, pending = [], list(value.outputs)
    for node in pending:
        if node.kind in ("Identity", "Transpose") and not node.outputs[0].is_output:
            pending += node.outputs[0].outputs
        else:
            users.append(node)
    return users


class Growth:
    """The bytes that folds have added so far, and how many layers use each copy of a weight."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._spent = 0
        self._room: float | None = None
        self._users: dict[Value, Counter[Version]] = {}
        self._own_bytes: dict[Value, int] = {}

    def price(self, layers: Mapping[Layer, Parameters], removed: Iterable[Norm]) -> int:
        """The bytes that the file gains if `layers` get these parameters and `removed` go."""
        price = -sum(norm.signal.affine.scale.size * norm.dtype.itemsize for norm in removed)
        for layer, new in layers.items():
            price += (new.bias.size - layer.parameters.bias.size) * layer.dtype.itemsize
        for (source, version), (change, size) in self._changes(layers).items():
            before = self._users[source][version]
            size = self.own_bytes(source) if version == _STORED else size
            price += size * (bool(before + change) - bool(before))
        return price

    def check(self, price: int) -> None:
        if self._spent + price <= SPARE_BYTES:
            return
        self._room = self._room or max(SPARE_BYTES, SHARE * self._view.source.nbytes)
        if price > 0 and self._spent + price > self._room:
            raise Blocked("the file would grow, as when weights are shared or stored compactly")

    def spend(self, price: int, layers: Mapping[Layer, Parameters] | None = None) -> None:
        self._spent += price
        for (source, version), (change, _) in self._changes(layers or {}).items():
            self._users[source][version] += change

    def is_sole_user(self, layer: Layer) -> bool:
        return len(layer.source.outputs) == 1 and users_of(layer.source) == [layer.node]

    def own_bytes(self, source: Value) -> int:
        """The stored bytes that fall out of use together with `source`."""
        if source not in self._own_bytes:
            total, pending = 0, [source]
            for value in pending:
                if value.stored is not None or value.storage is not None:
                    storage = self._view.constants.storage(value)
                    total += storage.nbytes if storage else 0
                elif value.producer:
                    pending += (v for v in value.producer.inputs if v.is_static and v.sole_reader)
            self._own_bytes[source] = total
        return self._own_bytes[source]

    def _changes(
        self, layers: Mapping[Layer, Parameters]
    ) -> dict[tuple[Value, Version], list[int]]:
        """For each copy of a weight: by how many its users change, and its size."""
        changes: dict[tuple[Value, Version], list[int]] = {}
        for layer, new in layers.items():
            source = layer.source
            is_replaced = source.stored is not None and source.sole_reader is layer.node
            if is_replaced or isinstance(layer.weights, QuantizedWeights):
                continue
            if source not in self._users:
                self._users[source] = Counter({_STORED: len(users_of(source)) + source.is_output})
            size = math.prod(layer.weights.layout) * layer.dtype.itemsize
            for parameters, change in ((layer.parameters, -1), (new, 1)):
                changes.setdefault((source, version_of(layer, parameters)), [0, size])[0] += change
        return changes
