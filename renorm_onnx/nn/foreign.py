"""Reading the state of other libraries' norms, without importing those libraries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from renorm_onnx.nn.moments import widen
from renorm_onnx.nn.schedule import Schedule

__all__ = ["Source", "adopt_state", "read_source"]

_SB3_NAMES = {
    "scale": "weight",
    "ra_mean": "running_mean",
    "ra_var": "running_var",
    "steps": "num_batches_tracked",
}


@dataclass
class Source:
    """A norm of any library, in our terms."""

    base: type  # The class whose forward is known to be the norm and nothing more.
    ranks: tuple[int, ...] | None
    weight: Any
    bias: Any
    mean: Tensor
    std: Tensor
    steps: int
    trained: bool
    schedule: Schedule
    own_names: set[str]  # The attributes that the fields above replace.


def read_source(module: Any) -> Source | None:
    """What `module` holds, if it is a BatchNorm or another library's BatchRenorm."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return _from_batchnorm(module)
    # Known by their attributes, since people also copy these layers into their own code.
    for names, reader in _READERS:
        if all(hasattr(module, name) for name in names.split()):
            definers = [cls for cls in type(module).__mro__[:-2] if "forward" in vars(cls)]
            return reader(module, definers[-1], set(names.split())) if definers else None
    return None


def _from_batchnorm(module: Any) -> Source:
    base = nn.SyncBatchNorm
    if not isinstance(module, base):
        base = nn.modules.batchnorm._BatchNorm  # type: ignore[assignment]
    ranks = {
        nn.BatchNorm1d._check_input_dim: (2, 3),
        nn.BatchNorm2d._check_input_dim: (4,),
        nn.BatchNorm3d._check_input_dim: (5,),
    }.get(type(module)._check_input_dim)
    state = _from_variance(
        module.running_mean, module.running_var, module.num_batches_tracked, module.eps
    )
    names = {"running_var", "track_running_stats"}
    return Source(base, ranks, module.weight, module.bias, *state, Schedule(), names)


def _from_torchrl(module: Any, base: type, names: set[str]) -> Source:
    state = _from_variance(
        module.running_mean, module.running_var, module.num_batches_tracked, module.eps
    )
    end = module.warmup_steps
    start = 0 if getattr(module, "smooth", False) else end
    schedule = Schedule(module.max_r, module.max_d, start, end, end)
    return Source(base, None, module.weight, module.bias, *state, schedule, names | {"smooth"})


def _from_sb3(module: Any, base: type, names: set[str]) -> Source:
    state = _from_variance(module.ra_mean, module.ra_var, module.steps, module.eps)
    schedule = Schedule(module.rmax, module.dmax, *[module.warmup_steps] * 3)
    weight, bias = (module.scale, module.bias) if module.affine else (None, None)
    return Source(base, (2, 3), weight, bias, *state, schedule, names)


def _from_avalanche(module: Any, base: type, names: set[str]) -> Source:
    # Its statistics are not buffers, so they miss the model's moves between devices and types.
    like = widen(module.gamma)
    mean, std = (
        t.detach().flatten().to(like) for t in (module.running_avg_mean, module.running_avg_std)
    )
    trained = std.is_meta or bool(std.any())
    if not trained:  # It starts from a sigma of zero, which has no finite inference output.
        mean, std = torch.zeros_like(mean), torch.ones_like(std)
    schedule = Schedule(module.max_r_max, module.max_d_max)
    names |= {"r_max", "d_max", "r_max_inc_step", "d_max_inc_step"}
    return Source(base, (4,), module.gamma, module.beta, mean, std, 0, trained, schedule, names)


_READERS = (
    ("running_mean running_var max_r max_d warmup_steps", _from_torchrl),
    ("ra_mean ra_var steps scale rmax dmax warmup_steps", _from_sb3),
    ("running_avg_mean running_avg_std gamma beta max_r_max max_d_max", _from_avalanche),
)


def _from_variance(
    mean: Tensor, var: Tensor, count: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, int, bool]:
    """Mean, sigma, steps, and whether the statistics have seen data."""
    mean, std = widen(mean.detach()), (widen(var.detach()) + eps).sqrt()
    if var.is_meta:
        return mean, std, 0, False
    steps = 0 if count is None else int(count)
    # Many published checkpoints have lost their count.
    return mean, std, steps, bool(steps or mean.any() or (var != 1).any())


def adopt_state(
    state: dict[str, Any], prefix: str, eps: float, affine: bool, schedule_end: int
) -> None:
    """Rewrite one layer's entries from BatchNorm's, torchrl's or sb3-contrib's form to ours."""
    if f"{prefix}ra_var" in state:
        for unused in () if affine else ("scale", "bias"):  # sb3-contrib saves them regardless.
            state.pop(prefix + unused, None)
        for theirs, ours in _SB3_NAMES.items():
            if prefix + theirs in state:
                state[prefix + ours] = state.pop(prefix + theirs)
    mean, var, std, count = (
        prefix + name
        for name in ("running_mean", "running_var", "running_std", "num_batches_tracked")
    )
    if mean in state and var in state and std not in state:
        converted = _from_variance(state[mean], state.pop(var), state.get(count), eps)
        state[mean], state[std], steps, trained = converted
        position = max(steps, schedule_end) if trained else 0
        state[count] = torch.tensor(position, device=state[mean].device)
    for key in (mean, std):
        if isinstance(state.get(key), Tensor):
            state[key] = widen(state[key])  # load_state_dict(assign=True) keeps the stored type.
