"""A PyTorch module as the reference. Only this file of the package imports torch."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from renorm_onnx.checking.subjects import Run, Sample, Trace, stride_for
from renorm_onnx.errors import InputError, RunError, one_line
from renorm_onnx.graph.model import Model
from renorm_onnx.runtime.inputs import Feed, as_array, read_inputs
from renorm_onnx.runtime.signature import Input, inputs_of, is_float

__all__ = ["ModuleSubject", "evaluating"]

logger = logging.getLogger(__name__)


class ModuleSubject:
    """Calls `module` with the values of a feed for `export`, the ONNX model made from it."""

    def __init__(
        self, module: torch.nn.Module, export: Model, inputs: Any, kwargs: Mapping[str, Any] | None
    ) -> None:
        self.module: torch.nn.Module = getattr(module, "_orig_mod", module)  # torch.compile's
        self.label = f"the {type(self.module).__name__} module"
        self._inputs = [entry for entry in inputs_of(export) if entry.required]
        self._parameters = _parameter_names(self.module)
        state = [*self.module.parameters(), *self.module.buffers()]
        self._like = next((t for t in state if t.is_floating_point()), None)
        self.float_types = {
            _type_name(t) for t in self.module.parameters() if t.is_floating_point()
        }
        self.owners: dict[str, str] = {}  # The module with weights that made each sample.

        self.feed: Feed | None = None
        keywords = dict(kwargs or {})
        if isinstance(inputs, Mapping) and set(inputs) <= set(self._parameters):
            inputs, keywords = (), {**inputs, **keywords}
        if isinstance(inputs, str | os.PathLike | Mapping):
            self.feed, inputs = read_inputs(export, inputs), None
        if inputs is None and not any(map(torch.is_tensor, pytree.tree_leaves(keywords))):
            self._arrange(*self._placeholders(keywords))
        else:
            args = inputs if isinstance(inputs, tuple | list) else (inputs,)
            self._arrange(() if inputs is None else tuple(args), keywords)
            given = {name: self._leaves[index] for name, index in self._slots.items()}
            self.feed = read_inputs(export, given)

    def _placeholders(self, keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments that stand for the export's inputs, where the caller gave no tensors."""
        arrays = {
            entry.name: np.broadcast_to(
                np.zeros((), entry.dtype),
                [d if isinstance(d, int) else 1 for d in entry.dims or ()],
            )
            for entry in self._inputs
        }
        if set(arrays) <= set(self._parameters):
            return (), {**arrays, **keywords}
        return tuple(arrays.values()), keywords

    def _arrange(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Find the argument behind each input of the export: by name, else by order."""
        position = {name: index for index, name in enumerate(self._parameters)}
        keywords = dict(sorted(keywords.items(), key=lambda i: position.get(i[0], len(position))))
        self._leaves, self._structure = pytree.tree_flatten((args, keywords))
        parameters = [*(self._parameters + [""] * len(args))[: len(args)], *keywords]
        owners = [
            name if pytree.tree_is_leaf(value) else ""
            for name, value in zip(parameters, [*args, *keywords.values()], strict=True)
            for _ in pytree.tree_leaves(value)
        ]
        tensors = [i for i, leaf in enumerate(self._leaves) if hasattr(leaf, "shape")]
        names = [entry.name for entry in self._inputs]
        # TorchScript calls an input `x.1` when the name is taken inside the graph.
        stems = {name: name.removesuffix(".1") for name in names}
        self._slots = {name: owners.index(stem) for name, stem in stems.items() if stem in owners}
        if len(tensors) == len(names) and not (keywords and self._slots):
            in_order = zip(self._inputs, tensors, strict=True)
            if all(_fits(entry, self._leaves[index]) for entry, index in in_order):
                self._slots = dict(zip(names, tensors, strict=True))
        # Traced numbers become inputs too, and TorchScript drops the inputs that go unused.
        numbers = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, int | float)]
        free = iter(sorted({*tensors, *numbers} - set(self._slots.values())))
        for entry in self._inputs:
            if entry.name not in self._slots:
                index = next((i for i in free if _fits(entry, self._leaves[i])), None)
                if index is None:
                    raise InputError(
                        f"the inputs: none fits {entry.name!r}, which the ONNX model takes as "
                        f"{entry.dtype.name} of shape {list(entry.dims or ())}"
                    )
                self._slots[entry.name] = index

    @contextmanager
    def running(self, taps: Collection[str] | None) -> Iterator[Run]:
        logger.info("running %s", self.label)
        recorder = _Recorder(self.owners)
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.module))
            for name, module in self.module.named_modules() if taps is not None else ():
                if not isinstance(module, torch.jit.ScriptModule):  # Those refuse hooks.
                    before = partial(recorder.entered, name or type(module).__name__)
                    after = partial(recorder.left, name or type(module).__name__)
                    stack.enter_context(module.register_forward_pre_hook(before))
                    stack.enter_context(module.register_forward_hook(after))
            yield partial(self._run, recorder)

    def _run(self, recorder: _Recorder, feed: Feed) -> Trace:
        leaves = list(self._leaves)
        for name, index in self._slots.items():
            leaves[index] = self._argument(feed[name], leaves[index])
        copies = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        args, keywords = pytree.tree_unflatten(copies, self._structure)
        samples = recorder.restart()
        try:
            result = self.module(*args, **keywords)
        except Exception as error:  # The user's code may raise anything.
            raise RunError(f"{self.label} fails on the inputs: {one_line(error)}") from error
        return Trace({str(i): as_array(leaf) for i, leaf in enumerate(_results(result))}, samples)

    def _argument(self, array: np.ndarray[Any, Any], example: Any) -> Any:
        if not hasattr(example, "shape"):
            return example
        floating = is_float(array.dtype)
        tensor = torch.tensor(
            array.astype(np.float32) if floating and array.itemsize < 4 else array
        )
        if torch.is_tensor(example):
            return tensor.to(example)
        if self._like is None:
            return tensor
        return tensor.to(self._like) if floating else tensor.to(self._like.device)


class _Recorder:
    """Samples what goes into and out of each submodule, before in-place operations change it."""

    def __init__(self, owners: dict[str, str]) -> None:
        self._owners = owners
        self.restart()

    def restart(self) -> dict[str, Sample]:
        self._samples: dict[str, Sample] = {}
        self._calls: Counter[str] = Counter()
        self._active: list[str] = []
        return self._samples

    def entered(self, name: str, module: torch.nn.Module, args: Any) -> None:
        self._record(f"the input of {name}", args)
        if module._parameters or module._buffers:
            self._active.append(name)

    def left(self, name: str, _module: torch.nn.Module, _args: Any, result: Any) -> None:
        self._record(name, result)
        if self._active[-1:] == [name]:
            self._active.pop()

    def _record(self, name: str, values: Any) -> None:
        for tensor in pytree.tree_leaves(values):
            dense = torch.is_tensor(tensor) and not (tensor.is_nested or tensor.is_sparse)
            if not (dense and tensor.is_floating_point() and tensor.numel()):
                continue
            thinned = tensor.reshape(-1)[:: stride_for(tensor.numel())]
            wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
            sample = Sample(tuple(tensor.shape), thinned.to("cpu", wide, copy=True).numpy())
            self._calls[name] += 1
            key = name if self._calls[name] == 1 else f"{name} ({self._calls[name]})"
            self._samples[key] = sample
            if self._active:
                self._owners[key] = self._active[-1]


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Eval mode for the length of a block. Modes, buffers and the random state come back."""
    modes = [(part, part.training) for part in module.modules()]
    buffers = [
        (part, name, buffer, buffer.detach().clone())
        for part, _ in modes
        for name, buffer in part.named_buffers(recurse=False)
        if not torch.nn.parameter.is_lazy(buffer)
    ]
    switch = any(mode for _, mode in modes) and not isinstance(module, torch.fx.GraphModule)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            if switch:
                module.eval()
            for part, _ in modes:
                part.training = False
            yield
        finally:
            if switch:
                module.train(modes[0][1])  # An override may have more to undo than the flag.
            for part, mode in modes:
                part.training = mode
            for part, name, buffer, values in buffers:
                part._buffers[name] = buffer
                if not buffer.is_meta and not torch.equal(buffer, values):
                    buffer.data = values


def _parameter_names(module: torch.nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # A traced module has no signature.
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _fits(entry: Input, leaf: Any) -> bool:
    array = as_array(leaf)
    try:
        entry.check_shape(array.shape, "")
    except InputError:
        return False
    return is_float(array.dtype) == is_float(entry.dtype)


def _results(value: Any) -> list[Any]:
    """Tensors and numbers, in the order in which the exporters list them."""
    found = []
    for leaf in pytree.tree_leaves(value):
        if torch.is_tensor(leaf) or isinstance(leaf, int | float):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += _results(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf):
            found += _results([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found
