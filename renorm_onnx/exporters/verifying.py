"""Comparing an export with the module that it came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import onnx
import torch

from renorm_onnx.checking import Verification, verify
from renorm_onnx.exporters.example import Call, Example, evaluating, returning_tensors
from renorm_onnx.exporters.layers import STATISTICS, Layer, replacing_normalize
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.nn.layers import BatchRenorm
from renorm_onnx.nn.schedule import Schedule

__all__ = ["verify_export"]

# Normalizing one or two samples by their own statistics yields mostly rounding noise.
_TRAINING_BATCH = 9


def verify_export(
    model: torch.nn.Module, example: Example, layers: Sequence[Layer], exported: Model
) -> Verification:
    adapting = [layer for layer in layers if layer.adapts]

    def compare(candidate: Model, call: Call) -> Verification:
        return verify(model, candidate, call.args, kwargs=call.kwargs)

    with returning_tensors(model):
        if adapting:
            call = _training_batch(example, exported)
            with _training_twins(model, adapting):
                return compare(_only_at(call, _joined(exported, example, adapting)), call)
        verification = compare(exported, example.call)
        if verification or not _squeezes_batch(model, example):
            return verification
        example.notes.append(
            "at a batch of 1 the model drops the batch axis, as squeeze() does; the file keeps it"
        )
        call = example.call.resized(example.batched_inputs, example.batch + 1)
        return compare(_only_at(call, exported), call)


def _squeezes_batch(model: torch.nn.Module, example: Example) -> bool:
    with suppress(Exception), evaluating(model):  # If it fails, the mismatch has another cause.
        outputs = example.call.resized(example.batched_inputs, 1)(model)
        return tuple(tensor.ndim for tensor in outputs) != example.output_ranks
    return False


def _only_at(call: Call, exported: Model) -> Model:
    """`exported` with the shapes of `call` fixed, so that no other batch size is tried."""
    proto = copy_of(exported.proto)
    for value, tensor in zip(proto.graph.input, call.tensors, strict=False):
        element = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, tensor.shape))
    return exported.with_proto(proto)


def _training_batch(example: Example, exported: Model) -> Call:
    """The example, grown to `_TRAINING_BATCH` distinct rows if it has fewer and may have more."""
    inputs, given = exported.proto.graph.input, example.call.tensors
    short = [
        position
        for position, tensor in enumerate(given)
        if tensor.ndim
        and len(tensor) < _TRAINING_BATCH
        and inputs[position].type.tensor_type.shape.dim[0].dim_param
    ]
    call = example.call.resized(short, _TRAINING_BATCH)
    generator = torch.Generator().manual_seed(0)
    for position in short:
        copies = call.tensors[position][len(given[position]) :]
        if copies.is_floating_point():  # Scaled, not shifted: signs and ranges stay valid.
            copies *= torch.rand(copies.shape, generator=generator).to(copies)
    return call


def _joined(exported: Model, example: Example, layers: Sequence[Layer]) -> Model:
    """`exported` with one output for both statistics of a layer.

    A mean can be zero but for rounding, so its error must be judged on the scale of its sigma.
    """
    proto = copy_of(exported.proto)
    graph = proto.graph
    updated = exported.proto.graph.output[len(example.output_names) :]
    del graph.output[len(example.output_names) :]
    for layer, mean, sigma in zip(layers, updated[::2], updated[1::2], strict=True):
        name = layer.qualified("statistics")
        graph.node.append(onnx.helper.make_node("Concat", [mean.name, sigma.name], [name], axis=0))
        graph.output.add(name=name).type.tensor_type.elem_type = mean.type.tensor_type.elem_type
    return exported.with_proto(proto)


@contextmanager
def _training_twins(model: torch.nn.Module, layers: Sequence[Layer]) -> Iterator[None]:
    """In each forward pass, fresh twins of `layers` train; their statistics join the outputs."""
    twins: dict[str, BatchRenorm] = {}

    def start(*_: Any) -> None:
        twins.update((layer.name, _twin(layer)) for layer in layers)

    def normalize(layer: Layer, x: torch.Tensor, mask: None = None) -> torch.Tensor:
        return twins[layer.name].normalize(x)

    def extend(_model: Any, _args: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        joined = (torch.cat([getattr(twin, key) for key in STATISTICS]) for twin in twins.values())
        return (*outputs, *joined)

    with (
        replacing_normalize(layers, normalize),
        model.register_forward_pre_hook(start),
        model.register_forward_hook(extend),
    ):
        yield


def _twin(layer: Layer) -> BatchRenorm:
    settings, std = layer.settings, layer.module.running_std
    twin = BatchRenorm(
        len(std),
        eps=settings["epsilon"],
        momentum=settings["momentum"],
        device=std.device,
        dtype=std.dtype,
        schedule=Schedule.constant(settings["r_max"], settings["d_max"]),
    )
    twin.load_state_dict(layer.values | {"num_batches_tracked": twin.num_batches_tracked})
    return twin
