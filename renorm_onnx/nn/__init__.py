"""Batch Renormalization for PyTorch: layers, their schedule, and tools that work on a model."""

from renorm_onnx.errors import extra

with extra("torch"):
    from renorm_onnx.nn.clipping import ClippingSummary, track_clipping
    from renorm_onnx.nn.conversion import convert, to_batchnorm
    from renorm_onnx.nn.layers import (
        BatchRenorm,
        BatchRenorm1d,
        BatchRenorm2d,
        BatchRenorm3d,
        SyncBatchRenorm,
        freeze_statistics,
    )
    from renorm_onnx.nn.recalibration import recalibrate
    from renorm_onnx.nn.schedule import Schedule

__all__ = [
    "BatchRenorm",
    "BatchRenorm1d",
    "BatchRenorm2d",
    "BatchRenorm3d",
    "ClippingSummary",
    "Schedule",
    "SyncBatchRenorm",
    "convert",
    "freeze_statistics",
    "recalibrate",
    "to_batchnorm",
    "track_clipping",
]
