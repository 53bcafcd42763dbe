"""How often r and d hit their limits, to tune a schedule by."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from renorm_onnx.errors import InputError
from renorm_onnx.nn.layers import BatchRenorm

__all__ = ["Clipping", "ClippingSummary", "track_clipping"]


@dataclass(frozen=True)
class Clipping:
    """One layer's record. There is one r and one d per step, microbatch and channel."""

    values: int
    r_clipped: float  # Fractions of `values`.
    d_clipped: float
    r_max: float  # The layer's limits now.
    d_max: float


class ClippingSummary(Mapping[str, Clipping]):
    """The record of each layer by name. It prints as a table, also while it is being filled."""

    def __init__(self, layers: dict[str, BatchRenorm]) -> None:
        self._layers = layers
        self._counts = {
            name: torch.zeros(3, dtype=torch.int64, device=layer.running_var.device)
            for name, layer in layers.items()
        }

    def __getitem__(self, name: str) -> Clipping:
        values, *clipped = self._counts[name].tolist()
        r_clipped, d_clipped = (count / max(values, 1) for count in clipped)
        return Clipping(values, r_clipped, d_clipped, *self._layers[name].limits())

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(record) for name, record in self.items()}

    def __repr__(self) -> str:
        width = max(len(name) for name in ("layer", *self))
        lines = [f"{'layer':{width}}  r_max  d_max  r clipped  d clipped     values"]
        lines += [
            f"{name:{width}}  {c.r_max:5.2f}  {c.d_max:5.2f}  "
            f"{c.r_clipped:9.1%}  {c.d_clipped:9.1%}  {c.values:9}"
            for name, c in self.items()
        ]
        return "\n".join(lines)


@contextmanager
def track_clipping(model: nn.Module) -> Iterator[ClippingSummary]:
    """Count clipped values in the training steps inside the block. Other steps pay nothing."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, BatchRenorm)}
    if not layers:
        raise InputError("the model has no BatchRenorm layer to track; convert it first")
    summary = ClippingSummary(layers)
    outer = {name: layer.clip_counts for name, layer in layers.items()}
    for name, layer in layers.items():
        layer.clip_counts = summary._counts[name]
    try:
        yield summary
    finally:
        for name, layer in layers.items():
            counts = outer[name]
            layer.clip_counts = None if counts is None else counts.add_(summary._counts[name])
