"""Small models in onnx.parser text, and faults to plant in them."""

import numpy as np
import onnx
from onnx import numpy_helper


def parse(text, opset=18, dtype=np.float32, **weights):
    """Nodes are named after their output. A tuple stands for random weights of that shape."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(header + text)
    for node in model.graph.node:
        node.name = f"node_{node.output[0]}"
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = np.random.default_rng(list(name.encode())).normal(size=value) / value[0] ** 0.5
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
    return model


def scaled(model, name, factor):
    """A copy of `model` with one initializer multiplied by `factor`."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    (tensor,) = (tensor for tensor in copy.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array((values * factor).astype(values.dtype), name))
    return copy


def mlp(kind="float", dtype=np.float32, **weights):
    text = f"""
        g ({kind}[N, 8] x) => ({kind}[N, 8] y) {{
            a = MatMul(x, w1)
            b = Tanh(a)
            c = MatMul(b, w2)
            d = Relu(c)
            y = MatMul(d, w3)
        }}"""
    return parse(text, dtype=dtype, **{"w1": (8, 8), "w2": (8, 8), "w3": (8, 8), **weights})
