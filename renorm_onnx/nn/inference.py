"""Eval mode: BatchNorm's own kernel on the running statistics."""

from __future__ import annotations

import torch
from torch import Tensor

from renorm_onnx import torch_internals
from renorm_onnx.nn.functional import is_traced
from renorm_onnx.nn.moments import plain_strides, widen
from renorm_onnx.nn.sigma import sigma_of

__all__ = ["Loan", "infer"]


class Loan:
    """Aliases of the statistics, for a backward pass to keep.

    A training call may move the statistics before that pass runs. It calls the loan in first,
    which gives the aliases memory of their own. So eval calls need no copy.
    """

    def __init__(self) -> None:
        self._aliases: tuple[Tensor, ...] = ()

    def lend(self, mean: Tensor, var: Tensor) -> tuple[Tensor, ...]:
        aliases = self._aliases
        if [alias.data_ptr() for alias in aliases] != [mean.data_ptr(), var.data_ptr()]:
            aliases = self._aliases = mean.data, var.data
        return aliases

    def call_in(self) -> None:
        if not torch.compiler.is_compiling() and self._aliases:
            aliases, self._aliases = self._aliases, ()
            for alias in aliases:
                alias.data = alias.clone()


def infer(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    loan: Loan,
) -> Tensor:
    exporting = torch.jit.is_tracing() or torch_internals.is_exporting()
    if exporting and x.dtype != var.dtype:
        # ONNX optimizers break a norm of mixed types, and the variance may not fit a half type.
        scale = (1 if weight is None else weight) / sigma_of(var, eps)
        bias = torch.zeros_like(var) if bias is None else bias
        weight, bias, mean, var = (v.to(x.dtype) for v in (scale, bias, mean, torch.ones_like(var)))
        eps = 0.0
    elif torch.is_grad_enabled() and not exporting:
        if is_traced(x) or type(var) is not Tensor or var.is_meta:
            mean, var = mean.clone(), var.clone()
        else:
            x, (mean, var) = plain_strides(x), loan.lend(mean, var)
    if weight is not None and weight.dtype != var.dtype:  # half() leaves the statistics wide.
        weight, mean, var = widen(weight), widen(mean), widen(var)
        bias = None if bias is None else widen(bias)
    cudnn = x.is_cuda and torch.backends.cudnn.enabled
    return torch.batch_norm(x, weight, bias, mean, var, False, 0.0, eps, cudnn)
