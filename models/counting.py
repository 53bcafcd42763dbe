"""Counting the operators of a step. On an accelerator, each is a kernel launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in str(func):  # These launch nothing.
            self.kernels.append(f"{func} {getattr(result, 'dtype', '')}")
        return result


def kernels_of_a_step(layer: nn.Module, x: Tensor) -> list[str]:
    """Each operator of a forward and backward pass after the first, with its result's type."""
    x, grad = x.detach().requires_grad_(), torch.ones_like(x)
    for _ in range(2):
        with _Recorder() as recorder:
            torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
    return recorder.kernels
