"""Verification: does a model compute what its reference does, and if not, where does it stray?"""

from renorm_onnx.checking.folds import verify_fold
from renorm_onnx.checking.result import (
    SQUEEZED,
    LayerCheck,
    OutputCheck,
    UnverifiableError,
    Verification,
)
from renorm_onnx.checking.verification import check_options, verify

__all__ = [
    "SQUEEZED",
    "LayerCheck",
    "OutputCheck",
    "UnverifiableError",
    "Verification",
    "check_options",
    "verify",
    "verify_fold",
]
