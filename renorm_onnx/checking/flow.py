"""How values flow through a model's main graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import NodeProto, TensorProto

from renorm_onnx.errors import InputError
from renorm_onnx.graph.model import Model
from renorm_onnx.graph.walk import nested_nodes, subgraphs

__all__ = ["Flow", "is_random"]

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_DECIDERS = {
    *("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Ceil", "DynamicQuantizeLinear", "Floor", "QuantizeLinear", "Round", "Sign"),
}
_INTEGERS = {code for name, code in TensorProto.DataType.items() if "INT" in name}
_LINEAR = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_COARSEST_FIRST = {
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT16: "float16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
}


def is_random(node: NodeProto) -> bool:
    """Dropout counts if it has the input that can switch it to training."""
    drops = node.op_type == "Dropout" and len(node.input) == 3 and node.input[2]
    return not node.domain and (node.op_type in _RANDOM or bool(drops))


def _cast_target(node: NodeProto) -> int:
    return next((a.i for a in node.attribute if a.name == "to"), 0)


def _decides(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return _cast_target(node) in _INTEGERS
    return node.op_type in _DECIDERS or (node.op_type == "MaxPool" and len(node.output) == 2)


class Flow:
    """The activations: tensors that are computed from the inputs and that reach an output."""

    def __init__(self, model: Model) -> None:
        graph = model.proto.graph
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = {value.name for value in graph.input} - stored
        self.outputs = [value.name for value in graph.output]
        self.stored = stored
        self.producer: dict[str, NodeProto] = {}  # In an order of execution.
        self.parents: dict[str, list[str]] = {}
        self.children: dict[str, list[str]] = defaultdict(list)
        self._graph = graph
        self._functions = {(f.domain, f.name): f for f in model.proto.functions}

        steps = _needed(_in_order(graph, model.label), self.outputs)
        for node, reads in steps:
            parents = [name for name in reads if name in self.producer]
            if parents or not self.inputs.isdisjoint(reads) or is_random(node):
                for name in filter(None, node.output):
                    self.producer[name], self.parents[name] = node, parents
                    for parent in parents:
                        self.children[parent].append(name)

    def constants(self, node: NodeProto) -> list[str]:
        return [n for n in node.input if n and n not in self.producer and n not in self.inputs]

    def downstream(self, names: Iterable[str]) -> set[str]:
        """`names` and every activation that depends on one of them."""
        found = set(names)
        for name, parents in self.parents.items():
            if not found.isdisjoint(parents):
                found.add(name)
        return found

    def deciders(self) -> dict[str, NodeProto]:
        """The tensors that can jump when their node's input moves by a rounding error."""
        return {name: node for name, node in self.producer.items() if _decides(node)}

    def random(self) -> set[str]:
        nodes = self.producer.items()
        return self.downstream(n for n, node in nodes if any(map(is_random, self._inside(node))))

    @cached_property
    def precision(self) -> dict[str, str]:
        """For each output that floats lead to, the coarsest float type on the way."""
        typed = defaultdict(set)
        for value in self._graph.output:
            typed[value.type.tensor_type.elem_type].add(value.name)
        input_types = {value.name: value.type.tensor_type.elem_type for value in self._graph.input}
        stored_types = {tensor.name: tensor.data_type for tensor in self._graph.initializer}
        for name, node in self.producer.items():
            for read in node.input:
                if read in self.inputs:
                    typed[input_types[read]].add(name)
                elif read in stored_types and node.op_type in (*_LINEAR, "Gather"):
                    typed[stored_types[read]].add(name)
            if node.op_type == "Cast":
                typed[_cast_target(node)].add(name)
        precision: dict[str, str] = {}
        for element_type, type_name in _COARSEST_FIRST.items():
            if typed[element_type]:
                for name in self.downstream(typed[element_type]).intersection(self.outputs):
                    precision.setdefault(name, type_name)
        return precision

    @cached_property
    def depth(self) -> int:
        """The most linear layers on any path."""
        depths: dict[str, int] = {}
        for name, node in self.producer.items():
            own = sum(inner.op_type in _LINEAR for inner in self._inside(node))
            depths[name] = own + max((depths[parent] for parent in self.parents[name]), default=0)
        return max(depths.values(), default=0)

    def _inside(self, node: NodeProto) -> list[NodeProto]:
        """`node`, and the nodes of its subgraphs and of the functions that it calls."""
        found = list(nested_nodes([node]))
        called = set()
        for inner in found:
            key = (inner.domain, inner.op_type)
            if key in self._functions and key not in called:
                called.add(key)
                found += nested_nodes(self._functions[key].node)
        return found


_Step = tuple[NodeProto, list[str]]  # A node and every name that it reads.


def _reads(node: NodeProto) -> list[str]:
    names = list(node.input)
    for body in subgraphs(node):
        local = {v.name for v in body.input} | {t.name for t in body.initializer}
        local.update(name for inner in body.node for name in inner.output)
        inner_reads = [name for inner in body.node for name in _reads(inner)]
        names += (n for n in [*inner_reads, *(v.name for v in body.output)] if n not in local)
    return names


def _in_order(graph: onnx.GraphProto, label: str) -> list[_Step]:
    steps = [(node, _reads(node)) for node in graph.node]
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {i: [maker[n] for n in reads if n in maker] for i, (_, reads) in enumerate(steps)}
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return steps
    try:
        return [steps[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        node = graph.node[error.args[1][0]]
        name = node.name or node.op_type
        raise InputError(f"{label}: the graph has a cycle through node {name!r}") from None


def _needed(steps: list[_Step], outputs: list[str]) -> list[_Step]:
    wanted, kept = set(outputs), []
    for node, reads in reversed(steps):
        if not wanted.isdisjoint(node.output):
            wanted.update(filter(None, reads))
            kept.append((node, reads))
    return kept[::-1]
