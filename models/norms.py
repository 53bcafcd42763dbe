"""The choice of norm that every network offers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from renorm_onnx.errors import InputError
from renorm_onnx.nn import BatchRenorm1d, BatchRenorm2d

Norm = Callable[[int], nn.Module]

_LAYERS: dict[str, tuple[Any, Any]] = {
    "brn": (BatchRenorm1d, BatchRenorm2d),
    "bn": (nn.BatchNorm1d, nn.BatchNorm2d),
    "none": (nn.Identity, nn.Identity),
}


def norm_factory(norm: str, *, images: bool, **options: Any) -> Norm:
    """A function from a channel count to a layer."""
    if norm not in _LAYERS:
        raise InputError(f"norm must be one of {', '.join(_LAYERS)}, got {norm!r}")
    return functools.partial(_LAYERS[norm][images], **options)
