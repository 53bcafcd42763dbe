"""Handing out names that nothing in a model uses yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx

from renorm_onnx.graph.walk import all_graphs

__all__ = ["Names"]


class Names(set[str]):
    """The names that are taken. Tensors and nodes, of every scope, share one pool."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        super().__init__(taken)
        self._suffixes: Counter[str] = Counter()

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> Names:
        """The names in a model's graphs. Function bodies have namespaces of their own."""
        names = cls()
        for graph in all_graphs(proto.graph):
            names.update(v.name for v in (*graph.input, *graph.value_info, *graph.initializer))
            names.update(sparse.values.name for sparse in graph.sparse_initializer)
            names.update(name for node in graph.node for name in (node.name, *node.output))
        return names

    def fresh(self, stem: str) -> str:
        """Take `stem` if it is free, or else `stem_1`, `stem_2` and so on."""
        name = stem
        while name in self:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.add(name)
        return name
