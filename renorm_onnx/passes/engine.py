"""Folding every norm of one graph, and keeping account of each."""

from __future__ import annotations

from collections import defaultdict, deque

from renorm_onnx.graph.elements import Value
from renorm_onnx.passes import guards
from renorm_onnx.passes.absorb import Layer, Layers
from renorm_onnx.passes.affine import Blocked
from renorm_onnx.passes.commit import commit, drop_round_trips, write_layer
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.leftovers import set_mean_apart, write_leftover
from renorm_onnx.passes.norm import CHAIN, Norm
from renorm_onnx.passes.plan import Planner
from renorm_onnx.passes.recognize import find_norms
from renorm_onnx.passes.report import Entry, Report
from renorm_onnx.passes.vetting import Plan

__all__ = ["Engine"]


class Engine:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._layers = Layers(context)
        self._norms = find_norms(context, self._layers.biases)
        self._norm_at = {node: norm for norm in self._norms for node in norm.nodes}
        self._planner = Planner(self._layers, self._norm_at)
        self._entries = {norm: _entry(norm) for norm in self._norms}
        self._plans: dict[Norm, Plan] = {}
        self._obstacles = {norm: norm.obstacle for norm in self._norms}
        # A norm that failed is tried again when a fold changes a tensor that it looked at.
        self._waiting: dict[Value, list[Norm]] = defaultdict(list)
        self._queue = deque(norm for norm in self._norms if not norm.obstacle)
        self._queued = set(self._queue)

    def run(self) -> Report:
        while self._queue:
            norm = self._queue.popleft()
            self._queued.remove(norm)
            if norm not in self._plans:
                self._try(norm)
        for layer in self._layers.changed():
            write_layer(self._context.view, layer)
        for norm in self._norms:
            if norm not in self._plans:
                self._record_leftover(norm)
        drop_round_trips(self._context)
        for norm, plan in reversed(self._plans.items()):  # A norm's absorber was folded later.
            self._record_fold(norm, plan)
        shown = (n for n in self._norms if n in self._plans or n.changed or not n.is_incidental)
        return Report([self._entries[norm] for norm in shown])

    def _try(self, norm: Norm) -> None:
        """Upstream first, but a plan that spares other readers the inverse is better."""
        plans, reasons = [], {}
        seen: set[Value] = set()
        for direction in ("upstream", "downstream"):
            try:
                plans.append(self._planner.plan(norm, upstream=direction == "upstream", seen=seen))
            except Blocked as blocked:
                reasons[direction] = str(blocked)
            if plans and not plans[-1].undone_by:
                break
        if plans:
            self._commit(min(plans, key=lambda plan: bool(plan.undone_by)))
        elif self._is_mean_the_obstacle(norm):
            self._split(norm)
        else:
            self._obstacles[norm] = "; ".join(
                f"{side}, {reason}" for side, reason in reasons.items()
            )
            for value in seen:
                self._waiting[value].append(norm)

    def _is_mean_the_obstacle(self, norm: Norm) -> bool:
        # A BatchNormalization cancels anyway, so nothing is gained by taking it apart.
        separable = norm.centring and not norm.changed and norm.form != "BatchNormalization"
        return bool(separable) and _has_large_mean(norm)

    def _split(self, norm: Norm) -> None:
        reason = self._entries[norm].reason = guards.cancellation_reason(norm.signal, norm.dtype)
        set_mean_apart(self._context, norm)
        kept = Norm(norm.subtraction, CHAIN, norm.dtype, obstacle=reason)
        self._norm_at.update(dict.fromkeys(kept.nodes, kept))
        self._try(norm)

    def _commit(self, plan: Plan) -> None:
        ends = plan.into + plan.undone_by
        touched = [*plan.maps, *(value for end in ends for value in (end.x, end.y))]
        commit(self._context.view, plan)
        self._plans.update(dict.fromkeys(plan.norms, plan))
        for value in touched:
            for norm in self._waiting.pop(value, ()):
                if norm not in self._queued:
                    self._queued.add(norm)
                    self._queue.append(norm)

    def _record_leftover(self, norm: Norm) -> None:
        entry = self._entries[norm]
        entry.reason = entry.reason or self._obstacles[norm]
        entry.left_as = [node.op for node in norm.subtraction] + write_leftover(self._context, norm)

    def _record_fold(self, norm: Norm, plan: Plan) -> None:
        entry = self._entries[norm]
        entry.direction = "upstream" if plan.upstream else "downstream"
        entry.status, entry.undone_by = "folded", [str(end) for end in plan.undone_by]
        for end in plan.into:
            if isinstance(end, Layer) or end not in self._plans:
                entry.into.append(str(end))
            else:
                entry.into += self._entries[end].into
            if isinstance(end, Norm) and self._entries[end].status != "folded":
                entry.status = "merged"
        entry.into = list(dict.fromkeys(entry.into))
        if norm.subtraction:
            entry.status, entry.left_as = "stayed", [node.op for node in norm.subtraction]


def _has_large_mean(norm: Norm) -> bool:
    if norm.obstacle or not norm.signal.is_centred:
        return False
    return norm.signal.cancellation > guards.LIMITS[norm.dtype].cancellation


def _entry(norm: Norm) -> Entry:
    signal = norm.signal
    form = " ".join(norm.spelling)
    warnings = list(norm.warnings)
    if _has_large_mean(norm):
        warnings.append(f"a mean is {signal.cancellation:.3g} times its sigma")
    return Entry(
        norm.name, form, signal.affine.scale.size if signal.affine.axes else None, warnings=warnings
    )
