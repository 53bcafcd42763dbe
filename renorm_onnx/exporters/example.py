"""The example call of a model: its tensors, their names, and which of them carry the batch."""

from __future__ import annotations

import inspect
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from renorm_onnx.checking.pytorch import evaluating
from renorm_onnx.errors import InputError, one_line

__all__ = ["Call", "Example", "evaluating", "returning_tensors", "study"]

_MOST_TRIALS = 32  # Per size of first axis. Enough for every choice among five inputs.


@dataclass(frozen=True)
class Call:
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
        """Follow torch.onnx.export's conventions, and put keywords in forward's order."""
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        parameters = inspect.signature(model.forward).parameters
        last = args[-1] if args else None
        if kwargs is None and isinstance(last, dict) and last.keys() <= parameters.keys():
            args, kwargs = args[:-1], last
        given = dict(kwargs or {})
        return cls(args, {name: given[name] for name in parameters if name in given} | given)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [v for v in pytree.tree_leaves((self.args, self.kwargs)) if torch.is_tensor(v)]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Call:
        new = iter(tensors)
        return Call(
            *pytree.tree_map_only(torch.Tensor, lambda _: next(new), (self.args, self.kwargs))
        )

    def resized(self, batched: Sequence[int], size: int) -> Call:
        """A copy in which the tensors at the `batched` positions are cut or repeated to `size`."""
        return self.with_tensors(
            [
                tensor.detach()[torch.arange(size) % len(tensor)]
                if position in batched
                else tensor.detach().clone()
                for position, tensor in enumerate(self.tensors)
            ]
        )

    def __call__(self, model: torch.nn.Module) -> Any:
        return model(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Example:
    """What to trace. `batched_*` hold the positions of the tensors whose axis 0 is the batch."""

    call: Call
    input_names: list[str]
    output_names: list[str]
    batched_inputs: tuple[int, ...] = ()
    batched_outputs: tuple[int, ...] = ()
    output_ranks: tuple[int, ...] = ()
    batch: int = 0  # A size for the batch that no other axis of the inputs has.
    notes: list[str] = field(default_factory=list)


def study(
    model: torch.nn.Module,
    call: Call,
    *,
    dynamic_batch: bool,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> Example:
    """Run the model to learn its outputs and which inputs can change their batch size."""
    sizes = {size for tensor in call.tensors for size in tensor.shape[1:]}
    sizes |= {len(tensor) for tensor in call.tensors if tensor.ndim}
    batch = next(size for size in itertools.count(2) if size not in sizes)
    found, tried = None, 0
    if dynamic_batch and len(call.tensors) == 1:  # An empty batch tells as much, for no arithmetic.
        found = _find_batch(model, call, tried)
    if dynamic_batch and not (found and all(t.shape[:1] == (0,) for _, t in found[1])):
        found = _find_batch(model, call, tried := batch)
    batched, outputs = found or ((), _run_as_given(model, call))
    if not outputs:
        raise InputError("the model returns no tensor, so there is nothing to export")

    inputs = _choose_names("input", input_names, _argument_names(model, call), taken=())
    defaults = [name or "output" for name, _ in outputs]
    defaults = [f"output_{name}" if name[0].isdigit() else name for name in defaults]
    example = Example(call, inputs, _choose_names("output", output_names, defaults, taken=inputs))
    if dynamic_batch and not found:
        example.notes.append("the model runs at no other batch size, so the batch is fixed")
    following = tuple(i for i, (_, t) in enumerate(outputs) if found and t.shape[:1] == (tried,))
    ranks = tuple(tensor.ndim for _, tensor in outputs)
    return replace(
        example, batched_inputs=batched, batched_outputs=following, output_ranks=ranks, batch=batch
    )


def returning_tensors(model: torch.nn.Module) -> AbstractContextManager[object]:
    """For the length of a block, `model` returns a flat tuple of the tensors in its result."""
    return model.register_forward_hook(
        lambda _model, _args, result: tuple(tensor for _, tensor in _output_tensors(result))
    )


def _output_tensors(value: Any, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """The tensors in a nested value, in order, each named by the keys that lead to it."""
    if torch.is_tensor(value):
        return [(name, value)]
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", itertools.count()), value, strict=False)
    elif is_dataclass(value):
        items = ((entry.name, getattr(value, entry.name)) for entry in fields(value))
    prefix = f"{name}_" if name else ""
    return [pair for key, item in items for pair in _output_tensors(item, f"{prefix}{key}")]


def _run_as_given(model: torch.nn.Module, call: Call) -> list[tuple[str, torch.Tensor]]:
    try:
        with evaluating(model):
            return _output_tensors(call.resized((), 0)(model))  # Copied: forward may write to it.
    except Exception as error:
        shapes = [list(tensor.shape) for tensor in call.tensors]
        raise InputError(
            f"the model fails on example inputs of shapes {shapes}: {one_line(error)}"
        ) from error


def _find_batch(
    model: torch.nn.Module, call: Call, size: int
) -> tuple[tuple[int, ...], list[tuple[str, torch.Tensor]]] | None:
    """The first choice of inputs that runs at `size`, preferring one that an output follows."""
    fallback = None
    for batched in _choices(call.tensors):
        try:
            with evaluating(model), warnings.catch_warnings(action="ignore"):
                outputs = _output_tensors(call.resized(batched, size)(model))
        except Exception:  # Any failure says the same: these are not the batched inputs.
            continue
        if any(tensor.shape[:1] == (size,) for _, tensor in outputs):
            return batched, outputs
        if outputs and not fallback:
            fallback = batched, outputs
    return fallback


def _choices(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, ...]]:
    """Sets of inputs with equal first axes, large sets first. Vectors are the least likely."""
    groups: dict[int, list[int]] = {}
    for position, tensor in sorted(enumerate(tensors), key=lambda pair: pair[1].ndim < 2):
        if tensor.ndim and len(tensor):
            groups.setdefault(len(tensor), []).append(position)
    for group in groups.values():
        by_size = (itertools.combinations(group, n) for n in range(len(group), 0, -1))
        yield from itertools.islice(itertools.chain.from_iterable(by_size), _MOST_TRIALS)


def _argument_names(model: torch.nn.Module, call: Call) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named += [f"input_{position}" for position in range(len(named), len(call.args))]
    return [
        re.sub(r"\W+", "_", name + pytree.keystr(path)).removesuffix("_") if path else name
        for name, value in (*zip(named, call.args, strict=False), *call.kwargs.items())
        for path, leaf in pytree.tree_leaves_with_path(value)
        if torch.is_tensor(leaf)
    ]


def _choose_names(
    kind: str, given: Sequence[str] | None, defaults: list[str], taken: Sequence[str]
) -> list[str]:
    """The user's names, then the defaults for the tensors that are left."""
    names = [given] if isinstance(given, str) else list(given or ())
    if len(names) > len(defaults):
        raise InputError(f"{len(names)} {kind} names given, but the model has {len(defaults)}")
    if len({*names, *taken}) < len(names) + len(taken):
        raise InputError(f"the {kind} names {names} repeat a name")
    for name in defaults[len(names) :]:
        while name in names or name in taken:
            name = f"{name}_{kind}"
        names.append(name)
    return names
