"""Swapping a model's norms for ours, and back."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from renorm_onnx.errors import InputError
from renorm_onnx.nn.foreign import ForeignNorm, is_frozen_batchnorm, read_norm
from renorm_onnx.nn.layers import (
    AnyBatchNorm,
    BatchRenorm,
    BatchRenorm1d,
    BatchRenorm2d,
    BatchRenorm3d,
    SyncBatchRenorm,
    check_options,
)
from renorm_onnx.nn.pace import DEFAULT_MOMENTUM
from renorm_onnx.nn.schedule import Schedule
from renorm_onnx.nn.subclasses import OriginalForward, check_kept, wrapper_for
from renorm_onnx.nn.syncing import synchronized

__all__ = ["AnyRankBatchNorm", "convert", "to_batchnorm"]

Selection = str | Iterable[str] | Callable[[str, nn.Module], bool]


class AnyRankBatchNorm(nn.BatchNorm1d):
    """What a layer that took any rank, like torchrl's, goes back to."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


_BY_RANKS: dict[Any, tuple[type[BatchRenorm], Any]] = {
    None: (BatchRenorm1d, AnyRankBatchNorm),
    (2, 3): (BatchRenorm1d, nn.BatchNorm1d),
    (4,): (BatchRenorm2d, nn.BatchNorm2d),
    (5,): (BatchRenorm3d, nn.BatchNorm3d),
}
_OUR_SETTINGS = {
    *("ranks", "schedule", "microbatch_size", "frozen", "clip_counts", "wrapper", "_loan"),
    *("first_count", "settles_to", "saved_names", "unused_scale", "unused_bias"),
}
_BATCHNORM_MOMENTUM = 0.1
_STEPS_TO_SETTLE = 50  # At that momentum, the initial statistics then have a share below 1%.


def convert(
    model: nn.Module,
    *,
    schedule: Schedule | None = None,
    momentum: float | None = None,
    microbatch_size: int | None = None,
    sync: bool = False,
    process_group: Any = None,
    skip_warmup: bool | None = None,
    only: Selection | None = None,
    include_frozen: bool = False,
) -> nn.Module:
    """Replace each BatchNorm, and each torchrl, sb3-contrib or Avalanche BRN layer, with ours.

    The model is changed in place and returned; if it is itself a norm, the new layer is returned.
    Eval outputs, state-dict keys and tensors stay the same. If a layer cannot be converted, an
    InputError names it and nothing is changed. The options also reach layers that are ours already.

    Args:
        schedule: By default another library's BRN keeps its own, and BatchNorm gets ours.
        momentum: By default the source's, unless it and the schedule were left at their defaults.
        microbatch_size: As for the layers.
        sync: Make every norm a SyncBatchRenorm over `process_group`.
        skip_warmup: True starts layers with trained statistics at the end of their schedule, and
            False starts all at step 0. By default a BRN layer keeps its position, and a trained
            BatchNorm skips the warm-up only of a schedule that you give.
        only: The part of the model to convert: submodules by name, with `*` as a wildcard, or a
            function of a name and a module.
        include_frozen: Convert FrozenBatchNorm layers too, into ones that train.
    """
    check_options(momentum, schedule, microbatch_size)
    is_chosen = _chooser(model, only)
    flattened: dict[int, nn.Parameter] = {}
    reached: list[tuple[BatchRenorm, nn.Module]] = []  # Each of our layers, and what it was.
    frozen: list[str] = []

    def replacement(name: str, module: Any) -> nn.Module | None:
        if not is_chosen(name, module):
            return None
        if is_frozen_batchnorm(module) and not include_frozen:
            frozen.append(name or type(module).__name__)
            return None
        layer = module if isinstance(module, BatchRenorm) else _ours(module, schedule, flattened)
        if layer is None:
            return None
        was_synchronized = isinstance(module, nn.SyncBatchNorm | SyncBatchRenorm)
        if (sync or was_synchronized) and microbatch_size is not None:
            raise InputError("a layer cannot both join batches and split them into microbatches")
        is_done = isinstance(layer, SyncBatchRenorm) and process_group is None
        if (sync or was_synchronized) and not is_done:
            layer = synchronized(layer, process_group or getattr(module, "process_group", None))
        reached.append((layer, module))
        return None if layer is module else layer

    model = _replace_all(model, replacement)
    for layer, source in reached:
        _configure(layer, schedule, momentum, microbatch_size)
        _position(layer, source, skip_warmup)
    for module in model.modules():
        # CrossQ finds its norms by class, and would leave ours in the wrong mode without a word.
        if hasattr(module, "set_bn_training_mode"):
            vars(module)["set_bn_training_mode"] = functools.partial(_set_norm_mode, module)

    options = (schedule, momentum, microbatch_size, skip_warmup)
    if frozen:
        warnings.warn(
            f"convert left {len(frozen)} FrozenBatchNorm layers as they are "
            f"({', '.join(frozen[:3])}{', ...' if frozen[3:] else ''}); "
            "include_frozen=True converts them into layers that train",
            stacklevel=2,
        )
    elif all(layer is source and options == (None,) * 4 for layer, source in reached):
        cause = "its norms are BatchRenorm layers already" if reached else "it found no BatchNorm"
        warnings.warn(f"convert converted nothing: {cause}", stacklevel=2)
    return model


