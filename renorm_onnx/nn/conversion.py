"""Swapping a model's norms for ours, and back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from renorm_onnx.errors import InputError
from renorm_onnx.nn.foreign import Source, read_source
from renorm_onnx.nn.layers import (
    BatchRenorm,
    BatchRenorm1d,
    BatchRenorm2d,
    BatchRenorm3d,
    SyncBatchRenorm,
)
from renorm_onnx.nn.schedule import Schedule
from renorm_onnx.nn.subclasses import OriginalForward, check_kept, wrapper_for

__all__ = ["AnyRankBatchNorm", "convert", "to_batchnorm"]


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
_OUR_SETTINGS = {"ranks", "schedule", "microbatch_size", "frozen", "clip_counts", "wrapper"}


def convert(
    model: nn.Module,
    *,
    schedule: Schedule | None = None,
    momentum: float | None = None,
    microbatch_size: int | None = None,
    sync: bool = False,
    process_group: Any = None,
    skip_warmup: bool = True,
) -> nn.Module:
    """Replace each BatchNorm, and each torchrl, sb3-contrib or Avalanche BRN layer, with ours.

    The model is changed in place and returned; if it is itself a norm, the new layer is returned.
    Eval outputs stay the same. If a layer cannot be converted, an InputError names it and
    nothing is changed.

    Args:
        schedule, momentum: For the new layers. By default each keeps what its source had.
        microbatch_size: For the new layers.
        sync: Make every norm, ours included, a SyncBatchRenorm over `process_group`.
        skip_warmup: Start layers with trained statistics at the end of their schedule.
    """
    flattened: dict[int, nn.Parameter] = {}

    def as_vector(parameter: Any) -> Any:
        if parameter is None or parameter.dim() == 1:
            return parameter
        vector = nn.Parameter(parameter.detach().flatten(), parameter.requires_grad)
        return flattened.setdefault(id(parameter), vector)

    def replacement(module: Any) -> nn.Module | None:
        if isinstance(module, BatchRenorm):
            return _synchronized(module, process_group) if sync else None
        if (source := _checked_source(module)) is None:
            return None
        rate = module.momentum if momentum is None else momentum
        layer = _BY_RANKS[source.ranks][0](
            len(source.mean),
            module.eps,
            0.01 if rate is None else float(rate),  # A cumulative average would stop adapting.
            source.weight is not None,
            device="meta",
            schedule=schedule or source.schedule,
            microbatch_size=microbatch_size,
        )
        skipped = layer.schedule.end if source.trained else 0
        position = max(source.steps, skipped) if skip_warmup else 0
        layer.num_batches_tracked = torch.tensor(position, device=source.mean.device)
        layer.running_mean, layer.running_std = source.mean.clone(), source.std.clone()
        layer.ranks, layer.wrapper = source.ranks, wrapper_for(module, source.base)
        _carry_over(
            module, layer, as_vector(source.weight), as_vector(source.bias), source.own_names
        )
        by_attributes = not isinstance(module, nn.modules.batchnorm._BatchNorm)
        if isinstance(layer.wrapper, OriginalForward) or (by_attributes and not source.std.is_meta):
            check_kept(module, layer)
        if isinstance(module, nn.SyncBatchNorm):
            return _synchronized(layer, process_group or module.process_group)
        return _synchronized(layer, process_group) if sync else layer

    model = _replace_all(model, replacement)
    for module in model.modules():
        # CrossQ finds its norms by class, and would leave ours in the wrong mode without a word.
        if hasattr(module, "set_bn_training_mode"):
            vars(module)["set_bn_training_mode"] = functools.partial(_set_norm_mode, module)
    return model


def to_batchnorm(model: nn.Module) -> nn.Module:
    """Replace each of our layers with the nn.BatchNorm that has the same eval outputs.

    Works in place, like `convert`. A converted subclass gets its class back.
    """
    return _replace_all(model, lambda m: _as_batchnorm(m) if isinstance(m, BatchRenorm) else None)


def _checked_source(module: nn.Module) -> Source | None:
    if isinstance(module, torch.jit.ScriptModule):
        if "BatchNorm" in module.original_name or "BatchRenorm" in module.original_name:
            raise InputError("it is compiled to TorchScript")
        return None
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        if module.running_var is None:
            raise InputError("it keeps no running statistics")
        if nn.parameter.is_lazy(module.running_var):
            raise InputError("it is lazy; run the model once first")
    return read_source(module)


def _synchronized(layer: BatchRenorm, process_group: Any) -> BatchRenorm:
    if isinstance(layer, SyncBatchRenorm) and process_group is None:
        return layer
    if layer.microbatch_size is not None:
        raise InputError("a layer cannot both join batches and split them into microbatches")
    if type(layer).forward is not BatchRenorm.forward:
        raise InputError("it overrides the forward of BatchRenorm")
    synchronized = SyncBatchRenorm.__new__(SyncBatchRenorm)
    vars(synchronized).update(vars(layer), ranks=layer.ranks, process_group=process_group)
    return synchronized


def _as_batchnorm(layer: BatchRenorm) -> nn.Module:
    if type(layer).forward is not BatchRenorm.forward:
        raise InputError("it overrides the forward of BatchRenorm")
    kind = nn.SyncBatchNorm if isinstance(layer, SyncBatchRenorm) else _BY_RANKS[layer.ranks][1]
    squares, eps = layer.running_std.double().square(), layer.eps
    if not squares.is_meta and 0 < squares.min() < eps * (1 - 1e-5):
        eps = float(squares.min())  # Or the variance would have to be negative.
    norm = kind(layer.num_features, eps, layer.momentum, layer.affine, device="meta")
    dtype = (layer.running_std if layer.weight is None else layer.weight).dtype
    norm.running_mean = layer.running_mean.to(dtype, copy=True)
    norm.running_var = (squares - eps).clamp(min=0).to(dtype)
    norm.num_batches_tracked = layer.num_batches_tracked.clone()
    if not squares.is_meta and (norm.running_var.isinf() & squares.isfinite()).any():
        raise InputError(f"its variance overflows {dtype}")
    if isinstance(layer, SyncBatchRenorm):
        norm.process_group = layer.process_group
    _carry_over(layer, norm, layer.weight, layer.bias, _OUR_SETTINGS | {"running_std"})
    if layer.wrapper is not None:
        norm.__class__ = layer.wrapper.origin
    norm.training = layer.training and not layer.frozen
    return norm


def _carry_over(old: nn.Module, new: nn.Module, weight: Any, bias: Any, replaced: set[str]) -> None:
    """Hand on the parameters, and all that is not the norm's own: mode, hooks, children, extras."""
    for name, value in (("weight", weight), ("bias", bias)):
        if name in vars(old):  # Pruned: a hook recomputes it from a parameter of another name.
            del new._parameters[name]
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


def _replace_all(model: nn.Module, replacement: Callable[[Any], nn.Module | None]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, got {type(model).__name__}")
    replacements, faults = {}, []
    for name, module in model.named_modules():
        try:
            if (new := replacement(module)) is not None:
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
        if isinstance(module, BatchRenorm | nn.modules.batchnorm._BatchNorm):
            module.train(mode)
