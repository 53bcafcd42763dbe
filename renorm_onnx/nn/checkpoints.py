"""Reading stored layers: format 1, which held sigma, and sb3-contrib's names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from renorm_onnx.nn.pace import OWN_COUNT
from renorm_onnx.nn.sigma import variance_of

__all__ = ["adopt_pickled", "adopt_state", "rename_keys", "sb3_names"]


def sb3_names(affine: bool) -> dict[str, str]:
    """sb3-contrib's key for each of ours. It saves its parameters even if it does not use them."""
    parameters = ("weight", "bias") if affine else ("unused_scale", "unused_bias")
    names = {"running_mean": "ra_mean", "running_var": "ra_var", "num_batches_tracked": "steps"}
    return dict(zip(parameters, ("scale", "bias"), strict=True)) | names


def rename_keys(state: dict[str, Any], prefix: str, names: Mapping[str, str]) -> None:
    for old, new in names.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)


def adopt_state(
    state: dict[str, Any],
    prefix: str,
    eps: float,
    affine: bool,
    first_count: int,
    saved_names: Mapping[str, str],
) -> None:
    """Rewrite one layer's entries, in place, for a layer with these settings."""
    if f"{prefix}ra_var" in state:
        rename_keys(state, prefix, {theirs: ours for ours, theirs in sb3_names(affine).items()})
        for unused in {"unused_scale", "unused_bias"} - saved_names.keys():
            state.pop(prefix + unused, None)
    var, std, count = (prefix + n for n in ("running_var", "running_std", "num_batches_tracked"))
    is_format_1 = std in state and var not in state
    if is_format_1:
        state[var] = variance_of(state.pop(std), eps)
    if var in state and count not in state:  # Many published checkpoints have lost their count.
        state[count] = torch.zeros((), dtype=torch.int64, device=state[var].device)
    if isinstance(steps := state.get(count), torch.Tensor) and is_format_1:
        state[count] = steps + first_count
    elif isinstance(steps, torch.Tensor) and not first_count:
        state[count] = steps.long() % OWN_COUNT  # Counted under the default schedule, perhaps.


def adopt_pickled(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled layer's attributes, with a variance in the place of format 1's sigma."""
    if "running_std" not in attributes["_buffers"]:
        return attributes
    buffers = {}
    for name, tensor in attributes["_buffers"].items():
        is_sigma = name == "running_std"
        buffers["running_var" if is_sigma else name] = (
            variance_of(tensor, attributes["eps"]) if is_sigma else tensor
        )
    return attributes | {"_buffers": buffers}
