"""onnxruntime sessions that can run our operators."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

from onnx import TensorProto, helper

from renorm_onnx.errors import InputError, RunError, runtime_import
from renorm_onnx.graph.loading import Source, load
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.saving import as_file
from renorm_onnx.graph.storage import FileSlice
from renorm_onnx.op.function import attach_functions, missing_functions
from renorm_onnx.runtime.limits import as_run_error, stoppably

with runtime_import():
    import onnxruntime as ort

__all__ = ["CPU", "KernelChoice", "brief_session", "load_session", "run_session", "with_functions"]

KernelChoice = Literal["function", "reference"]
CPU = "CPUExecutionProvider"

_IN_MEMORY_BYTES = 1 << 26
_FATAL_ONLY = 4  # onnxruntime logs each error that it also raises.


def load_session(
    source: Source,
    *,
    kernel: KernelChoice = "function",
    optimize: bool = True,
    provider: str = CPU,
    threads: int | None = None,
) -> ort.InferenceSession:
    """Open a model in onnxruntime.

    Args:
        source: A path, a ModelProto or a graphsurgeon Graph.
        kernel: What runs our operators: the model's ONNX `"function"`, which is attached if the
            file lacks it, or the NumPy `"reference"` kernel (the `kernel` extra).
        optimize: Whether onnxruntime may rewrite the graph, and on CUDA round to TF32, as it
            does by default.
        provider: The execution provider. Nodes that it cannot run go to the CPU.
        threads: Threads per operator; by default, one per core.
    """
    if kernel not in ("function", "reference"):
        raise InputError(f"kernel must be 'function' or 'reference', not {kernel!r}")
    if provider not in (available := ort.get_available_providers()):
        raise InputError(
            f"this onnxruntime has no provider {provider!r}; it has {', '.join(available)}"
        )
    if threads is not None and threads < 1:
        raise InputError(f"threads must be 1 or more, not {threads}")
    model = load(source)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    exact = {"use_tf32": "0"} if provider == "CUDAExecutionProvider" and not optimize else {}

    with as_run_error(f"onnxruntime cannot load {model.label}"):
        if kernel == "reference":
            from renorm_onnx.runtime.kernel import KernelSession, library_path, prepare

            options.register_custom_ops_library(library_path())
            model, session_type = prepare(model), KernelSession
        else:
            model, session_type = with_functions(model), ort.InferenceSession
        with _openable(model) as content:
            session = session_type(content, options, [provider], [exact], enable_fallback=False)
    if provider not in session.get_providers():  # Else the CPU would stand in without a word.
        raise RunError(f"onnxruntime could not start {provider}; check its drivers and libraries")
    return session


def brief_session(model: Model) -> tuple[ort.InferenceSession, dict[str, Any]]:
    """A CPU session for a few runs, with the optimizer off, and the weights to add to each feed.

    Loading would cost more than running, so onnxruntime copies and packs no weights: it maps those
    that are in data files, and takes the others as inputs.
    """
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # It pays off only from the second run at one size on.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with as_run_error(f"onnxruntime cannot load {model.label}"):
        proto = copy_of(with_functions(model).proto)
        weights = _weights_as_inputs(model, proto)
        stubs = model.stubs(proto)
        folders = {storage.path.parent for _, storage in stubs if isinstance(storage, FileSlice)}
        folder = os.path.commonpath(folders) if folders else ""
        if folders:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, folder)
        for stub, storage in stubs:
            if isinstance(storage, FileSlice):
                stub.external_data[0].value = str(storage.path.relative_to(folder))
                stub.external_data.add(key="offset", value=str(storage.offset))
                stub.external_data.add(key="length", value=str(storage.nbytes))
            else:
                storage.fill(stub)
        content = proto.SerializeToString()
        return ort.InferenceSession(content, options, [CPU], enable_fallback=False), weights


def _weights_as_inputs(model: Model, proto: Any) -> dict[str, Any]:
    graph, weights = proto.graph, {}
    declared = {value.name for value in graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        large, name = tensor.data_location == TensorProto.EXTERNAL, tensor.name
        in_numpy = tensor.data_type < TensorProto.COMPLEX64
        if large and in_numpy and not isinstance(storage := model.storage(tensor), FileSlice):
            weights[name] = storage.array()
            if name not in declared:
                graph.input.append(
                    helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]
    return weights


def run_session(
    session: ort.InferenceSession, feed: Mapping[str, Any], seconds: float | None
) -> list[Any]:
    """`session.run`, but Ctrl-C stops it, and so does the passing of `seconds`."""
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY

    def stop() -> None:
        options.terminate = True

    return stoppably(lambda: session.run(None, dict(feed), options), stop, seconds)


def _openable(model: Model) -> AbstractContextManager[Path | bytes]:
    """Bytes where they are cheap: `set_providers` loads again, when a temporary file is gone."""
    if model.path is None and model.nbytes <= _IN_MEMORY_BYTES:
        return nullcontext(model.to_proto().SerializeToString())
    return as_file(model)


def with_functions(model: Model) -> Model:
    """`model`, with a body for each of our operators that it calls."""
    if not missing_functions(model.proto):
        return model
    proto = copy_of(model.proto)
    attach_functions(proto)
    return model.with_proto(proto)
