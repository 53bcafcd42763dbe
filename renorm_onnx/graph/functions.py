"""Inlining model-local functions, whose calls may each need different weights after a fold."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable

import onnx
import onnx.inliner

from renorm_onnx.domain import DOMAIN
from renorm_onnx.errors import InputError, one_line
from renorm_onnx.graph.model import Model, copy_of
from renorm_onnx.graph.walk import STANDARD_DOMAINS, all_nodes, nested_nodes, opset_of

__all__ = ["Functions"]

MAX_INLINED_NODES = 2_000_000
MAX_CALL_DEPTH = 100
_ORIGIN = "renorm_onnx.function"

_Key = tuple[str, str, str]


def _key(function: onnx.FunctionProto) -> _Key:
    return function.domain, function.name, function.overload


def _called(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


class Functions:
    """A model's functions other than ours. `inlinable` lists callees before their callers."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._bodies = {_key(f): f for f in model.proto.functions if f.domain != DOMAIN}
        self._calls = {key: self._calls_in(f.node) for key, f in self._bodies.items()}
        try:
            self._order = list(graphlib.TopologicalSorter(self._calls).static_order())
        except graphlib.CycleError as error:
            name = error.args[1][0][1]
            raise InputError(f"{model.label}: function {name!r} is in a cycle of calls") from error
        barred = {key for key in self._order if not self._is_inlinable(self._bodies[key])}
        for key in reversed(self._order):  # What such a function calls has to stay as well.
            if key in barred:
                barred.update(self._calls[key])
        self.inlinable = [key for key in self._order if key not in barred]
        if self.inlinable:
            self._check_size()

    def inline(self, keys: Iterable[_Key], *, traced: bool = False) -> Model:
        """Inline these functions and their callers. `traced` nodes remember their function."""
        chosen = set(keys)
        for key in self.inlinable:
            if chosen.intersection(self._calls[key]):
                chosen.add(key)
        proto = copy_of(self._model.proto)
        for node in all_nodes(proto):
            if _called(node) in chosen:  # onnx's inliner drops the defaults of attributes.
                given = {attribute.name for attribute in node.attribute}
                defaults = self._bodies[_called(node)].attribute_proto
                node.attribute.extend(a for a in defaults if a.name not in given)
        # The inliner selects by name alone, so the others wait outside.
        others = [f for f in proto.functions if _key(f) not in chosen]
        inlined = [f for f in proto.functions if _key(f) in chosen]
        positions = {key: index for index, key in enumerate(self.inlinable)}
        for function in inlined:
            for entry in function.opset_import:
                if entry.domain in STANDARD_DOMAINS:
                    entry.version = opset_of(proto) or entry.version
            for node in nested_nodes(function.node) if traced else ():
                node.metadata_props.add(key=_ORIGIN, value=str(positions[_key(function)]))
        del proto.functions[:]
        proto.functions.extend(inlined)
        try:
            result = onnx.inliner.inline_local_functions(proto)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            cause = f"its functions are malformed: {one_line(error)}"
            raise InputError(f"{self._model.label}: {cause}") from error
        result.functions.extend(others)
        return self._model.with_proto(result)

    def origins(self, nodes: Iterable[onnx.NodeProto]) -> set[_Key]:
        """The functions that traced nodes came from."""
        tags = (entry for node in nodes for entry in node.metadata_props)
        return {self.inlinable[int(tag.value)] for tag in tags if tag.key == _ORIGIN}

    def _calls_in(self, nodes: Iterable[onnx.NodeProto]) -> list[_Key]:
        return [key for key in map(_called, nested_nodes(nodes)) if key in self._bodies]

    def _is_inlinable(self, function: onnx.FunctionProto) -> bool:
        own, outer = opset_of(function), opset_of(self._model.proto)
        defaults = {attribute.name for attribute in function.attribute_proto}
        for node in nested_nodes(function.node):
            if own != outer and outer and node.domain in STANDARD_DOMAINS:
                since = _since(node.op_type, own)
                if since is None or since != _since(node.op_type, outer):
                    return False
            if callee := self._bodies.get(_called(node)):
                # A forwarded attribute that may be absent would lose the callee's default.
                forwarded = {
                    a.name for a in node.attribute if a.ref_attr_name not in {"", *defaults}
                }
                if any(default.name in forwarded for default in callee.attribute_proto):
                    return False
        return True

    def _check_size(self) -> None:
        sizes: dict[_Key, int] = {}
        depths: dict[_Key, int] = {}
        for key in self._order:
            own = sum(1 for _ in nested_nodes(self._bodies[key].node))
            sizes[key] = own + sum(sizes[callee] for callee in self._calls[key])
            depths[key] = 1 + max((depths[callee] for callee in self._calls[key]), default=0)
        total = sum(sizes[key] for key in self._calls_in(self._model.proto.graph.node))
        if total > MAX_INLINED_NODES or max(depths.values()) > MAX_CALL_DEPTH:
            raise InputError(
                f"{self._model.label}: its functions expand to more than {MAX_INLINED_NODES:,} "
                f"nodes or nest more than {MAX_CALL_DEPTH} deep, which is the limit"
            )


def _since(op_type: str, opset: int) -> int | None:
    return (
        onnx.defs.get_schema(op_type, opset).since_version
        if onnx.defs.has(op_type, opset)
        else None
    )
