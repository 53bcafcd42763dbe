"""`verify`: from what the caller gives to a comparison."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

from renorm_onnx.checking.comparison import Comparison
from renorm_onnx.checking.observer import Observer
from renorm_onnx.checking.result import UnverifiableError, Verification
from renorm_onnx.checking.subjects import OnnxSubject, Subject
from renorm_onnx.checking.tolerance import Tolerances
from renorm_onnx.checking.trials import common_signature, generated_trials, given_trials
from renorm_onnx.errors import InputError
from renorm_onnx.graph.loading import Source, load
from renorm_onnx.runtime.inputs import Shapes, read_inputs
from renorm_onnx.runtime.session import CPU

__all__ = ["verify"]


def verify(
    reference: Any,
    candidate: Source,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    rtol: float | None = None,
    runtime: str = "onnxruntime",
    provider: str = CPU,
    seed: int = 0,
) -> Verification:
    """Check that `candidate` computes what `reference` does. A mismatch is returned, not raised.

    Args:
        reference: A PyTorch module, which runs in eval mode and is left as found, or an ONNX
            model: a path, a ModelProto or a graphsurgeon Graph.
        candidate: An ONNX model.
        inputs: An .npz path, arrays by name, or arrays in order, which for a module are its
            positional arguments. By default they are generated.
        kwargs: A module's keyword arguments.
        shapes: For generated inputs: shapes by input name, or sizes by symbolic dimension.
        rtol: The error allowed, relative to a tensor's scale. By default it follows the type.
        runtime: What runs the candidate: "onnxruntime", "iree" or "reference".
        provider: The candidate's execution provider. An ONNX reference runs on the CPU.
        seed: For generated inputs.

    Raises:
        UnverifiableError: No inputs were given, and generated ones tell nothing.
        InputError: A model or the given inputs cannot be used.
    """
    if rtol is not None and not 0 <= rtol < math.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {rtol}")
    ours = OnnxSubject(load(candidate), runtime, provider)
    theirs: Subject
    notes: list[str] = []
    overridable: set[str] = set()
    torch = sys.modules.get("torch")  # Whoever has a module has imported it.
    if torch is not None and isinstance(reference, torch.nn.Module):
        from renorm_onnx.checking.pytorch import ModuleSubject

        theirs = module = ModuleSubject(reference, ours.model, inputs, kwargs)
        signature, feed = ours.model, module.feed
        tolerances = Tolerances(rtol, (ours.flow,), module.float_types)
    else:
        theirs = onnx = OnnxSubject(load(reference), runtime.replace("iree", "onnxruntime"))
        if problem := _input_problem(onnx, ours):
            return Verification(theirs.label, ours.label, (), (), problems=(problem,))
        signature, notes = common_signature(onnx.model, ours.model)
        tolerances = Tolerances(rtol, (ours.flow, onnx.flow), None)
        if kwargs:
            raise InputError("kwargs are for a PyTorch module; give an ONNX model's inputs by name")
        feed = None if inputs is None else read_inputs(signature, inputs)
        defaults = {entry.name for entry in onnx.inputs if entry.default is not None}
        overridable = defaults & {entry.name for entry in ours.inputs}
        if frozen := sorted(defaults - overridable):
            notes.append(
                f"{len(frozen)} inputs with defaults, {frozen[0]!r} first, became constants"
            )
        overridable = overridable if runtime != "iree" else set()

    if feed is not None:
        trials = given_trials(signature, feed)
    else:
        try:
            trials = generated_trials(signature, shapes, overridable, seed)
        except InputError as error:
            if shapes:
                raise
            raise UnverifiableError(str(error)) from error
    observer = Observer(theirs, ours, trials, tolerances)
    observer.notes += notes
    return Comparison(observer).run()


def _input_problem(reference: OnnxSubject, candidate: OnnxSubject) -> str | None:
    theirs, ours = ({entry.name: entry for entry in s.inputs} for s in (reference, candidate))
    if any(e.required and name not in theirs for name, e in ours.items()) or any(
        e.required and name not in ours for name, e in theirs.items()
    ):
        return f"the candidate's inputs are {list(ours)}, not {list(theirs)}"
    return None
