"""An MLP and a small CNN, with the norm before or after each activation."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from models.norms import norm_factory


def _activate(norm: nn.Module, after_activation: bool) -> list[nn.Module]:
    return [nn.ReLU(), norm] if after_activation else [norm, nn.ReLU()]


def mlp(
    norm: str = "brn",
    *,
    features: int = 64,
    widths: Sequence[int] = (256, 256),
    classes: int = 10,
    after_activation: bool = False,
    **norm_options: Any,
) -> nn.Sequential:
    """For input of shape (N, features), or any shape that flattens to it."""
    make_norm = norm_factory(norm, images=False, **norm_options)
    sizes = (features, *widths)
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, width in pairwise(sizes):
        layers.append(nn.Linear(fan_in, width, bias=after_activation or norm == "none"))
        layers += _activate(make_norm(width), after_activation)
    return nn.Sequential(*layers, nn.Linear(sizes[-1], classes))


def cnn(
    norm: str = "brn",
    *,
    channels: int = 1,
    widths: Sequence[int] = (16, 32, 64),
    classes: int = 10,
    grid: int = 1,
    after_activation: bool = False,
    **norm_options: Any,
) -> nn.Sequential:
    """3x3 convolutions, each but the first with stride 2, then pooling to `grid` x `grid`.

    Takes images from 8x8 up. With `after_activation` a norm can only fold into the next
    convolution, which must be unpadded for that, so only the first one pads, by 2.
    """
    make_norm = norm_factory(norm, images=True, **norm_options)
    bias = after_activation or norm == "none"
    layers: list[nn.Module] = []
    for index, (fan_in, width) in enumerate(pairwise((channels, *widths))):
        padding = (0 if index else 2) if after_activation else 1
        layers.append(nn.Conv2d(fan_in, width, 3, 2 if index else 1, padding, bias=bias))
        layers += _activate(make_norm(width), after_activation)
    head = nn.AdaptiveAvgPool2d(grid), nn.Flatten(), nn.Linear(widths[-1] * grid**2, classes)
    return nn.Sequential(*layers, *head)
