"""Planning one fold. Nothing here changes the graph.

Each tensor that the fold would change gets a map. Going upstream, the tensor is to become
`map(old)`; going downstream, `old` was `map(new)`. Maps spread through the operators that commute
with them until every path ends in a layer or in another norm. One that lies against the direction
of the fold, such as a second reader of a layer's output, absorbs the inverse.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.passes import carry, guards, joins
from renorm_onnx.passes.absorb import Layer, Layers, Parameters
from renorm_onnx.passes.affine import IDENTITY, Affine, Blocked
from renorm_onnx.passes.norm import Norm, Signal
from renorm_onnx.passes.search import Budget, Sharing

__all__ = ["Plan", "Planner"]


@dataclass
class Plan:
    norms: list[Norm]
    upstream: bool
    maps: dict[Value, Affine] = field(default_factory=dict)
    layers: dict[Layer, Parameters] = field(default_factory=dict)
    signals: dict[Norm, Signal] = field(default_factory=dict)
    into: list[Layer | Norm] = field(default_factory=list)
    undone_by: list[Layer | Norm] = field(default_factory=list)


class Planner:
    def __init__(self, layers: Layers, norm_at: Mapping[Node, Norm]) -> None:
        self.layers = layers
        self.context = layers.context
        self.norm_at = norm_at
        self.budget = Budget(len(self.context.view.nodes))

    def plan(self, norm: Norm, *, upstream: bool, seen: set[Value]) -> Plan:
        """A plan, or `Blocked` with the first obstacle. `seen` collects the tensors looked at."""
        first_obstacle = None
        sharing, recruits = Sharing(self.layers, self.budget), not upstream
        while True:
            search = _Search(self, Plan([norm], upstream), sharing, recruits)
            try:
                return search.run()
            except Blocked as blocked:
                first_obstacle = first_obstacle or str(blocked)
                if len(search.plan.norms) > 1:
                    recruits = False
                elif not (blocked.by_shift and sharing.try_another()):
                    raise Blocked(first_obstacle) from None
            finally:
                seen.update(search.plan.maps)


class _Search:
    def __init__(self, planner: Planner, plan: Plan, sharing: Sharing, recruits: bool) -> None:
        self.planner, self.context, self.budget = planner, planner.context, planner.budget
        self.plan, self.sharing, self.recruits = plan, sharing, recruits
        self.removed = set(plan.norms)
        self.ends: list[tuple[Layer | Norm, Affine, bool]] = []
        self.settled: set[Node] = set()
        self.queue: list[tuple[bool, int, int, Node]] = []
        self.pushed = 0
        self.sums = False

    def run(self) -> Plan:
        self.budget.begin()
        norm = self.plan.norms[0]
        changed, kept = (norm.x, norm.y) if self.plan.upstream else (norm.y, norm.x)
        self.plan.maps |= {kept: IDENTITY, changed: norm.signal.affine}
        self._spread(changed, norm.signal.affine)
        while self.queue:
            node = heapq.heappop(self.queue)[-1]
            if node not in self.settled:
                self._settle(node)
        self._absorb()
        return self.plan

    def _assign(self, value: Value, affine: Affine, node: Node) -> None:
        known = self.plan.maps.get(value)
        if known is None:
            self.plan.maps[value] = affine
            if not affine.is_identity:
                self._spread(value, affine)
        elif not known.matches(affine):
            reason = f"two paths meet at {node} and need different maps of {value.source_name!r}"
            raise Blocked(reason, by_shift=True)

    def _spread(self, value: Value, affine: Affine) -> None:
        if value.is_output:
            raise Blocked(f"{value.source_name!r} is an output of its graph")
        if value.producer is None or self.context.constants.is_static(value):
            kind = (
                "a constant" if self.context.constants.is_static(value) else "an input of its graph"
            )
            raise Blocked(f"{value.source_name!r} is {kind}")
        self._reach(value.producer, value, affine, reads=False)
        self.budget.spend(len(value.outputs))
        for reader in dict.fromkeys(value.readers):
            self._reach(reader, value, affine, reads=True)

    def _reach(self, node: Node, value: Value, affine: Affine, *, reads: bool) -> None:
        if node in self.settled:
            return
        if (norm := self.planner.norm_at.get(node)) is not None:
            if norm in self.removed:
                return
            if norm.obstacle or norm.is_incidental or value is not (norm.x if reads else norm.y):
                raise Blocked(f"{node} is in the way")
            self.ends.append((norm, affine, reads))
        elif (layer := self.planner.layers.at(node)) is not None:
            self.ends.append((layer, layer.vectors(affine, on_inputs=reads), reads))
        elif node.kind in carry.RULES or node.kind in joins.RULES:
            # Producers first, latest first; then readers in order, so their operands are known.
            self.pushed += 1
            heapq.heappush(
                self.queue, (reads, node.order if reads else -node.order, self.pushed, node)
            )
        else:
            also = " also" if reads and self.plan.upstream else ""
            verb = f"{also} reads" if reads else " produces"
            raise Blocked(f"{node}{verb} {value.source_name!r} and does not commute with a norm")

    def _settle(self, node: Node) -> None:
        maps = self.plan.maps
        self.budget.spend(len(node.inputs) + len(node.outputs))
        self.settled.add(node)
        self.sums |= node.kind in carry.SUMMING or node.kind in joins.SUMS or node.kind == "Mean"
        if node.kind == "Concat" and self.recruits and node.outputs[0] not in maps:
            self._recruit(node)
        try:
            assignments = self._apply_rule(node)
        except (ValueError, IndexError, TypeError, StopIteration) as error:
            raise Blocked(f"{node} is malformed, or reads the norm as an argument") from error
        for value, affine in assignments:
            self._assign(value, affine, node)
        # What the rule did not mention must not change, now or later.
        mentioned = {value for value, _ in assignments}
        is_join = node.kind in joins.RULES
        for value in (*node.inputs, *node.outputs):
            if not (value in mentioned or (is_join and value in maps)):
                if value in node.outputs[:2] or node.reads_values_of(value):
                    self._assign(value, IDENTITY, node)

    def _apply_rule(self, node: Node) -> list[tuple[Value, Affine]]:
        maps = self.plan.maps
        if node.kind in joins.RULES:
            return joins.RULES[node.kind](
                joins.Junction(self.context, node, maps, self.sharing.shares)
            )
        x, y = node.inputs[0], node.outputs[0]
        near, far = (y, x) if y in maps else (x, y)
        if near not in maps or any(
            value in maps and not maps[value].is_identity
            for value in node.inputs[1:2]
            if node.kind != "CastLike"
        ):
            raise Blocked(f"{node} reads the norm as an argument")
        affine = maps[near]
        if not affine.is_identity:
            affine = carry.RULES[node.kind](
                carry.Crossing(self.context, node, affine, forward=near is x)
            )
        return [(near, maps[near]), (far, affine)]

    def _recruit(self, concat: Node) -> None:
        """Take along the norms on the other branches, so that a wide Concat is crossed once."""
        maps = self.plan.maps
        for value in concat.inputs:
            norm = self.planner.norm_at.get(value.producer)
            if norm is None or norm.obstacle or value in maps or value.sole_reader is not concat:
                continue
            if maps.setdefault(norm.x, IDENTITY) is IDENTITY:
                maps[value] = norm.signal.affine
                self.plan.norms.append(norm)
                self.removed.add(norm)

    def _absorb(self) -> None:
        plan, norms = self.plan, self.plan.norms
        if norms[0].is_incidental and not self.ends:
            raise Blocked("it has no effect")
        dtypes = {norms[0].dtype}
        dtypes.update(
            end.kernel.dtype if isinstance(end, Layer) else end.dtype for end, _, _ in self.ends
        )
        dtype = max(dtypes, key=lambda dtype: guards.LIMITS[dtype.name].epsilon)
        faintest = min(guards.faintest_scale(norm.signal, dtype) for norm in norms)
        inverts = any(reads == plan.upstream for _, _, reads in self.ends)
        into_layers = plan.upstream and all(isinstance(end, Layer) for end, _, _ in self.ends)
        for norm in norms:
            guards.check_cancellation(norm.signal, dtype, upstream=into_layers)
            if inverts:
                guards.check_inverse(norm.signal, dtype)
            elif self.sums:
                guards.check_rescaling(norm.signal, dtype, faintest)
        for end, affine, reads in self.ends:
            inverse = reads == plan.upstream
            (plan.undone_by if inverse else plan.into).append(end)
            affine = affine.inverse() if inverse else affine
            try:
                if isinstance(end, Layer):
                    self._absorb_in_layer(end, affine, reads, 0 if inverse else faintest)
                else:
                    self._absorb_in_norm(end, affine, reads)
            except Blocked as blocked:
                raise Blocked(f"{end} cannot take it: {blocked}") from None
        self._check_no_more_nodes(norms)

    def _absorb_in_layer(self, layer: Layer, vectors: Affine, reads: bool, faintest: float) -> None:
        old = self.plan.layers.get(layer, layer.parameters)
        new = self.plan.layers[layer] = layer.absorbing(old, vectors, on_inputs=reads)
        limits, bias = guards.LIMITS[layer.kernel.dtype.name], np.abs(new.bias).max()
        if not bias <= limits.largest:
            raise Blocked(f"its bias would overflow {layer.kernel.dtype}")
        # A bare shift says nothing of sigma, which may already be inside the weights.
        if reads and not all(norm.signal.is_centred for norm in self.plan.norms):
            if bias > limits.cancellation * max(1, np.abs(old.bias).max()):
                raise Blocked(
                    "the shift is so large against its weights that it would cancel the signal"
                )
        if new.scales is not old.scales:
            layer.kernel.check(new.scales, vectors.scale, faintest, on_inputs=reads)

    def _absorb_in_norm(self, norm: Norm, affine: Affine, reads: bool) -> None:
        old = self.plan.signals.get(norm, norm.signal)
        affine = affine.compacted() if len({*affine.axes, *old.affine.axes}) > 1 else affine
        if len({*affine.axes, *old.affine.axes}) > 1:
            raise Blocked("it acts along another axis")
        new = self.plan.signals[norm] = old.after(affine) if reads else old.then(affine)
        guards.check_cancellation(old, norm.dtype)
        guards.check_cancellation(new, norm.dtype)
        if not guards.is_storable(new, norm.dtype):
            raise Blocked(f"its parameters would leave the range of {norm.dtype}")

    def _check_no_more_nodes(self, norms: Sequence[Norm]) -> None:
        """A MatMul without a bias needs an Add. Several are no gain on one arithmetic node."""
        if all(norm.is_lone for norm in norms):
            adds = sum(
                layer.bias_node is None and new.bias.any() and not layer.parameters.bias.any()
                for layer, new in self.plan.layers.items()
            )
            if adds > len(norms):
                raise Blocked(f"it would leave {adds} bias nodes in place of one")
