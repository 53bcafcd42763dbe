"""Planning one fold. Nothing here changes the graph.

Each tensor that the fold would change gets a map. Going upstream, the tensor is to become
`map(old)`; going downstream, `old` was `map(new)`. Maps spread through the operators that commute
with them until every path ends in a layer or in another norm. One that lies against the direction
of the fold, such as a second reader of a layer's output, absorbs the inverse.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping

from renorm_onnx.graph.elements import Node, Value
from renorm_onnx.passes import carry, guards, joins
from renorm_onnx.passes.absorb import Layers
from renorm_onnx.passes.affine import IDENTITY, Affine, Blocked
from renorm_onnx.passes.norm import Norm
from renorm_onnx.passes.search import Budget, Sharing
from renorm_onnx.passes.vetting import End, Plan, vet

__all__ = ["Planner"]

_SUMMING = {*carry.SUMMING, *joins.SUMS, "Mean"}


class Planner:
    def __init__(self, layers: Layers, norm_at: Mapping[Node, Norm]) -> None:
        self.layers = layers
        self.context = layers.context
        self.norm_at = norm_at
        self.budget = Budget(len(self.context.view.nodes))
        self.ticks = itertools.count()  # Breaks ties in the queue.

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
        self.settled: set[Node] = set()
        self.queued: set[Node] = set()
        self.queue: list[tuple[bool, int, int, Node]] = []
        self.inverts = False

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
        vet(self.plan)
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
        if self.context.constants.is_static(value):
            raise Blocked(f"{value.source_name!r} is a constant")
        if value.producer is None:
            raise Blocked(f"{value.source_name!r} is an input of its graph")
        self._reach(value.producer, value, affine, reads=False)
        self.budget.spend(len(value.outputs))
        for reader in dict.fromkeys(value.outputs):
            if reader not in self.queued and reader.reads_values_of(value):
                self._reach(reader, value, affine, reads=True)

    def _reach(self, node: Node, value: Value, affine: Affine, *, reads: bool) -> None:
        if (norm := self.planner.norm_at.get(node)) is not None:
            if norm in self.removed:
                return
            if norm.obstacle or norm.is_incidental or value is not (norm.x if reads else norm.y):
                raise Blocked(f"{node} is in the way")
            self._end(End(norm, affine, reads))
        elif (layer := self.planner.layers.at(node)) is not None:
            self._end(End(layer, layer.vectors(affine, on_inputs=reads), reads))
        elif node.kind in carry.RULES or node.kind in joins.RULES:
            # Producers first, latest first; then readers in order, so their operands are known.
            self.queued.add(node)
            order = node.order if reads else -node.order
            heapq.heappush(self.queue, (reads, order, next(self.planner.ticks), node))
        else:
            verb = "produces" if not reads else "also reads" if self.plan.upstream else "reads"
            raise Blocked(f"{node} {verb} {value.source_name!r} and does not commute with a norm")

    def _end(self, end: End) -> None:
        self.plan.ends.append(end)
        if end.reads == self.plan.upstream and not self.inverts:
            self.inverts = True  # `vet` checks this too, but only after the whole search.
            guards.check_inverse(self.plan.norms[0].signal, self.plan.norms[0].dtype)

    def _settle(self, node: Node) -> None:
        maps = self.plan.maps
        self.budget.spend(len(node.inputs) + len(node.outputs))
        self.settled.add(node)
        self.plan.sums |= node.kind in _SUMMING
        if node.kind == "Concat" and self.recruits and node.outputs[0] not in maps:
            self._recruit(node)
        try:
            if is_join := node.kind in joins.RULES:
                junction = joins.Junction(self.context, node, maps, self.sharing.shares)
                assignments = joins.RULES[node.kind](junction)
            else:
                assignments = self._cross(node)
        except (ValueError, IndexError, TypeError) as error:
            raise Blocked(f"{node} is malformed") from error
        for value, affine in assignments:
            self._assign(value, affine, node)
        # What the rule did not account for must not change, now or later.
        accounted = maps if is_join else dict(assignments)
        operands = (value for value in node.inputs if node.reads_values_of(value))
        for value in (*operands, *node.outputs):
            if value not in accounted:
                self._assign(value, IDENTITY, node)

    def _cross(self, node: Node) -> list[tuple[Value, Affine]]:
        maps, x, y = self.plan.maps, node.inputs[0], node.outputs[0]
        near, far = (y, x) if y in maps else (x, y)
        if near not in maps or (x in node.inputs[1:] and node.kind != "CastLike"):
            raise Blocked(f"{node} reads the norm as an argument")
        affine = maps[near]
        if not affine.is_identity:
            crossing = carry.Crossing(self.context, node, affine, forward=near is x)
            affine = carry.RULES[node.kind](crossing)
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
