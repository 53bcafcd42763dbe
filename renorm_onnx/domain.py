"""Names and signatures of the ai.renorm operators, and the check that a node follows them."""

from __future__ import annotations

import onnx

__all__ = ["DOMAIN", "INFERENCE", "INPUTS", "TRAINING", "VERSION", "node_fault"]

DOMAIN = "ai.renorm"
VERSION = 1
INFERENCE = "BatchRenorm"
TRAINING = "BatchRenormTraining"

INPUTS = ("X", "scale", "B", "mean", "sigma")
OUTPUTS = {INFERENCE: ("Y",), TRAINING: ("Y", "updated_mean", "updated_sigma")}
ATTRIBUTES = {INFERENCE: (), TRAINING: ("r_max", "d_max", "momentum", "epsilon")}


def node_fault(node: onnx.NodeProto) -> str | None:
    """What is wrong with the signature of a node in our domain, if anything."""
    if node.op_type not in OUTPUTS:
        return f"{DOMAIN} has no operator named {node.op_type!r}"
    for kind, given, wanted in (
        ("inputs", node.input, INPUTS),
        ("outputs", node.output, OUTPUTS[node.op_type]),
    ):
        if len(given) != len(wanted) or not all(given):
            return f"its {kind} must be {', '.join(wanted)}, but it has {sum(map(bool, given))}"
    attributes = ATTRIBUTES[node.op_type]
    given_attributes = sorted((attribute.name, attribute.type) for attribute in node.attribute)
    if given_attributes != [(name, onnx.AttributeProto.FLOAT) for name in sorted(attributes)]:
        wanted_text = f"the float attributes {', '.join(attributes)}" if attributes else "none"
        return f"it has the attributes {[name for name, _ in given_attributes]}, not {wanted_text}"
    return None
