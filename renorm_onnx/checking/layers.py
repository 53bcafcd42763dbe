"""Finding the first layer that differs.

A difference between paired tensors is a fault unless the following layers undo it, as they do
when a scale has merely moved to the other side of them. Layers that only damp it, such as a
residual sum or a saturated Softmax, do not excuse it: other inputs would bring it out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from renorm_onnx.checking.flow import Flow
from renorm_onnx.checking.pairing import UNRELATED, Pair, joined, pair_up
from renorm_onnx.checking.result import LayerCheck
from renorm_onnx.checking.subjects import Sample, Trace

__all__ = ["Layers", "compare_layers"]

_UNDONE = 30  # An error that falls by this factor in one step was undone.
_FEW_VALUES = 8  # So few can all be near zero by chance.
_SUMS = {"Add", "Concat", "Sub", "Sum"}
_SATURATING = {"Clip", "HardSigmoid", "LogSoftmax", "Relu", "Sigmoid", "Softmax", "Tanh"}
_PASSIVE = {
    *("AveragePool", "Cast", "Concat", "Dropout", "Flatten", "GlobalAveragePool", "Identity"),
    *("MaxPool", "Pad", "ReduceMean", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
}


@dataclass(frozen=True)
class Layers:
    checks: tuple[LayerCheck, ...] = ()
    first: LayerCheck | None = None
    sudden: bool = False  # Whether the error appears at one layer, as rounding errors do not.


def compare_layers(
    flow: Flow,
    expected: Sequence[Trace],
    actual: Sequence[Trace],
    tolerance: float,
    failed_outputs: Mapping[str, float],
    owners: Mapping[str, str],
) -> Layers:
    """Check the candidate's inner tensors, and name the first faulty layer if there is one.

    `failed_outputs` has the errors of the outputs that differ. `owners` gives the PyTorch module
    behind a tensor of the reference.
    """
    theirs, ours = joined(expected), joined(actual)
    pairs = pair_up(theirs, ours)
    for name in failed_outputs.keys() & flow.producer.keys():
        known = pairs.get(name, Pair(name, 0.0, failed_outputs[name], 0))
        pairs[name] = replace(known, error=failed_outputs[name])
    exact = {name for name, pair in pairs.items() if not pair.error}
    decided = {
        name
        for name in flow.deciders()
        if any(parent in ours and parent not in exact for parent in flow.parents[name])
    }
    following = _following(flow, pairs, decided)
    # An output that passed has been judged already, on all its values.
    excused = _undone(flow, pairs, following) | (set(flow.outputs) - failed_outputs.keys())
    if not failed_outputs:
        excused.update(n for n in flow.downstream(decided) & pairs.keys() if n not in exact)
        excused.update(n for n, p in pairs.items() if p.size < _FEW_VALUES and p.error > tolerance)
    kept = {name: pairs[name] for name in flow.producer if name in pairs and name not in excused}

    def check(name: str, layer: str, sources: tuple[str, ...] = ()) -> LayerCheck:
        node, pair = flow.producer[layer], kept[name]
        label = node.name or layer
        return LayerCheck(label, node.op_type, name, pair.reference, pair.error, tolerance, sources)

    checks = tuple(check(name, name) for name in kept)
    beyond = [n for n, pair in kept.items() if pair.error > tolerance or n in failed_outputs]
    jump = next((name for name in beyond if _jumps(flow, name, kept, tolerance)), None)
    start = beyond[0] if beyond and failed_outputs else jump
    if start is None:
        return Layers(checks)

    first = _onset(flow, start, kept, tolerance)
    agreeing = {n for n, p in pairs.items() if p.error * 3 < min(kept[first].error, tolerance)}
    unpaired = _upstream(flow, first, kept)[0]
    suspects = [name for name in ours if name in unpaired and agreeing.isdisjoint(following[name])]
    active = [name for name in suspects if flow.producer[name].op_type not in _PASSIVE]
    layer = (active or [first])[0]
    sources = [name for name in flow.constants(flow.producer[layer]) if name in flow.stored][:1]
    if owners and layer in ours and flow.constants(flow.producer[layer]):
        sound = [theirs[pairs[name].reference] for name in agreeing]
        sources += _modules(theirs, owners, sound, ours[layer].shape, kept[first].reference)
    # Without a counterpart for each, a few layers can share the blame.
    rest = [flow.producer[name].name or name for name in active[1:] if name != first]
    sources += [f"or {name}" for name in rest] if len(rest) <= 4 else []
    return Layers(checks, check(first, layer, tuple(sources)), jump is not None)


def _following(flow: Flow, pairs: Mapping[str, Pair], ends: set[str]) -> dict[str, list[str]]:
    """For each tensor, the nearest paired ones downstream, short of `ends`. A few are enough."""
    following: dict[str, list[str]] = {}
    for name in reversed(flow.producer):
        children = (child for child in flow.children[name] if child not in ends)
        nearest = (
            n for child in children for n in ([child] if child in pairs else following[child])
        )
        following[name] = list(dict.fromkeys(nearest))[:8]
    return following


def _undone(flow: Flow, pairs: Mapping[str, Pair], following: Mapping[str, list[str]]) -> set[str]:
    """The paired tensors whose difference vanishes on every path to the outputs."""
    undone: set[str] = set()

    def undoes(pair: Pair, later: str) -> bool:
        after, operator = pairs[later], flow.producer[later].op_type
        if after.error * _UNDONE >= pair.error:
            return later in undone
        if pair.error > UNRELATED or later in undone:
            return True
        # A larger term dilutes an error without shrinking it.
        return after.gap * 3 < pair.gap if operator in _SUMS else operator not in _SATURATING

    outputs = set(flow.outputs)
    for name in reversed(flow.producer):
        later = following[name] if name in pairs and name not in outputs else []
        if later and all(undoes(pairs[name], n) for n in later):
            undone.add(name)
    return undone


def _upstream(flow: Flow, name: str, pairs: Mapping[str, Pair]) -> tuple[set[str], list[str]]:
    """`name` with the unpaired tensors that lead to it, and the paired ones before those."""
    unpaired, seen = [name], {name}
    paired: list[str] = []
    for tensor in unpaired:
        for parent in flow.parents[tensor]:
            if parent not in seen:
                seen.add(parent)
                (paired if parent in pairs else unpaired).append(parent)
    return set(unpaired), paired


def _jumps(flow: Flow, name: str, pairs: Mapping[str, Pair], tolerance: float) -> bool:
    """Whether a layer with weights makes the error at `name` ten times that of its inputs."""
    unpaired, parents = _upstream(flow, name, pairs)
    before = max([tolerance / 50, *(pairs[parent].error for parent in parents)])
    has_weights = any(flow.constants(flow.producer[tensor]) for tensor in unpaired)
    return has_weights and pairs[name].error > 10 * before


def _onset(flow: Flow, first: str, pairs: Mapping[str, Pair], tolerance: float) -> str:
    """Where the error jumped, which may be before it passed the tolerance at `first`."""
    name: str | None = first
    while name is not None and pairs[name].error > tolerance / 20:
        if _jumps(flow, name, pairs, tolerance):
            return name
        name = max(_upstream(flow, name, pairs)[1], key=lambda n: pairs[n].error, default=None)
    return first


def _modules(
    samples: Mapping[str, Sample],
    owners: Mapping[str, str],
    sound: list[Sample],
    shape: tuple[int, ...],
    last: str,
) -> list[str]:
    """The first module of this output shape that the export does not reproduce, and its norm."""
    known = {sample.values.tobytes() for sample in sound}
    names = list(samples)
    for start, name in enumerate(names):
        if name not in owners or samples[name].shape != shape:
            continue
        modules: list[str] = []
        for later in names[start:]:
            owner = owners.get(later)
            if owner and owner not in modules:
                if len(modules) == 2:
                    return modules
                modules.append(owner)
            if samples[later].values.tobytes() in known:
                break
            if later in (last, names[-1]):
                return modules
    return []
