"""Excusing outputs that differ only because rounding flipped a tie.

The candidate runs again with the inputs of its ArgMax, TopK, comparisons and roundings jittered
by the tolerance. What that jitter changes was never decided by the model, so it may differ.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from renorm_onnx.checking.measure import Array, widened
from renorm_onnx.checking.subjects import OnnxSubject
from renorm_onnx.graph.model import copy_of
from renorm_onnx.runtime.inputs import Feed
from renorm_onnx.runtime.signature import is_float

__all__ = ["settle_ties"]

_DRAWS = 8  # Each is run with both signs.


def settle_ties(
    candidate: OnnxSubject,
    failed: list[str],
    feeds: list[Feed],
    expected: list[dict[str, Any]],
    actual: list[dict[str, Any]],
    tolerance: float,
) -> list[dict[str, Any]] | None:
    """`actual` with the reference's value wherever a tie decides; None if nothing can tie."""
    flow = candidate.flow
    deciders = flow.deciders()
    if flow.downstream(deciders).isdisjoint(failed):
        return None
    reads = dict.fromkeys(n for node in deciders.values() for n in node.input if n in flow.producer)
    runner = candidate.open(reads)
    scores = [runner(candidate.fitted(feed)) for feed in feeds]
    del runner
    types = {n: scores[0][n].dtype for n in reads if any(_is_rounded(s[n]) for s in scores)}
    if not types:
        return None
    runner = candidate.open((), _with_jitter_inputs(candidate.model.proto, types, set(deciders)))
    settled = [dict(outputs) for outputs in actual]
    for feed, score, want, got, result in zip(
        feeds, scores, expected, actual, settled, strict=True
    ):
        tensors = [n for n in failed if all(isinstance(o.get(n), np.ndarray) for o in (want, got))]
        ties = {name: _Ties(want[name], got[name], tolerance) for name in tensors}
        for jitter in _jitters({name: score[name] for name in types}, tolerance):
            open_names = [name for name in tensors if not np.array_equal(result[name], want[name])]
            if not open_names:
                break
            moved = runner(candidate.fitted(feed) | jitter)
            for name in open_names:
                result[name] = ties[name].settle(moved[name])
    return settled


def _is_rounded(value: Any) -> bool:
    """Whole numbers, such as sizes and masks, carry no rounding error."""
    if not (isinstance(value, np.ndarray) and is_float(value.dtype)):
        return False
    return bool((np.round(widened(value)) != widened(value)).any())


def _with_jitter_inputs(
    skeleton: onnx.ModelProto, types: Mapping[str, np.dtype[Any]], decided: set[str]
) -> onnx.ModelProto:
    proto = copy_of(skeleton)
    del proto.graph.node[:]
    for node in skeleton.graph.node:
        copy = proto.graph.node.add()
        copy.CopyFrom(node)
        if not decided.isdisjoint(node.output):
            copy.input[:] = [f"{name}/jittered" if name in types else name for name in node.input]
        for name in types.keys() & set(node.output):
            element_type = onnx.helper.np_dtype_to_tensor_dtype(types[name])
            jitter = onnx.helper.make_tensor_value_info(f"{name}/jitter", element_type, None)
            proto.graph.input.append(jitter)
            proto.graph.node.add(
                op_type="Add", input=[name, jitter.name], output=[jitter.name + "ed"]
            )
    return proto


def _jitters(scores: Mapping[str, Array], tolerance: float) -> Iterator[Feed]:
    rng = np.random.default_rng(0)
    for _ in range(_DRAWS):
        noise = {}
        for name, score in scores.items():
            values = np.nan_to_num(widened(score), posinf=0, neginf=0)
            reach = tolerance * np.abs(values).max(initial=0.0)
            noise[name] = rng.uniform(-reach, reach, score.shape) * (values != 0)
        for sign in (1, -1):
            yield {f"{n}/jitter": np.asarray(sign * v, scores[n].dtype) for n, v in noise.items()}


class _Ties:
    """An element is excused once the jitter gives it the reference's value.

    A tie among many could take long to do so. An element that has taken three values counts as one.
    """

    def __init__(self, want: Array, got: Array, tolerance: float) -> None:
        self._want, self._got, self._tolerance = want, got, tolerance
        self._second = self._result = got

    def settle(self, moved: Array) -> Array:
        want, got = self._want, self._got
        if not want.shape == got.shape == moved.shape:  # A tie can decide how many boxes survive.
            if moved.shape == want.shape != self._result.shape:
                self._result = moved
            return self._result
        third = (moved != got) & (self._second != got) & (moved != self._second)
        self._second = np.where(self._second == got, moved, self._second)
        if is_float(want.dtype):
            wide = widened(want)
            reach = self._tolerance * np.abs(wide[np.isfinite(wide)]).max(initial=0.0)
            with np.errstate(invalid="ignore"):
                gap, movement = np.abs(wide - got), np.abs(widened(moved) - got)
                excused = (third | (np.abs(wide - moved) <= reach)) & (gap <= 2 * movement)
        else:
            excused = (moved == want) | third
        self._result = np.where(excused, want, self._result).astype(got.dtype)
        return self._result