def to_batchnorm(model: nn.Module) -> nn.Module:
    """Replace each of our layers with the nn.BatchNorm that has the same eval outputs.

    Works in place, like `convert`. A converted subclass gets its class back.
    """
    return _replace_all(
        model, lambda _, m: _as_batchnorm(m) if isinstance(m, BatchRenorm) else None
    )


def _chooser(model: nn.Module, only: Selection | None) -> Callable[[str, nn.Module], bool]:
    if only is None or callable(only):
        if isinstance(only, nn.Module):
            raise InputError("`only` takes names; to convert one submodule, pass it as the model")
        return only or (lambda *_: True)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    chosen: set[int] = set()
    for pattern in [only] if isinstance(only, str) else only:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(f"the model has no submodule named {pattern!r}")
        chosen.update(id(m) for name in matches for m in model.get_submodule(name).modules())
    return lambda _, module: id(module) in chosen


def _ours(
    module: Any, schedule: Schedule | None, flattened: dict[int, nn.Parameter]
) -> BatchRenorm | None:
    """Our layer around the tensors of `module`, which is not changed."""
    if (source := _checked_source(module)) is None:
        return None
    state, schedule = source.state, schedule or source.schedule
    mean = state["running_mean"]
    layer = _BY_RANKS[source.ranks][0](
        len(mean), source.eps, affine=state["weight"] is not None, device="meta", schedule=schedule
    )
    # A cumulative average would stop adapting, and BatchNorm's default is nobody's choice.
    if source.momentum is not None and (schedule or source.momentum != _BATCHNORM_MOMENTUM):
        layer.momentum = float(source.momentum)
        layer.settles_to = None if schedule else layer.momentum or None
    layer.track_running_stats = getattr(module, "track_running_stats", True)
    layer.ranks, layer.saved_names = source.ranks, source.saved_names
    if state["num_batches_tracked"] is None:
        state["num_batches_tracked"] = mean.new_zeros((), dtype=torch.int64)
    for name, tensor in state.items():
        if isinstance(tensor, nn.Parameter) and tensor.dim() > 1:
            vector = nn.Parameter(tensor.detach().flatten(), tensor.requires_grad)
            state[name] = flattened.setdefault(id(tensor), vector)
    layer.wrapper = wrapper_for(module, source.base)
    _carry_over(module, layer, state, source.own_names)
    layer.__setstate__(layer.__getstate__())  # Takes on the class of a wrapper's origin.
    by_attributes = not isinstance(module, AnyBatchNorm)
    if isinstance(layer.wrapper, OriginalForward) or (by_attributes and not mean.is_meta):
        check_kept(module, layer)
    return layer


def _checked_source(module: nn.Module) -> ForeignNorm | None:
    if isinstance(module, torch.jit.ScriptModule):
        if "BatchNorm" in module.original_name or "BatchRenorm" in module.original_name:
            raise InputError("it is compiled to TorchScript")
        return None
    if isinstance(module, AnyBatchNorm):
        if module.running_var is None:
            raise InputError("it keeps no running statistics")
        if nn.parameter.is_lazy(module.running_var):
            raise InputError("it is lazy; run the model once first")
        if hasattr(module, "activation_post_process") or hasattr(module, "zero_point"):
            raise InputError("it is quantized, or prepared to be as a layer of its own")
    return read_norm(module)


