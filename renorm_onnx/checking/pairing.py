"""Pairing the candidate's inner tensors with the reference's, by value.

Names cannot be trusted for this: a module has none, and optimizers reuse a Conv's output name for
the normalized values. Two tensors are a pair if each is about the closest to the other.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from renorm_onnx.checking.flow import Flow
from renorm_onnx.checking.measure import Array
from renorm_onnx.checking.subjects import Sample, Trace

__all__ = ["UNRELATED", "Pair", "choose_taps", "joined", "pair_up"]

MAX_TAPS = 2000
UNRELATED = 0.1  # Tensors further apart than this are a pair only if their names are the same.
_FINGERPRINT = 128
_NORM_STEPS = {"Add", "BatchNormalization", "BatchRenorm", "Div", "Mul", "Sub"}


@dataclass(frozen=True)
class Pair:
    reference: str
    error: float
    gap: float  # The absolute error.
    size: int  # How many values that are not zero the error rests on.


def choose_taps(candidate: Flow, reference: Flow | None) -> tuple[list[str], list[str]]:
    """The tensors to sample in the candidate and in an ONNX reference."""
    ours = list(candidate.producer)
    if reference is None:
        return _spread(ours), []

    def feeds_a_norm(name: str) -> bool:
        readers = [reference.producer[child] for child in reference.children[name]]
        steps = [r.op_type in _NORM_STEPS and reference.constants(r) for r in readers]
        return len(steps) == 1 and all(steps) and name not in reference.outputs

    theirs = [n for n in reference.producer if n in candidate.producer or not feeds_a_norm(n)]
    if max(len(ours), len(theirs)) <= MAX_TAPS:
        return ours, theirs
    shared = _spread([name for name in ours if name in reference.producer])
    return shared, shared


def _spread(names: list[str]) -> list[str]:
    return names[:: math.ceil(len(names) / MAX_TAPS) or 1]


def joined(traces: Sequence[Trace]) -> dict[str, Sample]:
    """Each inner tensor's samples from all runs, end to end."""
    return {
        name: Sample(
            tuple(size for trace in traces for size in trace.inner[name].shape),
            np.concatenate([trace.inner[name].values for trace in traces]),
        )
        for name in traces[0].inner
        if all(name in trace.inner for trace in traces)
    }


@np.errstate(all="ignore")
def pair_up(theirs: Mapping[str, Sample], ours: Mapping[str, Sample]) -> dict[str, Pair]:
    """For each of the candidate's tensors that has a counterpart, how far apart the two are."""
    groups: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((theirs, ours)):
        for name, sample in tensors.items():
            groups[sample.shape][side].append(name)
    pairs = {}
    for shape, (their_names, our_names) in groups.items():
        if not (their_names and our_names):
            continue
        wanted = _fingerprints(theirs, their_names)
        distance = np.stack([np.abs(wanted - r).max(1) for r in _fingerprints(ours, our_names)])
        least = distance.min(0)
        for name, row in zip(our_names, distance, strict=True):
            namesake = [name] if name in theirs and theirs[name].shape == shape else []
            nearest = np.flatnonzero(row == row.min())[:4]
            mutual = [their_names[i] for i in nearest if row[i] <= 4 * least[i]]
            options = (
                _measure(other, theirs[other].values, ours[name].values)
                for other in dict.fromkeys(namesake + mutual)
            )
            related = [p for p in options if p.error <= UNRELATED or p.reference == name]
            if related:
                pairs[name] = min(related, key=lambda pair: pair.error)
    return pairs


def _fingerprints(tensors: Mapping[str, Sample], names: list[str]) -> Array:
    stride = len(tensors[names[0]].values) // _FINGERPRINT | 1
    rows = np.stack([tensors[name].values[::stride] for name in names])
    return np.asarray(np.nan_to_num(rows, posinf=0, neginf=0))


def _measure(name: str, want: Array, got: Array) -> Pair:
    gap, peak = float(np.abs(got - want).max()), float(np.abs(want).max())
    if not math.isfinite(gap):  # Masks put the same infinities in both.
        differ = (want != got) & ~(np.isnan(want) & np.isnan(got))
        gap = float(np.abs(got - want)[differ].max(initial=0.0))
        peak = float(np.abs(want[np.isfinite(want)]).max(initial=0.0))
        if not math.isfinite(gap):
            return Pair(name, math.inf, math.inf, want.size)
    return Pair(name, gap and gap / (peak or gap), gap, int(np.count_nonzero(want)))
