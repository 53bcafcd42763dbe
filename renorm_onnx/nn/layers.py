"""Batch Renormalization layers (Ioffe 2017, arXiv 1702.03275)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch import distributed as dist

from renorm_onnx.errors import InputError
from renorm_onnx.nn.foreign import adopt_state
from renorm_onnx.nn.functional import renormalize
from renorm_onnx.nn.moments import HALF_TYPES, plain_strides, widen
from renorm_onnx.nn.schedule import Schedule

__all__ = [
    "BatchRenorm",
    "BatchRenorm1d",
    "BatchRenorm2d",
    "BatchRenorm3d",
    "SyncBatchRenorm",
    "freeze_statistics",
]

_STATISTICS = ("running_mean", "running_std")


class BatchRenorm(nn.Module):
    """Batch Renormalization over axis 1, for any rank from 2. The base of all our layers.

    It takes nn.BatchNorm's arguments but is not its subclass: code that finds a BatchNorm reads
    `running_var` and adds `eps`, while `running_std` is a standard deviation with `eps` inside.

    Args:
        momentum: The share of each batch in the running statistics. None averages all batches.
        schedule: The limits on r and d by step. The paper's by default.
        microbatch_size: Normalize each run of this many consecutive examples by itself.
    """

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_std: Tensor
    num_batches_tracked: Tensor

    ranks: tuple[int, ...] | None = None
    track_running_stats = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.01,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        schedule: Schedule | None = None,
        microbatch_size: int | None = None,
    ) -> None:
        super().__init__()
        for holds, demand in (
            (num_features >= 1, f"num_features >= 1, got {num_features}"),
            (eps >= 0, f"eps >= 0, got {eps}"),
            (momentum is None or 0 <= momentum <= 1, f"a momentum from 0 to 1, got {momentum}"),
            (track_running_stats, "track_running_stats=True: r and d come from those statistics"),
            (isinstance(schedule, Schedule | None), f"a Schedule as schedule, got {schedule!r}"),
            (
                microbatch_size is None or (microbatch_size >= 1 and microbatch_size % 1 == 0),
                f"a whole microbatch_size >= 1, got {microbatch_size}",
            ),
        ):
            if not holds:
                raise InputError(f"{type(self).__name__} needs {demand}")
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.schedule = schedule or Schedule()
        self.microbatch_size = microbatch_size and int(microbatch_size)
        self.frozen = False
        self.clip_counts: Tensor | None = None  # Set by track_clipping.
        self.wrapper: Any = None  # Set by convert: what a BatchNorm subclass did around its norm.

        vector = torch.empty(num_features, device=device, dtype=dtype)
        for name, present in (("weight", affine), ("bias", affine and bias)):
            self.register_parameter(name, nn.Parameter(vector.clone()) if present else None)
        for name in _STATISTICS:
            self.register_buffer(name, widen(vector.clone()))
        self.register_buffer("num_batches_tracked", torch.tensor(0, device=device))
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the statistics, and restart the schedule with them."""
        self.running_mean.zero_()
        self.running_std.fill_(1)
        self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def limits(self) -> tuple[float, float]:
        """The (r_max, d_max) that the next training step will use."""
        return self.schedule.limits(int(self.num_batches_tracked))

    def peers(self) -> Any:
        """The process group that shares each batch, if there is one."""
        return None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize x. `mask`, shaped like x without its channels, is False on padding."""
        if isinstance(x, fx.Proxy):  # Stay one node under torch.fx, as nn.BatchNorm does.
            tracer: Any = x.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (x, mask), {})
        if self.wrapper is not None:
            return self.wrapper(self, x, mask)
        return self.normalize(x, mask)

    def normalize(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """All of the layer's arithmetic, in either mode."""
        rank = x.dim()
        if rank < 2 or (self.ranks is not None and rank not in self.ranks):
            expected = " or ".join(f"{n}D" for n in self.ranks) if self.ranks else "at least 2D"
            raise InputError(f"expected {expected} input (got {rank}D input)")
        weight, bias = self.weight, self.bias
        if weight is None or bias is None or not x.dtype is weight.dtype is torch.float32:
            weight, bias = self._wide_parameters(x)
        if self.training and not self.frozen:
            if x.shape[1] != self.num_features:
                raise InputError(
                    f"expected {self.num_features} channels on axis 1 (got shape {tuple(x.shape)})"
                )
            return renormalize(self, x, weight, bias, None if mask is None else fit_mask(mask, x))
        return self._infer(x, weight, bias)

    def _infer(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, std = self.running_mean, self.running_std
        exporting = torch.jit.is_tracing() or torch.compiler.is_exporting()
        if torch.is_grad_enabled() and not exporting:
            mean, std = mean.clone(), std.clone()  # A training call may move them before backward.
            x = x if torch.compiler.is_compiling() else plain_strides(x)
        vectors = [weight / std, bias, mean, torch.ones_like(std)]
        if exporting:  # ONNX optimizers turn a norm of mixed types into an invalid model.
            vectors = [v if v.dtype == x.dtype else v.to(x.dtype) for v in vectors]
        scale, bias, mean, ones = vectors
        cudnn = x.is_cuda and torch.backends.cudnn.enabled
        return torch.batch_norm(x, scale, bias, mean, ones, False, 0.0, 0.0, cudnn)

    def _wide_parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weight and bias in the type of the statistics, with stand-ins for absent ones."""
        std, weight, bias = self.running_std, self.weight, self.bias
        if std.dtype != (torch.float32 if x.dtype in HALF_TYPES else x.dtype):
            raise InputError(f"a layer with {std.dtype} statistics cannot take {x.dtype} input")
        return (
            torch.ones_like(std) if weight is None else widen(weight),
            torch.zeros_like(std) if bias is None else widen(bias),
        )

    def extra_repr(self) -> str:
        text = f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"
        text += f", affine={self.affine}, schedule={self.schedule}"
        if self.affine and self.bias is None:
            text += ", bias=False"
        if self.microbatch_size is not None:
            text += f", microbatch_size={self.microbatch_size}"
        return f"{text}, frozen=True" if self.frozen else text

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the statistics in float32 under half(): there a 1% update would round to nothing."""
        before = {name: getattr(self, name) for name in _STATISTICS}
        super()._apply(fn, recurse)
        for name, exact in before.items():
            if (cast := getattr(self, name)).dtype in HALF_TYPES:
                setattr(self, name, exact.to(cast.device, torch.float32))
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        adopt_state(state_dict, prefix, self.eps, self.affine, self.schedule.end)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class BatchRenorm1d(BatchRenorm):
    """Batch Renormalization of (N, C) or (N, C, L) input. See BatchRenorm for the arguments."""

    ranks = (2, 3)


class BatchRenorm2d(BatchRenorm):
    """Batch Renormalization of (N, C, H, W) input. See BatchRenorm for the arguments."""

    ranks = (4,)


class BatchRenorm3d(BatchRenorm):
    """Batch Renormalization of (N, C, D, H, W) input. See BatchRenorm for the arguments."""

    ranks = (5,)


class SyncBatchRenorm(BatchRenorm):
    """Batch Renormalization of the joined batch of all processes in `process_group`.

    Batches may differ in size, or be empty. Outside torch.distributed it is an ordinary layer.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.01,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        schedule: Schedule | None = None,
    ) -> None:
        shared = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*shared, bias=bias, schedule=schedule)
        self.process_group = process_group

    def peers(self) -> Any:
        if not (dist.is_available() and dist.is_initialized()):
            return None
        if self.microbatch_size is not None:
            raise InputError("SyncBatchRenorm joins batches, so it cannot have a microbatch_size")
        group = dist.group.WORLD if self.process_group is None else self.process_group
        return group if dist.get_world_size(group) > 1 else None


def fit_mask(mask: Tensor, x: Tensor) -> Tensor:
    """A user's mask as booleans, with the shape of x but one channel."""
    shape = (x.shape[0], 1, *x.shape[2:])
    fitted = mask.unsqueeze(1) if mask.dim() == x.dim() - 1 else mask
    if fitted.shape != shape:
        raise InputError(
            f"input of shape {tuple(x.shape)} needs a mask of shape {(shape[0], *shape[2:])} "
            f"or {shape} (got {tuple(mask.shape)})"
        )
    return fitted.to(x.device, torch.bool)


def freeze_statistics(model: nn.Module, frozen: bool = True) -> nn.Module:
    """Make the BatchRenorm layers of `model` use fixed statistics even after `model.train()`.

    Their weights and biases go on learning. `frozen=False` undoes it.
    """
    layers = [module for module in model.modules() if isinstance(module, BatchRenorm)]
    if not layers:
        raise InputError("the model has no BatchRenorm layer to freeze; convert it first")
    for layer in layers:
        layer.frozen = frozen
    return model
