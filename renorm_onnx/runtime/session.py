"""onnxruntime sessions that can run our operators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Literal

from renorm_onnx.errors import InputError, RenormError, RunError, one_line, runtime_import
from renorm_onnx.graph.loading import Source, load
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.saving import as_file
from renorm_onnx.op.function import attach_functions, missing_functions

with runtime_import():
    import onnxruntime as ort

__all__ = ["CPU", "Kernel", "as_run_error", "load_session", "with_functions"]

Kernel = Literal["function", "reference"]
CPU = "CPUExecutionProvider"

_IN_MEMORY_BYTES = 1 << 26
_FATAL_ONLY = 4  # onnxruntime logs each error that it also raises.


def load_session(
    source: Source,
    *,
    kernel: Kernel = "function",
    optimize: bool = True,
    provider: str = CPU,
    threads: int | None = None,
) -> ort.InferenceSession:
    """Open a model in onnxruntime.

    Args:
        source: A path, a ModelProto or a graphsurgeon Graph.
        kernel: What runs our operators: the model's ONNX `"function"`, which is attached if the
            file lacks it, or the NumPy `"reference"` kernel (the `kernel` extra).
        optimize: Whether onnxruntime may rewrite the graph, as it does by default.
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

    with as_run_error(f"onnxruntime cannot load {model.label}"):
        if kernel == "reference":
            from renorm_onnx.runtime.kernel import KernelSession, library_path, prepare

            options.register_custom_ops_library(library_path())
            model, session_type = prepare(model), KernelSession
        else:
            model, session_type = with_functions(model), ort.InferenceSession
        with _openable(model) as content:
            session = session_type(content, options, [provider], enable_fallback=False)
    if provider not in session.get_providers():  # Else the CPU would stand in without a word.
        raise RunError(f"onnxruntime could not start {provider}; check its drivers and libraries")
    return session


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


@contextmanager
def as_run_error(what_failed: str) -> Iterator[None]:
    """Runtimes raise many unrelated types; turn each into a RunError that quotes it."""
    try:
        yield
    except RenormError:
        raise
    except Exception as error:
        raise RunError(f"{what_failed}: {one_line(error)}") from error
