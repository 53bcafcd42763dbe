"""Batch Renormalization layers (Ioffe 2017, arXiv 1702.03275)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self
from weakref import WeakSet

import torch
from torch import Tensor, fx, nn
from torch import distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm

from renorm_onnx.errors import InputError
from renorm_onnx.nn.checkpoints import adopt_pickled, adopt_state, rename_keys
from renorm_onnx.nn.corrections import Running
from renorm_onnx.nn.functional import Training, renormalize
from renorm_onnx.nn.inference import Loan, infer
from renorm_onnx.nn.moments import HALF_TYPES, widen
from renorm_onnx.nn.pace import DEFAULT_MOMENTUM, OWN_COUNT, Rule
from renorm_onnx.nn.schedule import DEFAULT_SCHEDULE, Schedule
from renorm_onnx.nn.sigma import store_sigma, writable_sigma

__all__ = [
    "LIVING",
    "AnyBatchNorm",
    "BatchRenorm",
    "BatchRenorm1d",
    "BatchRenorm2d",
    "BatchRenorm3d",
    "SyncBatchRenorm",
    "check_options",
    "freeze_statistics",
]

Momentum = float | Literal["auto"] | None

LIVING: WeakSet[BatchRenorm] = WeakSet()  # Lets a bare tensor be traced back to its layer.
_STATISTICS = ("running_mean", "running_var")


class BatchRenorm(AnyBatchNorm):
    """Batch Renormalization over axis 1, for any rank from 2. The base of all our layers.

    It is a BatchNorm, with BatchNorm's arguments, state dict and eval mode.

    Args:
        momentum: The share of each batch in the running statistics. None averages all batches.
            "auto" is 0.01, which under the default schedule is approached from 1.
        schedule: The limits on r and d by step. The default suits runs of any length, and starts
            anew on statistics that come from a BatchNorm.
        microbatch_size: Normalize each run of this many consecutive examples by itself.
    """

    running_mean: Any  # None once a tool has stripped the layer of its statistics.
    running_var: Any
    num_batches_tracked: Any

    ranks: tuple[int, ...] | None = None
    track_running_stats = True
    first_count = 0  # The value of `num_batches_tracked` at which the schedule starts.
    settles_to: float | None = None  # While `momentum` has this value, the rate falls to it from 1.
    frozen = False
    clip_counts: Tensor | None = None  # Set by track_clipping.
    wrapper: Any = None  # Set by convert: what a BatchNorm subclass did around its norm.
    saved_names: Mapping[str, str] | None = (
        None  # Set by convert: another library's state-dict keys.
    )

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: Momentum = "auto",
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        schedule: Schedule | None = None,
        microbatch_size: int | None = None,
    ) -> None:
        check_options(momentum, schedule, microbatch_size)
        for holds, demand in (
            (num_features >= 1, f"num_features >= 1, got {num_features}"),
            (eps >= 0, f"eps >= 0, got {eps}"),
            (track_running_stats, "track_running_stats=True: r and d come from those statistics"),
        ):
            if not holds:
                raise InputError(f"{type(self).__name__} needs {demand}")
        rate = DEFAULT_MOMENTUM if isinstance(momentum, str) else momentum
        super().__init__(num_features, eps, rate, affine, True, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self._widen_statistics()
        self.schedule = schedule or DEFAULT_SCHEDULE
        self.microbatch_size = microbatch_size and int(microbatch_size)
        if schedule is None:
            self.first_count = OWN_COUNT
            self.settles_to = rate if momentum == "auto" else None
        self._loan = Loan()
        LIVING.add(self)

    @property
    def running_std(self) -> Tensor:
        """Sigma, with eps inside. Writing to it, or into it, sets `running_var`."""
        return writable_sigma(self.running_var, self.eps)

    @running_std.setter
    def running_std(self, sigma: Tensor) -> None:
        store_sigma(sigma, self.running_var, self.eps)

    @property
    def step(self) -> int:
        """The layer's position in its schedule."""
        return max(int(self.num_batches_tracked) - self.first_count, 0)

    def rule(self) -> Rule:
        """The layer's settings, as the arithmetic takes them."""
        momentum = self.momentum
        settles = momentum is not None and momentum == self.settles_to
        return Rule(
            self.eps, self.schedule, self.first_count, momentum, settles, self.track_running_stats
        )

    def limits(self) -> tuple[float, float]:
        """The (r_max, d_max) that the next training step will use."""
        pace = self.rule().pace(int(self.num_batches_tracked))
        return pace.r_max, pace.d_max

    def peers(self) -> Any:
        """The process group that shares each batch, if there is one."""
        return None

    def reset_running_stats(self) -> None:
        """Forget the statistics and restart the schedule, unless they are frozen for good."""
        if not self.frozen:
            super().reset_running_stats()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize x. `mask`, shaped like x without its channels, is False on padding."""
        if isinstance(x, fx.Proxy):  # Stay one node under torch.fx, as nn.BatchNorm does.
            tracer: Any = x.tracer
            arguments = (x,) if mask is None else (x, mask)
            return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, {})
        if self.wrapper is not None:
            return self.wrapper(self, x, mask)
        return self.normalize(x, mask)

    def normalize(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The norm itself, in either mode, without what a converted subclass adds around it."""
        self._check_input_dim(x)
        buffers: Any = self._buffers  # Module.__getattr__ costs as much as a tensor operation.
        mean, var = buffers["running_mean"], buffers["running_var"]
        weight: Any = self.weight
        bias: Any = self.bias
        if var is None:  # With nothing to correct towards, it is a BatchNorm without statistics.
            return AnyBatchNorm.forward(self, x)
        if self.frozen or not self.training:
            return infer(x, weight, bias, mean, var, self.eps, self._loan)
        if x.shape[1] != self.num_features:
            raise InputError(
                f"expected {self.num_features} channels on axis 1 (got shape {tuple(x.shape)})"
            )
        if weight is None or bias is None or not x.dtype is weight.dtype is var.dtype is _FLOAT:
            weight, bias = self._wide_parameters(x)
        self._loan.call_in()
        running = Running(mean, var, buffers["num_batches_tracked"], self.clip_counts)
        caller = None if torch.compiler.is_compiling() else id(self)
        training = Training(running, self.rule(), self.microbatch_size, self.peers(), caller)
        return renormalize(x, weight, bias, None if mask is None else fit_mask(mask, x), training)

    def extra_repr(self) -> str:
        momentum = "'auto'" if self.rule().settles else self.momentum
        text = f"{self.num_features}, eps={self.eps}, momentum={momentum}, affine={self.affine}"
        extras = {
            "bias=False": self.affine and self.bias is None,
            f"schedule={self.schedule}": self.schedule != DEFAULT_SCHEDULE,
            f"microbatch_size={self.microbatch_size}": self.microbatch_size is not None,
            "frozen=True": self.frozen,
        }
        return ", ".join([text, *(extra for extra, shown in extras.items() if shown)])

    def _check_input_dim(self, input: Tensor) -> None:
        rank = input.dim()
        if rank < 2 or (self.ranks is not None and rank not in self.ranks):
            expected = " or ".join(f"{n}D" for n in self.ranks) if self.ranks else "at least 2D"
            raise InputError(f"expected {expected} input (got {rank}D input)")

    def _wide_parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weight and bias in the type of the statistics, with stand-ins for absent ones."""
        self._widen_statistics()  # FSDP, for one, casts buffers behind the layer's back.
        var, weight, bias = self.running_var, self.weight, self.bias
        if var.dtype != (_FLOAT if x.dtype in HALF_TYPES else x.dtype):
            raise InputError(f"a layer with {var.dtype} statistics cannot take {x.dtype} input")
        return (
            torch.ones_like(var) if weight is None else widen(weight),
            torch.zeros_like(var) if bias is None else widen(bias),
        )

    def _widen_statistics(self) -> None:
        """In a half type, an update of 1% would round to nothing."""
        for statistic in (self.running_mean, self.running_var):
            if statistic.dtype in HALF_TYPES:
                statistic.data = statistic.data.float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the statistics in float32 under half()."""
        before = {name: getattr(self, name) for name in _STATISTICS}
        super()._apply(fn, recurse)
        for name, exact in before.items():
            if exact is not None and (cast := getattr(self, name)).dtype in HALF_TYPES:
                setattr(self, name, exact.to(cast.device, _FLOAT))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rename_keys(destination, prefix, self.saved_names or {})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        names = self.saved_names or {}
        adopt_state(state_dict, prefix, self.eps, self.affine, self.first_count, names)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        own_class = vars(type(self)).get("own_class")  # A blended class has no importable name.
        if own_class is None:
            return super().__reduce_ex__(protocol)
        return object.__new__, (own_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(adopt_pickled(state) | {"_loan": Loan()})
        if self.wrapper is not None:
            self.__class__ = _blend(self.__class__, self.wrapper.origin)  # type: ignore[arg-type]
        LIVING.add(self)


_FLOAT = torch.float32


@functools.cache
def _blend(own_class: Any, origin: Any) -> Any:
    """Ours, and still an `origin`: timm's helpers drop the activation of any other class."""
    if issubclass(own_class, origin):
        return own_class
    return type(own_class.__name__, (own_class, origin), {"own_class": own_class})


class BatchRenorm1d(BatchRenorm, nn.BatchNorm1d):
    """Batch Renormalization of (N, C) or (N, C, L) input. See BatchRenorm for the arguments."""

    ranks = (2, 3)


class BatchRenorm2d(BatchRenorm, nn.BatchNorm2d):
    """Batch Renormalization of (N, C, H, W) input. See BatchRenorm for the arguments."""

    ranks = (4,)


class BatchRenorm3d(BatchRenorm, nn.BatchNorm3d):
    """Batch Renormalization of (N, C, D, H, W) input. See BatchRenorm for the arguments."""

    ranks = (5,)


class SyncBatchRenorm(BatchRenorm, nn.BatchNorm2d):
    """Batch Renormalization of the joined batch of all processes in `process_group`, at any rank.

    Batches may differ in size, or be empty. Outside torch.distributed it is an ordinary layer.
    It is no nn.SyncBatchNorm, which DistributedDataParallel refuses on CPUs. Helpers that look
    for that class look for nn.BatchNorm2d too, and treat the two alike.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: Momentum = "auto",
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


def check_options(momentum: Any, schedule: Any, microbatch_size: Any) -> None:
    for holds, demand in (
        (
            momentum in (None, "auto") or (not isinstance(momentum, str) and 0 <= momentum <= 1),
            f"a momentum from 0 to 1, got {momentum!r}",
        ),
        (isinstance(schedule, Schedule | None), f"a Schedule as schedule, got {schedule!r}"),
        (
            microbatch_size is None or (microbatch_size >= 1 and microbatch_size % 1 == 0),
            f"a whole microbatch_size >= 1, got {microbatch_size}",
        ),
    ):
        if not holds:
            raise InputError(f"a BatchRenorm layer needs {demand}")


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
