"""A picture of the error by layer."""

from __future__ import annotations

import math
import os
from pathlib import Path

from renorm_onnx.checking.result import Verification
from renorm_onnx.errors import InputError, extra
from renorm_onnx.files import replacing

__all__ = ["draw"]

_LABELS = 40


def draw(verification: Verification, path: str | os.PathLike[str]) -> None:
    with extra("plot"):
        from matplotlib.figure import Figure

    first = verification.first_layer
    inner = {layer.tensor: layer for layer in verification.layers}
    points = [(layer.name, layer.error, layer.tolerance) for layer in inner.values()]
    points += [(o.name, o.error, o.tolerance) for o in verification.outputs if o.name not in inner]
    shown = [value for _, *values in points for value in values if 0 < value < math.inf]
    low, high = min(shown, default=1e-9) / 10, max(shown, default=1.0) * 10
    errors = [min(max(error, low), high) for _, error, _ in points]

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.set(yscale="log", ylabel="relative error (0 at the bottom edge)", ylim=(low, high))
    axes.set_xlabel("layers in order of execution, then outputs")
    axes.plot(errors, ".-", linewidth=0.8, label="error", clip_on=False)
    axes.plot([limit for *_, limit in points], "--", color="gray", label="tolerance")
    title = "Outputs and layers match" if verification else "Mismatch"
    if first:
        index = list(inner).index(first.tensor)
        axes.plot(index, errors[index], "o", color="crimson", label="first difference")
        title = f"First layer that differs: {_short(first.name, 80)}"
    ticks = range(0, len(points), math.ceil(len(points) / _LABELS) or 1)
    labels = [_short(points[tick][0], 28) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7, parse_math=False)
    axes.set_title(title, parse_math=False)
    axes.legend()

    kind = Path(path).suffix.lower().removeprefix(".") or "png"
    if kind not in ("jpeg", "jpg", "pdf", "png", "svg"):
        raise InputError(f"{path}: a plot's name must end in .png, .svg, .pdf or .jpg")
    with replacing(path) as staged:
        figure.savefig(staged, format=kind, dpi=120)


def _short(name: str, limit: int) -> str:
    text = "".join(c if c.isprintable() else "?" for c in name)
    return text if len(text) <= limit else f"...{text[3 - limit :]}"
