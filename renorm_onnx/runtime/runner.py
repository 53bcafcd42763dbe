"""One way to call a model, whichever runtime executes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from renorm_onnx.errors import InputError
from renorm_onnx.graph.loading import Source, load
from renorm_onnx.graph.model import Model
from renorm_onnx.runtime.session import CPU, Kernel, as_run_error, load_session

__all__ = ["Runner", "open_runner"]

Feed = Mapping[str, Any]
Runner = Callable[[Feed], dict[str, Any]]
_Execute = Callable[[Feed], Sequence[Any]]


def open_runner(
    source: Source,
    *,
    runtime: str = "onnxruntime",
    kernel: Kernel = "function",
    optimize: bool = True,
    provider: str = CPU,
    threads: int | None = None,
) -> Runner:
    """Load a model and return a function from its inputs to its outputs, both by name.

    `runtime` is `"onnxruntime"`, `"iree"` or `"reference"` (onnx.reference: slow, but it has every
    type). The other options are `load_session`'s. A failure to load or run is a RunError.
    """
    model = load(source)
    execute: _Execute
    with as_run_error(f"{runtime} cannot load {model.label}"):
        if runtime == "onnxruntime":
            session = load_session(
                model, kernel=kernel, optimize=optimize, provider=provider, threads=threads
            )
            execute = lambda feed: session.run(None, dict(feed))  # noqa: E731
        elif runtime == "iree":
            if kernel != "function" or provider != CPU:
                raise InputError("the kernel and provider options are onnxruntime's, not IREE's")
            from renorm_onnx.runtime.iree import open_iree

            execute = open_iree(model, threads)
        elif runtime == "reference":
            execute = _open_reference(model)
        else:
            raise InputError(f"runtime must be onnxruntime, iree or reference, not {runtime!r}")
    names = [output.name for output in model.proto.graph.output]
    failure = f"{runtime} cannot run {model.label}"

    def run(feed: Feed) -> dict[str, Any]:
        with as_run_error(failure):
            return dict(zip(names, execute(feed), strict=True))

    return run


def _open_reference(model: Model) -> _Execute:
    from onnx.reference import ReferenceEvaluator

    from renorm_onnx.graph.walk import all_nodes
    from renorm_onnx.op.reference import OP_RUNS
    from renorm_onnx.runtime.kernel import without_functions

    proto = without_functions(model)
    for node in all_nodes(proto):
        training = any(a.name == "training_mode" and a.i for a in node.attribute)
        if node.op_type == "BatchNormalization" and len(node.output) == 1 and not training:
            # At opsets 9 to 13 onnx.reference mixes in batch statistics, unless momentum is 1.
            momentum = next((a for a in node.attribute if a.name == "momentum"), None)
            momentum = momentum or node.attribute.add(name="momentum", type="FLOAT")
            momentum.f = 1.0
    evaluator = ReferenceEvaluator(model.with_proto(proto).to_proto(), new_ops=OP_RUNS)

    def execute(feed: Feed) -> Any:
        with np.errstate(all="ignore"):
            return evaluator.run(None, dict(feed))

    return execute
