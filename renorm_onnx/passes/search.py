"""What bounds and steers the search for a plan."""

from __future__ import annotations

from collections.abc import Sequence

from renorm_onnx.graph.elements import Value
from renorm_onnx.passes import carry
from renorm_onnx.passes.absorb import RULES, Layers
from renorm_onnx.passes.affine import Blocked
from renorm_onnx.passes.joins import SUMS, signed_operands

__all__ = ["Budget", "Sharing"]


class Budget:
    """Keeps planning linear in the graph, though one plan may span all of it.

    Each plan may follow a few edges for free. Beyond those, all plans draw on one pool.
    """

    FREE_EDGES = 24
    POOL_EDGES = 100_000
    POOL_EDGES_PER_NODE = 3

    def __init__(self, nodes: int) -> None:
        self._pool = self.POOL_EDGES + self.POOL_EDGES_PER_NODE * nodes
        self._free = 0

    def begin(self) -> None:
        self._free = self.FREE_EDGES

    def spend(self, edges: int) -> None:
        if edges > self._free + self._pool:
            raise Blocked("the search for a fold reached its limit for a graph of this size")
        self._pool -= max(0, edges - self._free)
        self._free = max(0, self._free - edges)


class Sharing:
    """How a sum divides a shift among its operands. If a plan fails, the next way is tried.

    First, all of it goes to the operand that is least entangled. Second, it is divided by the
    number of paths behind each operand, which suits a layer reached along several. Last, it goes
    to the most entangled operand.
    """

    def __init__(self, layers: Layers, budget: Budget) -> None:
        self._layers = layers
        self._budget = budget
        self._attempt = 0
        self._had_choice = False
        self._paths: dict[Value, float] = {}

    def try_another(self) -> bool:
        self._attempt += 1
        return self._had_choice and self._attempt < 3

    def shares(self, operands: Sequence[Value]) -> list[float]:
        self._had_choice |= len(operands) > 1
        if self._attempt == 1:
            return [self._count_paths(value) for value in operands]
        ranked = sorted(operands, key=self._entanglement)
        taker = ranked[-1 if self._attempt else 0]
        return [float(value is taker) for value in operands]

    def _entanglement(self, value: Value) -> tuple[bool, int, bool]:
        node = value.producer
        is_layer = node is not None and (node.kind in RULES or node in self._layers.biases)
        return (
            node is None or self._layers.context.constants.is_static(value),
            len(value.outputs),
            not is_layer,
        )

    def _count_paths(self, wanted: Value) -> float:
        pending = [wanted]
        while pending:
            value = pending.pop()
            node, terms = value.producer, {}
            if node is not None and node.kind in SUMS and node not in self._layers.biases:
                terms = signed_operands(node)
            elif node is not None and node.kind in carry.RULES:
                terms = {node.inputs[0]: -1 if node.kind == "Neg" else 1}
            self._budget.spend(1)
            if missing := [term for term in terms if term not in self._paths]:
                pending += [value, *missing]
            else:
                counts = (sign * self._paths[term] for term, sign in terms.items())
                self._paths[value] = sum(counts) if terms else 1.0
        return self._paths[wanted]
