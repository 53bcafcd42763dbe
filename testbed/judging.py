"""Judging a fold with onnxruntime and onnx's checker alone."""

from collections import Counter

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort

import renorm_onnx
from renorm_onnx.graph.walk import nested_nodes

TOLERANCE = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-9}
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def run(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def operators(model):
    inlined = onnx.inliner.inline_local_functions(model) if model.functions else model
    return Counter(node.op_type for node in nested_nodes(inlined.graph.node))


def assert_close(expected, actual):
    for want, got in zip(expected, actual, strict=True):
        assert (want.dtype, want.shape) == (got.dtype, got.shape)
        wide = want.astype(np.float64)
        error = np.abs(wide - got).max(initial=0) / np.abs(wide).max(initial=1)
        assert error <= TOLERANCE[want.dtype.name], f"relative error {error:.2g}"


def judge(model, feed, expected=None):
    """Fold `model`, check all that every fold promises, and return the result."""
    before = model.SerializeToString()
    result = renorm_onnx.fold(model, verify=False)
    folded = result.model
    assert model.SerializeToString() == before
    onnx.checker.check_model(folded, full_check=True)
    assert_close(run(model, feed) if expected is None else expected, run(folded, feed))
    assert folded.graph.output == model.graph.output
    assert folded.graph.input == model.graph.input or model.ir_version < 4
    old, new = operators(model), operators(folded)
    assert [old[op] for op in LAYERS] == [new[op] for op in LAYERS]
    assert bool(old["DequantizeLinear"]) == bool(new["DequantizeLinear"])
    assert all(node.domain != "ai.renorm" for node in nested_nodes(folded.graph.node))
    assert renorm_onnx.fold(model, verify=False).model == folded, "not deterministic"
    assert renorm_onnx.fold(folded, verify=False).model == folded, "not idempotent"
    return result
