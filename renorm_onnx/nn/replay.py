"""Do a stateful step once, however often activation checkpointing runs it again.

PyTorch does not tell a module that it is being recomputed, nor which call is being repeated.
The Python stack does. Each checkpointed region has one object that is in reach during both
passes: the context of its autograd.Function (reentrant checkpoints, PyTorch's or not), or
the frame record of a non-reentrant one. The first pass writes its results on a tape that lives
as long as that object, and each recomputation reads them back in order.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.utils.checkpoint  # noqa: F401  # `checkpoint_in` looks for its frames.
from torch.autograd.function import BackwardCFunction

from renorm_onnx import torch_internals
from renorm_onnx.errors import InputError

__all__ = ["once"]

T = TypeVar("T")


@dataclass
class _Tape:
    results: defaultdict[Hashable, list[Any]] = field(default_factory=lambda: defaultdict(list))
    positions: Counter[Hashable] = field(default_factory=Counter)
    reading: object = None  # Which recomputation the positions belong to.

    def read(self, key: Hashable, recomputation: object) -> Any:
        if recomputation != self.reading:
            self.reading, self.positions = recomputation, Counter()
        if self.positions[key] == len(self.results[key]):
            raise _no_first_pass()
        self.positions[key] += 1
        return self.results[key][self.positions[key] - 1]


_tapes: WeakKeyDictionary[Any, _Tape] = WeakKeyDictionary()


def once(key: Hashable, step: Callable[..., T], *arguments: object) -> T:
    """Call `step`, or in a recomputation return what the matching call with this key did."""
    if torch_internals.is_ordinary_forward():
        return step(*arguments)
    recording, replaying, recomputation = _regions()
    if replaying is not None:
        result = _tape(replaying).read(key, recomputation)
    elif torch_internals.backward_id(needed=False) != -1:
        raise _no_first_pass()
    else:
        result = step(*arguments)
    for region in recording:
        _tape(region).results[key].append(result)
    return result


def __getattr__(name: str) -> bool:
    """`replay.in_checkpoint`: whether an activation checkpoint is running the caller.

    It is an attribute of the module because torch.compile reads those again before each call,
    and keeps one graph for each answer. A function would be traced once.
    """
    if name != "in_checkpoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if torch_internals.is_ordinary_forward():
        return False
    recording, replaying, _ = _regions()
    return bool(recording) or replaying is not None


def _tape(region: object) -> _Tape:
    if region not in _tapes:
        _tapes[region] = _Tape()
    return _tapes[region]


def _regions() -> tuple[set[object], object, object]:
    """The regions in their first pass, then the recomputed region around them and its run's id."""
    # The composable checkpoint API leaves nothing on the stack, only its hook.
    recording = torch_internals.checkpoint_frames()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        name = code.co_name
        if name in ("forward", "backward"):
            if code.co_argcount and (first := code.co_varnames[0]) != "self":
                context = frame.f_locals.get(first)
                if isinstance(context, BackwardCFunction):
                    if name == "backward":
                        return recording, context, torch_internals.backward_id(needed=True)
                    recording.add(context)
        elif found := torch_internals.checkpoint_in(frame):
            region, recomputation = found
            if recomputation is not None:
                return recording - {region}, region, recomputation
            recording.add(region)
        frame = frame.f_back
    return recording, None, None


def _no_first_pass() -> InputError:
    return InputError(
        "a BatchRenorm layer ran in training mode during the backward pass, with no matching call "
        "in the forward pass to take r and d from. Keep checkpointed layers in one mode until "
        "backward() returns"
    )
