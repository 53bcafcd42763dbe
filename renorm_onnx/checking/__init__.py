"""Verification: does a model compute what its reference does, and if not, where does it stray?"""

from renorm_onnx.checking.folds import verify_fold
from renorm_onnx.checking.result import LayerCheck, OutputCheck, UnverifiableError, Verification
from renorm_onnx.checking.verification import verify

__all__ = [
    "LayerCheck",
    "OutputCheck",
    "UnverifiableError",
    "Verification",
    "verify",
    "verify_fold",
]
