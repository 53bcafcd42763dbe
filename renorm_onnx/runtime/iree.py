"""IREE: importing a model as MLIR, compiling it and running it on the CPU."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter

from renorm_onnx.errors import RunError, extra
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.walk import STANDARD_DOMAINS, all_nodes, opset_of
from renorm_onnx.runtime.session import as_run_error, with_functions
from renorm_onnx.runtime.signature import inputs_of

with extra("mlir"):
    import iree.compiler
    import iree.runtime
    from iree.compiler.extras.onnx_importer import ModelInfo, NodeImporter

__all__ = ["check_lowering", "import_mlir", "open_iree"]

logger = logging.getLogger(__name__)

_OLDEST_OPSET = 17  # IREE lowers many operators only in their later versions.
_CPU_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """IREE logs to the root logger. If that has no handler, Python gives it one that prints."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def import_mlir(model: Model) -> str:
    """`model` as MLIR text in the torch dialect, weights included."""
    logger.info("importing %s into MLIR", model.label)
    with as_run_error(f"IREE cannot import {model.label}"):
        info = ModelInfo(_importable(model))
        module = info.create_module().operation
        NodeImporter.define_function(info.main_graph, module).import_all()
        module.verify()
        return str(module.get_asm(assume_verified=True))


@_root_logger_kept()
def check_lowering(text: str, label: str) -> None:
    """The importer accepts any operator. Raise unless the compiler's front end does too."""
    _compile(text, label, "--compile-to=input")


@_root_logger_kept()
def open_iree(model: Model, threads: int | None) -> Callable[[Mapping[str, Any]], list[Any]]:
    """Compile `model` for this machine; return a function from a feed to the outputs."""
    binary = _compile(import_mlir(model), model.label)
    config = iree.runtime.Config(device=_device(threads))
    context = iree.runtime.SystemContext(config=config)
    context.add_vm_module(iree.runtime.VmModule.copy_buffer(context.instance, binary))
    function = context.modules.module[_entry_point(model.proto.graph)]
    inputs = [entry for entry in inputs_of(model) if entry.default is None]
    names = [entry.name for entry in inputs]

    def execute(feed: Mapping[str, Any]) -> list[Any]:
        if set(feed) != set(names):
            raise ValueError(f"its inputs are {names}, not {list(feed)}")
        sizes: dict[str, int] = {}  # Compiled code takes it on trust that these agree.
        for entry in inputs:
            for dim, size in zip(entry.dims or (), np.shape(feed[entry.name]), strict=False):
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    raise ValueError(f"dimension {dim!r} is given as {sizes[dim]} and as {size}")
        results = function(*(np.asarray(feed[name], order="C") for name in names))
        # Copied, because a view of IREE's buffer must not outlive the device.
        return [r.to_host().copy() for r in (results if isinstance(results, tuple) else [results])]

    return execute


def _device(threads: int | None) -> Any:
    if threads == 1:
        return iree.runtime.get_device("local-sync")
    # A driver reads this process-wide flag when it is made, so the cached one will not do.
    iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads or 0}")
    return iree.runtime._binding.create_hal_driver("local-task").create_default_device()


def _entry_point(graph: onnx.GraphProto) -> str:
    return graph.name if re.fullmatch(r"[A-Za-z]\w*", graph.name, re.ASCII) else "main"


def _importable(model: Model) -> onnx.ModelProto:
    """The importer ignores function bodies and needs a type for every value."""
    proto = copy_of(with_functions(model).proto)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    for node in all_nodes(proto):
        if node.domain not in (*STANDARD_DOMAINS, "com.microsoft"):
            raise ValueError(f"{node.domain}::{node.op_type} has no definition in the model")
    if 0 < opset_of(proto) < _OLDEST_OPSET:
        proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    proto.graph.name = _entry_point(proto.graph)
    return model.with_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True)).to_proto()


def _compile(text: str, label: str, *flags: str) -> bytes:
    logger.info("compiling %s with IREE", label)
    try:
        return bytes(iree.compiler.compile_str(text, extra_args=[*_CPU_FLAGS, *flags]))
    except iree.compiler.CompilerToolError as error:
        first = re.search(r"error: (.{1,300})", str(error))
        cause = first[1] if first else "iree-compile stopped without a diagnosis"
        raise RunError(f"IREE cannot compile {label}: {cause}") from error
