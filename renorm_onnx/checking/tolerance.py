"""How much error rounding explains."""

from __future__ import annotations

import math
from dataclasses import dataclass

from renorm_onnx.checking.flow import Flow

__all__ = ["Tolerances"]

# For a shallow model, coarsest type first.
_DEFAULTS = {"bfloat16": 6e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-9}
_HALF = ("bfloat16", "float16")
# ONNX stores attributes such as LeakyRelu's slope in float32, also in a float64 model.
_EXPORTED_FLOAT64 = 1e-6


@dataclass(frozen=True)
class Tolerances:
    """Each method takes an output's name, or None for the model as a whole."""

    rtol: float | None
    flows: tuple[Flow, ...]
    module_types: set[str] | None  # Of the reference's parameters, if it is a module.

    def precision(self, output: str | None = None) -> str:
        """The coarsest float type on the way, in either model."""
        types = set(self.module_types or ())
        for flow in self.flows:
            known = flow.precision
            types.update(known.values() if output is None else [known.get(output, "")])
        return next((name for name in _DEFAULTS if name in types), "float32")

    @property
    def is_half(self) -> bool:
        return self.precision() in _HALF

    def of(self, output: str | None = None) -> float:
        if self.rtol is not None:
            return self.rtol
        precision = self.precision(output)
        default = _DEFAULTS[precision]
        if precision in _HALF:  # These have too few digits for one figure to suit every depth.
            depth = max(flow.depth for flow in self.flows)
            return float(f"{default * min(math.sqrt(max(depth / 2, 1)), 5):.2g}")
        return default if self.module_types is None else max(default, _EXPORTED_FLOAT64)

    def of_layers(self) -> float:
        """In half types, inner tensors stray several times as far as the outputs after them."""
        return self.of() * (4 if self.rtol is None and self.is_half else 1)

    def rounding(self, output: str) -> float:
        """A few units in the last place."""
        precision = self.precision(output)
        return _DEFAULTS[precision] / (2 if precision in _HALF else 30)
