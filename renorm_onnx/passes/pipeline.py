"""The fold of a whole model, from Model to Model."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx

from renorm_onnx.domain import DOMAIN
from renorm_onnx.errors import InputError, one_line
from renorm_onnx.graph.functions import Inlined
from renorm_onnx.graph.model import Model
from renorm_onnx.graph.view import View
from renorm_onnx.graph.walk import all_nodes
from renorm_onnx.graph.write_back import write_back
from renorm_onnx.op.function import attach_functions, ensure_standard_opset, remove_functions
from renorm_onnx.passes.context import Context
from renorm_onnx.passes.engine import Engine
from renorm_onnx.passes.report import Report

__all__ = ["fold_model"]

_MOST_REPEATS = 4


def fold_model(model: Model, *, postpone_checks: bool = False) -> tuple[Model, Report]:
    """Fold `model`, which is not changed. If there is nothing to do, it is the result.

    Whether float32 and float64 weights stay in range takes a pass over them to tell, and they
    all but always do. With `postpone_checks` that pass is spared; reading the result's weights
    then raises `Blocked` if they do not, and the caller has to fold again without it.
    """
    with _collector_paused(), _blaming_malformed(model):
        folded, report, unsettled = _fold_once(model, postpone_checks)
        # A result can tell more than its source, such as shapes that were lost in a norm's nodes.
        for _ in range(_MOST_REPEATS if unsettled and folded is not model else 0):
            again, later, _ = _fold_once(folded, postpone_checks)
            if again is folded:
                break
            folded, report = again, Report(report.folded + later.entries)
    return folded, report


@contextmanager
def _blaming_malformed(model: Model) -> Iterator[None]:
    """onnx's checker refuses many models that run, so it is asked only once something breaks."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        try:
            onnx.checker.check_model(model.proto, full_check=True)
        except Exception as fault:  # Its errors share no narrower base class.
            raise InputError(f"{model.label}: it is malformed: {one_line(fault)}") from error
        raise


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many objects that all live to the end, and searching them for garbage is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fold_once(model: Model, postpone_checks: bool) -> tuple[Model, Report, bool]:
    inlined = Inlined(model, keep=DOMAIN)
    context, result = Context(View(inlined.model), postpone_checks), model
    with np.errstate(all="ignore"):  # The guards test for what is not finite.
        report = Engine(context).run()
    if context.view.edited:
        result = inlined.restore_calls(write_back(context.view, context.constants.is_pure))
        _settle_our_domain(result.proto)
    return result, report, context.shapes.has_gaps or context.reads_differently


def _settle_our_domain(proto: onnx.ModelProto) -> None:
    """Keep the functions of our operators that are still called, and no trace of the others."""
    if all(entry.domain != DOMAIN for entry in proto.opset_import):
        return
    ensure_standard_opset(proto)
    called = {node.op_type for node in all_nodes(proto) if node.domain == DOMAIN}
    remove_functions(proto, keep=called)
    if called:
        attach_functions(proto)
        return
    for index in reversed(range(len(proto.opset_import))):
        if proto.opset_import[index].domain == DOMAIN:
            del proto.opset_import[index]
