"""The inputs that a comparison runs on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from renorm_onnx.checking.measure import arrays_in
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.runtime.inputs import Feed, Shapes, generate_inputs
from renorm_onnx.runtime.signature import inputs_of, is_float

__all__ = [
    "Trial",
    "common_signature",
    "feed_bytes",
    "generated_trials",
    "given_trials",
    "nudged",
    "tamed",
]

_BATCHES = (1, 2, 3, 5)
_CHEAP_FEED, _CHEAP_MODEL = 1 << 16, 1 << 26  # Bytes. Beyond either, two runs have to do.


@dataclass(frozen=True)
class Trial:
    label: str
    feed: Feed
    made_up: bool = True  # Then it is no fault if the reference cannot run on it.


def feed_bytes(feed: Feed) -> int:
    return sum(array.nbytes for array in arrays_in(list(feed.values())))


def common_signature(reference: Model, candidate: Model) -> tuple[Model, list[str]]:
    """The reference, with each dimension fixed that the candidate fixes, and notes on those."""
    theirs = {entry.name: entry.dims for entry in inputs_of(candidate) if entry.kind == "tensor"}
    fixed = [
        (entry.name, axis, size)
        for entry in inputs_of(reference)
        if entry.dims and len(entry.dims) == len(theirs.get(entry.name) or ())
        for axis, size in enumerate(theirs[entry.name] or ())
        if isinstance(size, int) and not isinstance(entry.dims[axis], int)
    ]
    if not fixed:
        return reference, []
    proto = copy_of(reference.proto)
    values: dict[str, onnx.ValueInfoProto] = {value.name: value for value in proto.graph.input}
    for name, axis, size in fixed:
        values[name].type.tensor_type.shape.dim[axis].dim_value = size
    notes = [f"only the candidate fixes axis {axis} of {name!r}, at {n}" for name, axis, n in fixed]
    return reference.with_proto(proto), notes


def given_trials(model: Model, feed: Feed) -> list[Trial]:
    """The user's inputs, and their rows at another batch size."""
    size = _batch_size(model, feed)
    if not size:
        return [Trial("the given inputs", feed, made_up=False)]
    other = 2 if size == 1 else 1
    return [
        Trial(f"the given inputs, batch {size}", feed, made_up=False),
        Trial(f"rows of the given inputs, batch {other}", _rebatched(model, feed, other)),
    ]


def generated_trials(
    model: Model, shapes: Shapes | None, overridable: set[str], seed: int
) -> list[Trial]:
    first = generate_inputs(model, shapes=shapes, seed=4 * seed)
    size = _batch_size(model, first)
    batches = [size, *(batch for batch in _BATCHES if batch != size)] if size else [1] * 4
    flags = sum(getattr(v, "dtype", None) == np.bool_ and v.size == 1 for v in first.values())
    cheap = feed_bytes(first) <= _CHEAP_FEED and model.nbytes <= _CHEAP_MODEL
    trials = []
    for index, batch in enumerate(batches[: 4 if cheap or flags > 1 else 2]):
        feed = first
        if index:
            feed = generate_inputs(model, shapes=shapes, batch=batch, seed=4 * seed + index)
            if size and _batch_size(model, feed) != batch:  # `shapes` has set it.
                feed = _rebatched(model, feed, batch)
        if index % 2:
            feed |= _overrides(model, overridable, np.random.default_rng([seed, index]))
        label = f"batch {batch}" if size else f"draw {index + 1}"
        trials.append(Trial(f"generated inputs, {label}", feed))
    return trials


def tamed(feed: Feed) -> Feed:
    """The feed with floats between 0.1 and 0.9 and integers at 1: safe under Log, Sqrt and Div."""

    def tame(value: object) -> object:
        if not isinstance(value, np.ndarray):
            return value
        if is_float(value.dtype):
            return np.asarray(0.5 + 0.4 * np.tanh(value.astype(np.float32))).astype(value.dtype)
        return np.ones_like(value) if value.dtype.kind in "iu" else value

    return {name: tame(value) for name, value in feed.items()}


def nudged(feed: Feed) -> Feed:
    """The feed with each float moved up or down by its last bit."""
    rng = np.random.default_rng(0)

    def nudge(value: object) -> object:
        if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
            return value
        return np.asarray(
            np.nextafter(value, value * rng.choice([0, 2], value.shape).astype(value.dtype))
        )

    return {name: nudge(value) for name, value in feed.items()}


def _batched(model: Model, feed: Feed) -> list[str]:
    """The inputs whose free first axis is as long as the first such input's."""
    names = [e.name for e in inputs_of(model) if e.has_batch and feed.get(e.name) is not None]
    return [name for name in names if len(feed[name]) == len(feed[names[0]])]


def _batch_size(model: Model, feed: Feed) -> int:
    return next((len(feed[name]) for name in _batched(model, feed)), 0)


def _rebatched(model: Model, feed: Feed, batch: int) -> Feed:
    rows = np.arange(batch)
    return feed | {name: feed[name].take(rows, 0, mode="wrap") for name in _batched(model, feed)}


def _overrides(model: Model, names: set[str], rng: np.random.Generator) -> Feed:
    """Other values for overridable initializers, in case the candidate has built them in."""
    feed, room = {}, _CHEAP_MODEL
    for entry in inputs_of(model):
        if entry.default is not None and entry.name in names and is_float(entry.dtype):
            room -= model.storage(entry.default).nbytes
            if room < 0:
                break
            values = model.array(entry.default)
            changed = values.astype(np.float64) * rng.uniform(0.8, 0.95, values.shape)
            feed[entry.name] = np.asarray(changed).astype(entry.dtype)
    return feed
