"""An onnxruntime session for a few runs, where loading costs more than running."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnx import TensorProto

from renorm_onnx.errors import runtime_import
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.storage import FileSlice
from renorm_onnx.runtime.runner import Runner
from renorm_onnx.runtime.session import CPU, as_run_error, with_functions

with runtime_import():
    import onnxruntime as ort

__all__ = ["open_briefly"]


def open_briefly(model: Model) -> Runner:
    """Like `open_runner` with the optimizer off, but the weights are neither written nor packed.

    onnxruntime maps those that are in data files, and takes the others as arrays.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with as_run_error(f"onnxruntime cannot load {model.label}"):
        content, arrays = _hand_over(with_functions(model), options)
        session = ort.InferenceSession(content, options, [CPU], enable_fallback=False)
    names = [output.name for output in model.proto.graph.output]

    def run(feed: Any, _in_use: object = arrays) -> dict[str, Any]:
        with as_run_error(f"onnxruntime cannot run {model.label}"):
            return dict(zip(names, session.run(None, dict(feed)), strict=True))

    return run


def _hand_over(model: Model, options: ort.SessionOptions) -> tuple[bytes, dict[str, ort.OrtValue]]:
    """The serialized skeleton, and the arrays that `options` now refers to."""
    proto = copy_of(model.proto)
    folder = Path(os.path.commonpath([path.parent for path in model.data_files] or [Path()]))
    if model.data_files:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    arrays = {}
    # onnxruntime drops the initializers that nothing reads, then refuses values for them.
    read = {name for node in proto.graph.node for name in node.input}
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in read):
        if (
            tensor.data_location == TensorProto.EXTERNAL
            and tensor.data_type < TensorProto.COMPLEX64
        ):
            storage = model.storage(tensor)
            if not isinstance(storage, FileSlice):
                arrays[tensor.name] = ort.OrtValue.ortvalue_from_numpy(storage.array())
    handed = [tensor for tensor in proto.graph.initializer if tensor.name in arrays]
    identities = set(map(id, handed))  # A subgraph may have a tensor of the same name.
    for stub, storage in model.stubs(proto):
        if isinstance(storage, FileSlice):
            stub.external_data[0].value = str(storage.path.relative_to(folder))
            stub.external_data.add(key="offset", value=str(storage.offset))
            stub.external_data.add(key="length", value=str(storage.nbytes))
        elif id(stub) not in identities:
            storage.fill(stub)
    if arrays:
        options.add_external_initializers(list(arrays), list(arrays.values()))
    return proto.SerializeToString(), arrays
