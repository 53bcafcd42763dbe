"""Whether the runs of a comparison could have shown a fault at all."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from renorm_onnx.checking.comparison import Comparison
from renorm_onnx.checking.flow import LAYERS
from renorm_onnx.checking.locating import DAMPING, Locator
from renorm_onnx.checking.measure import arrays_in, is_flat, scale_of, widened
from renorm_onnx.runtime.samples import Sample
from renorm_onnx.runtime.signature import is_float

__all__ = ["idle_layers", "why_blind"]

_SAYS_NOTHING = ("is empty", "gives NaN or infinity", "is constant")


def _live(comparison: Comparison, samples: Mapping[str, Sample]) -> set[str]:
    """The tensors that the inputs reach without passing one that is empty or of one value."""
    flow, feeds = comparison.candidate.flow, [run.trial.feed for run in comparison.probes]
    floats = {n for n, v in feeds[0].items() if isinstance(v, np.ndarray) and is_float(v.dtype)}
    live = {n for n in feeds[0] if n not in floats or not all(is_flat(f[n]) for f in feeds)}
    for name in flow.computed:
        reached = name in flow.random or any(
            v.name in live for v in flow.reads[flow.producer[name]]
        )
        if reached and not (name in samples and is_flat(samples[name].values)):
            live.add(name)
    return live


def idle_layers(comparison: Comparison, locator: Locator) -> list[str]:
    """The layers whose weights met nothing but empty or constant tensors."""
    flow, live = comparison.candidate.flow, _live(comparison, locator.ours)
    layers = (flow.producer[name] for name in flow.computed if flow.producer[name].kind in LAYERS)
    return [
        n.label for n in layers if flow.weights(n) and live.isdisjoint(v.name for v in n.inputs)
    ]


def why_blind(comparison: Comparison, locator: Locator) -> str | None:
    """Why agreement proves nothing here, if it does not.

    An output that is empty, constant or saturated vouches for no layer. Then each layer behind it
    needs another output, or an inner tensor that agrees and that no saturation separates it from.
    """
    flow, live = comparison.candidate.flow, _live(comparison, locator.ours)
    label = comparison.reference.label
    if not comparison.outputs:
        return f"the outputs of {label} are all random"
    computed = {*flow.computed}
    kinds = {n: _weakness(comparison, n, n in live) for n in comparison.outputs if n in computed}
    floor = comparison.tolerance().floor
    agreeing = {n for n, pair in locator.pairs.items() if pair.error <= floor and n in live}
    vouched = {*flow.needed_for(name for name, kind in kinds.items() if not kind)}
    vouched.update(
        flow.upstream(
            map(flow.values.__getitem__, agreeing - kinds.keys()),
            lambda v: v.name in agreeing or (v.name in live and v.producer.kind not in DAMPING),  # type: ignore[union-attr]
        )
    )
    vouched.update(flow.producer[name] for name in agreeing)
    hopeless = all(kind in _SAYS_NOTHING for kind in kinds.values())
    for name, kind in kinds.items():
        behind = (node for node in flow.needed_for([name]) if node.outputs[0].name in computed)
        if kind and (
            hopeless
            or kind == "is empty"
            or any(flow.weights(n) and n not in vouched for n in behind)
        ):
            return f"on {comparison.trials.origin}, output {name!r} of {label} {kind}"
    return None


@np.errstate(all="ignore")
def _weakness(comparison: Comparison, name: str, live: bool) -> str | None:
    runs = [[array.ravel() for array in arrays_in(run.expected[name])] for run in comparison.runs]
    if not any(array.size for run in runs for array in run):
        return "is empty"
    floats = [np.concatenate([[], *(widened(a) for a in run if is_float(a.dtype))]) for run in runs]
    if not (values := np.concatenate(floats)).size:
        if live and not is_flat(np.concatenate([array for run in runs for array in run])):
            return None
        is_label = live and comparison.candidate.flow.producer[name].kind in ("ArgMax", "ArgMin")
        return "is one label" if is_label else "is constant"
    scale = scale_of(values)
    if not (floats := [kept for run in floats if (kept := run[np.abs(run) <= scale]).size]):
        return "gives NaN or infinity"
    if not live:
        return "is constant"
    reach = min(comparison.tolerance(name).floor, 1e-2) * scale
    if scale <= 1 + reach and all(np.abs(run - np.rint(run)).max() <= reach for run in floats):
        return "is saturated"
    spread = np.ptp([(run.min(), run.mean(), run.max()) for run in floats], axis=0).max()
    drawn = comparison.trials.given is None and len(floats) > 1
    return "is the same whatever the inputs" if drawn and spread <= reach else None
