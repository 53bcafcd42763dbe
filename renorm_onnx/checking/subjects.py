"""Running one side of a comparison and sampling its inner tensors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from renorm_onnx.checking.brief import open_briefly
from renorm_onnx.checking.flow import Flow, is_random
from renorm_onnx.checking.measure import Array, widened
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.walk import all_nodes
from renorm_onnx.runtime.inputs import Feed
from renorm_onnx.runtime.runner import Runner, open_runner
from renorm_onnx.runtime.session import CPU
from renorm_onnx.runtime.signature import inputs_of, is_float

__all__ = ["OnnxSubject", "Run", "Sample", "Subject", "Trace", "stride_for"]

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 8192


class Sample(NamedTuple):
    """Evenly spaced values of a tensor."""

    shape: tuple[int, ...]
    values: Array


def stride_for(size: int) -> int:
    return size // SAMPLE_SIZE | 1  # Odd, to fall on every channel of a channels-last tensor.


@dataclass
class Trace:
    """One run: the outputs by name, and samples of inner float tensors in execution order."""

    outputs: dict[str, Any]
    inner: dict[str, Sample] = field(default_factory=dict)


Run = Callable[[Feed], Trace]


class Subject(Protocol):
    label: str
    owners: dict[str, str]  # The PyTorch module with weights that made each inner tensor.

    def running(self, taps: Collection[str] | None) -> AbstractContextManager[Run]:
        """Load the model for the length of a block. With `taps`, sample inner tensors too."""


class OnnxSubject:
    def __init__(self, model: Model, runtime: str = "onnxruntime", provider: str = CPU) -> None:
        self.model, self.runtime, self.provider = model, runtime, provider
        self.label = model.label
        self.flow = Flow(model)
        self.inputs = inputs_of(model)
        self.owners: dict[str, str] = {}
        if (runtime, provider) == ("onnxruntime", CPU) and _has_foreign_types(model.proto.graph):
            self.runtime = "reference"

    def on_cpu(self) -> OnnxSubject:
        """The same model where loading an edited copy is quick."""
        twin = copy(self)
        twin.runtime, twin.provider = self.runtime.replace("iree", "onnxruntime"), CPU
        return twin

    @contextmanager
    def running(self, taps: Collection[str] | None) -> Iterator[Run]:
        logger.info("running %s", self.label)
        runners = [self.open(taps or ())]

        def run(feed: Feed) -> Trace:
            values = runners[0](self.fitted(feed))
            inner = {name: _sample(values[name]) for name in taps or ()}
            return Trace(
                {name: values[name] for name in self.flow.outputs},
                {name: sample for name, sample in inner.items() if sample is not None},
            )

        try:
            yield run
        finally:
            runners.clear()  # Frees the weights before the other side loads its own.

    def fitted(self, feed: Feed) -> Feed:
        """The part of a feed that this model takes, in its own float types."""
        return {e.name: _as_type(feed[e.name], e.dtype) for e in self.inputs if e.name in feed}

    def open(self, taps: Collection[str], proto: onnx.ModelProto | None = None) -> Runner:
        """Load the model, or an edited skeleton of it, with `taps` as further outputs."""
        model = self.model
        if proto is not None or taps or any(map(is_random, all_nodes(model.proto))):
            proto = copy_of(proto or model.proto)
            outputs = set(self.flow.outputs)
            proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in taps if n not in outputs)
            _seed(proto)
            model = model.with_proto(proto)
        if (self.runtime, self.provider) == ("onnxruntime", CPU):
            return open_briefly(model)
        return open_runner(model, runtime=self.runtime, provider=self.provider, optimize=False)


def _has_foreign_types(graph: onnx.GraphProto) -> bool:
    """Whether inputs or outputs have a type that onnxruntime cannot exchange with NumPy."""
    types = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    return any(element_type >= onnx.TensorProto.BFLOAT16 for element_type in types)


def _seed(proto: onnx.ModelProto) -> None:
    """Make both models draw the same random numbers."""
    for node in filter(is_random, all_nodes(proto)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = 1 if node.op_type == "Dropout" else 1.0
            node.attribute.append(onnx.helper.make_attribute("seed", seed))


def _as_type(value: Any, dtype: np.dtype[Any]) -> Any:
    floats = isinstance(value, np.ndarray) and is_float(value.dtype) and is_float(dtype)
    return value.astype(dtype, copy=False) if floats else value


def _sample(value: Any) -> Sample | None:
    if not (isinstance(value, np.ndarray) and value.size and is_float(value.dtype)):
        return None
    return Sample(value.shape, widened(value.reshape(-1)[:: stride_for(value.size)].copy()))
