"""Turning a layer into a SyncBatchRenorm, also when `convert_sync_batchnorm` does the turning.

PyTorch's, timm's and Lightning's converters replace every BatchNorm with a SyncBatchNorm, which
would silently end renormalization. They hand the old layer's tensors to the new one, and
PyTorch's hook on the registration of buffers lets us see that happen.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from renorm_onnx.errors import InputError
from renorm_onnx.nn.layers import LIVING, BatchRenorm, SyncBatchRenorm

__all__ = ["synchronized"]


def synchronized(layer: BatchRenorm, process_group: Any, into: Any = None) -> BatchRenorm:
    """A SyncBatchRenorm with the tensors and settings of `layer`. `into` becomes it, if given."""
    if layer.microbatch_size is not None:
        raise InputError("a layer cannot both join batches and split them into microbatches")
    if type(layer).forward is not BatchRenorm.forward:
        raise InputError("it overrides the forward of BatchRenorm")
    result = SyncBatchRenorm.__new__(SyncBatchRenorm) if into is None else into
    result.__class__ = SyncBatchRenorm
    state = layer.__getstate__() | {"ranks": layer.ranks, "process_group": process_group}
    state |= {name: copy.copy(state[name]) for name in ("_parameters", "_buffers", "_modules")}
    result.__setstate__(state)
    return result


def _keep_renormalizing(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    is_handed_on = name == "num_batches_tracked" and name in module._buffers
    if is_handed_on and buffer is not None and isinstance(module, nn.SyncBatchNorm):
        owners = (layer for layer in LIVING if layer._buffers.get(name) is buffer)
        if (owner := next(owners, None)) is not None and owner is not module:
            synchronized(owner, module.process_group, into=module)


nn.modules.module.register_module_buffer_registration_hook(_keep_renormalizing)
