"""The second half of planning: what each layer and norm would become, and whether that is safe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from renorm_onnx.graph.elements import Value
from renorm_onnx.passes import guards
from renorm_onnx.passes.absorb import Layer, Parameters
from renorm_onnx.passes.affine import Affine, Blocked
from renorm_onnx.passes.norm import Norm, Signal

__all__ = ["End", "Plan", "vet"]


class End(NamedTuple):
    """Where a path stops: at the input of `absorber` if that `reads`, else at its output."""

    absorber: Layer | Norm
    affine: Affine
    reads: bool


@dataclass
class Plan:
    """The removal of `norms`. The search finds `maps`, `ends` and `sums`, and `vet` the rest."""

    norms: list[Norm]
    upstream: bool
    maps: dict[Value, Affine] = field(default_factory=dict)
    ends: list[End] = field(default_factory=list)
    sums: bool = False  # Whether some operator on the way computes on rescaled activations.
    layers: dict[Layer, Parameters] = field(default_factory=dict)
    signals: dict[Norm, Signal] = field(default_factory=dict)
    into: list[Layer | Norm] = field(default_factory=list)
    undone_by: list[Layer | Norm] = field(default_factory=list)


def vet(plan: Plan) -> None:
    norms, ends = plan.norms, plan.ends
    if norms[0].is_incidental and not ends:
        raise Blocked("it has no effect")
    dtypes = {norms[0].dtype, *(end.absorber.dtype for end in ends)}
    dtype = max(dtypes, key=lambda dtype: guards.LIMITS[dtype].epsilon)

    @cache
    def faintest() -> float:
        return min(guards.faintest_scale(norm.signal, dtype) for norm in norms)

    inverts = any(end.reads == plan.upstream for end in ends)
    into_layers = plan.upstream and all(isinstance(end.absorber, Layer) for end in ends)
    for norm in norms:
        guards.check_cancellation(norm.signal, dtype, upstream=into_layers)
        if inverts:
            guards.check_inverse(norm.signal, dtype)
        elif plan.sums:
            guards.check_rescaling(norm.signal, dtype, faintest())
    for absorber, affine, reads in ends:
        inverse = reads == plan.upstream
        (plan.undone_by if inverse else plan.into).append(absorber)
        taken = affine.inverse() if inverse else affine
        try:
            if isinstance(absorber, Layer):
                _absorb_in_layer(plan, absorber, taken, reads, (lambda: 0) if inverse else faintest)
            else:
                _absorb_in_norm(plan, absorber, taken, reads)
        except Blocked as blocked:
            raise Blocked(f"{absorber} cannot take it: {blocked}") from None
    _check_no_more_nodes(plan)


def _absorb_in_layer(
    plan: Plan, layer: Layer, vectors: Affine, reads: bool, faintest: Callable[[], float]
) -> None:
    old = plan.layers.get(layer, layer.parameters)
    new = plan.layers[layer] = layer.absorbing(old, vectors, on_inputs=reads)
    limits, bias = guards.LIMITS[layer.dtype], np.abs(new.bias).max()
    if not bias <= limits.largest:
        raise Blocked(f"its bias would overflow {layer.dtype}")
    # A bare shift says nothing of sigma, which may already be inside the weights.
    is_bare = reads and not all(norm.signal.is_centred for norm in plan.norms)
    if is_bare and bias > limits.cancellation * max(1, np.abs(old.bias).max()):
        raise Blocked("the shift is so large against its weights that it would cancel the signal")
    if new.scales is not old.scales:
        layer.kernel.check(new.scales, vectors.scale, faintest, on_inputs=reads)


def _absorb_in_norm(plan: Plan, norm: Norm, affine: Affine, reads: bool) -> None:
    old = plan.signals.get(norm, norm.signal)
    if len({*affine.axes, *old.affine.axes}) > 1:
        affine = affine.compacted()
        if len({*affine.axes, *old.affine.axes}) > 1:
            raise Blocked("it acts along another axis")
    new = plan.signals[norm] = old.after(affine) if reads else old.then(affine)
    guards.check_cancellation(old, norm.dtype)
    guards.check_cancellation(new, norm.dtype)
    if not guards.is_storable(new, norm.dtype):
        raise Blocked(f"its parameters would leave the range of {norm.dtype}")


def _check_no_more_nodes(plan: Plan) -> None:
    """A MatMul without a bias needs an Add. Several are no gain on one arithmetic node."""
    if all(norm.is_lone and not norm.changed for norm in plan.norms):
        adds = sum(
            layer.bias_node is None and new.bias.any() and not layer.parameters.bias.any()
            for layer, new in plan.layers.items()
        )
        if adds > len(plan.norms):
            raise Blocked(f"it would leave {adds} bias nodes in place of one")