def _configure(
    layer: BatchRenorm, schedule: Schedule | None, momentum: Any, microbatch_size: int | None
) -> None:
    if schedule is not None:
        if not layer.num_batches_tracked.is_meta:
            layer.num_batches_tracked.fill_(layer.step)
        layer.schedule, layer.first_count, layer.settles_to = schedule, 0, None
    if momentum == "auto":
        layer.momentum = DEFAULT_MOMENTUM
        layer.settles_to = DEFAULT_MOMENTUM if layer.first_count else None
    elif momentum is not None:
        layer.momentum, layer.settles_to = float(momentum), None
    if microbatch_size is not None:
        layer.microbatch_size = int(microbatch_size)


def _position(layer: BatchRenorm, source: nn.Module, skip_warmup: bool | None) -> None:
    """Set the layer's place in its schedule."""
    count = layer.num_batches_tracked
    if count.is_meta:
        return
    if skip_warmup is False:
        count.zero_()
        return
    steps = int(count)
    # Many published checkpoints have lost their count, and Avalanche keeps none.
    lost_count = not steps and bool(layer.running_mean.any() or (layer.running_var != 1).any())
    if skip_warmup:
        skips = lost_count or steps > 1
    elif isinstance(source, BatchRenorm) or layer.first_count:
        skips = False
    else:
        skips = lost_count or (isinstance(source, AnyBatchNorm) and steps >= _STEPS_TO_SETTLE)
    if skips:
        count.fill_(layer.first_count + max(layer.step, layer.schedule.end))


def _as_batchnorm(layer: BatchRenorm) -> nn.Module:
    if type(layer).forward is not BatchRenorm.forward:
        raise InputError("it overrides the forward of BatchRenorm")
    kind = nn.SyncBatchNorm if isinstance(layer, SyncBatchRenorm) else _BY_RANKS[layer.ranks][1]
    norm = kind(layer.num_features, layer.eps, layer.momentum, layer.affine, device="meta")
    mean, var, count = layer.running_mean, layer.running_var, layer.num_batches_tracked
    dtype = (var if layer.weight is None else layer.weight).dtype
    if not var.is_meta and (var.to(dtype).isinf() & var.isfinite()).any():
        raise InputError(f"its variance overflows {dtype}")
    state = {
        "weight": layer.weight,
        "bias": layer.bias,
        "running_mean": mean.to(dtype),
        "running_var": var.to(dtype),
        "num_batches_tracked": count - layer.first_count * (count >= layer.first_count),
    }
    norm.track_running_stats = layer.track_running_stats
    if isinstance(layer, SyncBatchRenorm):
        norm.process_group = layer.process_group
    _carry_over(layer, norm, state, _OUR_SETTINGS)
    if layer.wrapper is not None:
        norm.__class__ = layer.wrapper.origin
    norm.training = layer.training and not layer.frozen
    return norm


def _carry_over(old: nn.Module, new: nn.Module, state: dict[str, Any], replaced: set[str]) -> None:
    """Hand on the tensors, and all that is not the norm's own: mode, hooks, children, extras."""
    for name, value in state.items():
        if name in vars(old) and name in new._parameters:
            del new._parameters[name]  # Pruned: a hook recomputes it from another parameter.
        else:
            setattr(new, name, value)
    plumbing = vars(nn.Module())
    for name, value in vars(old).items():
        if name in ("_parameters", "_buffers", "_modules"):
            store = getattr(new, name)
            store.update({k: v for k, v in value.items() if k not in replaced and k not in store})
        elif name in plumbing:
            vars(new)[name] = value  # The same dictionaries, so that hook handles keep working.
        elif name not in replaced and name != "_compiled_call_impl":
            vars(new).setdefault(name, value)


def _replace_all(
    model: nn.Module, replacement: Callable[[str, Any], nn.Module | None]
) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, got {type(model).__name__}")
    replacements, faults = {}, []
    for name, module in model.named_modules():
        try:
            if (new := replacement(name, module)) is not None:
                replacements[id(module)] = new
        except InputError as error:
            faults.append(f"{name or 'the model'} ({type(module).__name__}): {error}")
    if faults:
        raise InputError(f"nothing was changed, because of {'; '.join(faults)}")
    for parent in [*model.modules(), *replacements.values()]:
        for name, child in list(parent._modules.items()):
            if id(child) in replacements:
                parent._modules[name] = replacements[id(child)]
    return replacements.get(id(model), model)


def _set_norm_mode(model: nn.Module, mode: bool) -> None:
    type(model).set_bn_training_mode(model, mode)  # type: ignore[attr-defined]
    for module in model.modules():
        if isinstance(module, AnyBatchNorm):
            module.train(mode)
