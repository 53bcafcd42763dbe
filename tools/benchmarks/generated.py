"""Generated models: a CrossQ-sized policy, graphs of any number of nodes, and one past 2 GB."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from renorm_onnx.domain import DOMAIN, INFERENCE, VERSION
from renorm_onnx.op.function import attach_functions


class Draft:
    """A network of rank-2 tensors under construction. Its input is `x`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._ids = itertools.count()

    def constant(self, values: np.ndarray) -> str:
        self.tensors.append(numpy_helper.from_array(values.astype("f"), f"c{next(self._ids)}"))
        return self.tensors[-1].name

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{next(self._ids)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], f"n{name}", **attributes))
        return name

    def weights(self, inputs: int, outputs: int) -> np.ndarray:
        return (self.rng.random((outputs, inputs), np.float32) - 0.5) * (24 / inputs) ** 0.5

    def gemm(self, x: str, inputs: int, outputs: int) -> str:
        bias = self.constant(self.rng.normal(0, 0.1, outputs))
        return self.op("Gemm", x, self.constant(self.weights(inputs, outputs)), bias, transB=1)

    def norm(self, x: str, channels: int, op_type: str = "BatchNormalization") -> str:
        ranges = ((0.8, 1.2), (-0.2, 0.2), (-0.2, 0.2), (0.8, 1.2))
        parameters = [self.constant(self.rng.uniform(*bounds, channels)) for bounds in ranges]
        return self.op(op_type, x, *parameters, domain=DOMAIN if op_type == INFERENCE else None)

    def finish(self, y: str, width: int) -> onnx.ModelProto:
        ports = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])]
            for name, size in (("x", self.width), (y, width))
        ]
        graph = helper.make_graph(self.nodes, "generated", *ports, self.tensors)
        opsets = [helper.make_opsetid("", 18)]
        if any(node.domain for node in self.nodes):
            opsets.append(helper.make_opsetid(DOMAIN, VERSION))
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        attach_functions(model)
        return model


def crossq_actor() -> onnx.ModelProto:
    """CrossQ's default actor on a 17-number observation: a norm before each Linear."""
    draft, x, sizes = Draft(17), "x", [17, 256, 256, 6]
    for inputs, outputs in itertools.pairwise(sizes):
        x = draft.gemm(draft.norm(x, inputs, INFERENCE), inputs, outputs)
        x = draft.op("Relu" if outputs == 256 else "Tanh", x)
    return draft.finish(x, 6)


def unfoldable_mlp() -> onnx.ModelProto:
    """Norms between two activations, where no layer can take them."""
    draft, x = Draft(17), "x"
    for inputs in (17, 256):
        x = draft.op("Relu", draft.gemm(x, inputs, 256))
        x = draft.op("Tanh", draft.norm(x, 256, INFERENCE))
    return draft.finish(draft.gemm(x, 256, 6), 6)


def layer_stack(nodes: int) -> onnx.ModelProto:
    draft, x = Draft(4), "x"
    for _ in range(nodes // 3):
        x = draft.op("Relu", draft.norm(draft.gemm(x, 4, 4), 4))
    return draft.finish(x, 4)


def arithmetic_chain(nodes: int) -> onnx.ModelProto:
    draft = Draft(4)
    x = draft.gemm("x", 4, 4)
    for op_type in itertools.islice(itertools.cycle(("Sub", "Div", "Mul", "Add")), nodes):
        x = draft.op(op_type, x, draft.constant(draft.rng.uniform(0.999, 1.001, 4)))
    return draft.finish(x, 4)


def concat_before_a_norm(nodes: int) -> onnx.ModelProto:
    draft = Draft(4)
    x = draft.op("Concat", *(draft.gemm("x", 4, 2) for _ in range(nodes)), axis=1)
    return draft.finish(draft.norm(x, 2 * nodes), 2 * nodes)


def concat_of_norms(nodes: int) -> onnx.ModelProto:
    draft, count = Draft(4), nodes // 2
    x = draft.op("Concat", *(draft.norm(draft.op("Tanh", "x"), 4) for _ in range(count)), axis=1)
    return draft.finish(draft.gemm(x, 4 * count, 4), 4)


def residual_stack(nodes: int) -> onnx.ModelProto:
    draft, x = Draft(4), "x"
    for _ in range(nodes // 4):
        x = draft.op("Relu", draft.op("Add", x, draft.norm(draft.gemm(x, 4, 4), 4)))
    return draft.finish(x, 4)


def preactivation_stack(nodes: int) -> onnx.ModelProto:
    """Every norm reads one stream, which a fold that moved it whole would rescale."""
    draft = Draft(4)
    x = draft.gemm("x", 4, 4)
    for _ in range(nodes // 4):
        x = draft.op("Add", x, draft.gemm(draft.op("Relu", draft.norm(x, 4)), 4, 4))
    return draft.finish(draft.gemm(x, 4, 4), 4)


SHAPES: dict[str, Callable[[int], onnx.ModelProto]] = {
    "Gemm, norm, Relu in a row": layer_stack,
    "one chain of Sub, Div, Mul, Add": arithmetic_chain,
    "layers, Concat, one norm": concat_before_a_norm,
    "norms, Concat, one layer": concat_of_norms,
    "residual stack": residual_stack,
    "pre-activation residual stack": preactivation_stack,
}


def write_large(path: Path, layers: int = 48, width: int = 4096) -> None:
    """Gemm and norm layers whose weights are in `<path>.data`: 3.2 GB by default."""
    draft, x = Draft(width), "x"
    with path.with_name(f"{path.name}.data").open("wb") as data:
        for index in range(layers):
            weight = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[width] * 2)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": f"{path.name}.data", "offset": data.tell(), "length": 4 * width**2}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            data.write(draft.weights(width, width).astype("f"))
            draft.tensors.append(weight)
            x = draft.op("Relu", draft.norm(draft.op("Gemm", x, weight.name, transB=1), width))
    path.write_bytes(draft.finish(x, width).SerializeToString())
