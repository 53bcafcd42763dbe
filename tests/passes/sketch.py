"""Small test models from a few lines of ONNX text."""

import re

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from renorm_onnx.op.function import attach_functions

_NORM = re.compile(r"\b(Norm|Renorm|Positive)(\d+)\((\w+)\)")


def sketch(body, *, opset=18, dtype=np.float32, functions="", outputs=None, **tensors):
    """A model and inputs for it.

    Names that start with x are inputs, and those that start with y are outputs. Other tensors are
    constants: random if a tuple gives the shape, integers if a list gives the values.
    `Norm3(t)` is a BatchNormalization of 3 channels with gammas of both signs, `Positive3(t)` one
    with positive gammas, and `Renorm3(t)` a BatchRenorm.
    """
    rng = np.random.default_rng(0)

    def signed(shape):
        signs = np.resize([1, -1, -1], shape)
        return signs * rng.uniform(0.5, 1.5, shape)

    def expand(match):
        kind, channels, x = match[1], int(match[2]), match[3]
        names = [f"{role}{match.start()}" for role in ("gamma", "beta", "mean", "var")]
        values = [signed(channels) for _ in names]
        values[3] = abs(values[3])
        values[0] = abs(values[0]) if kind == "Positive" else values[0]
        tensors.update(zip(names, values, strict=True))
        op = "ai.renorm.BatchRenorm" if kind == "Renorm" else "BatchNormalization"
        return f"{op}({x}, {', '.join(names)})"

    body = _NORM.sub(expand, body)
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.renorm": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} sketch () => () {{ {body} }} {functions}")
    graph, feed = model.graph, {}
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for name, given in tensors.items():
        if name.startswith("x"):
            sizes = [2 if isinstance(size, str) else size for size in given]
            feed[name] = rng.normal(size=sizes).astype(dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, given))
            continue
        array = np.asarray(signed(given) if isinstance(given, tuple) else given)
        array = array.astype(dtype) if array.dtype == np.float64 else array
        graph.initializer.append(numpy_helper.from_array(array, name))
    for name in (name for node in graph.node for name in node.output if name.startswith("y")):
        graph.output.append(helper.make_tensor_value_info(name, element, outputs))
    attach_functions(model)
    model = onnx.shape_inference.infer_shapes(model)
    del model.graph.value_info[:]
    return model, feed


def op_types(model):
    return [node.op_type for node in model.graph.node]


def constant(model, name):
    return next(numpy_helper.to_array(t) for t in model.graph.initializer if t.name == name)
