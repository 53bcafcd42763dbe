"""The pass that removes what folds have left without a purpose."""

from __future__ import annotations

from renorm_onnx.passes.guards import LIMITS
from renorm_onnx.passes.state import State

__all__ = ["clean_up"]


def clean_up(state: State) -> None:
    """Remove unused constants, and each lossless pair of casts that had a norm between them.

    onnxruntime removes such a pair too, and forgets the subgraphs that read its result.
    """
    view = state.view
    view.sweep()
    casts = [node for node in view.edited if node.kind == "Cast" and not node.removed]
    for second in dict.fromkeys(r for node in casts for r in (node, *node.outputs[0].outputs)):
        first = second.inputs[0].producer if second.kind == "Cast" and not second.removed else None
        if first is None or first.kind != "Cast" or second.proto.input[:] == first.proto.output[:]:
            continue
        x, y = first.inputs[0], second.outputs[0]
        before, between, after = map(view.shapes.dtype, (x, first.outputs[0], y))
        if before is None or between is None or after is None or y.is_output or x.is_shadowed:
            continue
        widens = between in LIMITS and between.itemsize > before.itemsize
        if before == after and (between == before or (before in LIMITS and widens)):
            view.move_readers(y, x)
            view.remove(second)
            if not (first.outputs[0].is_output or first.outputs[0].outputs):
                view.remove(first)
