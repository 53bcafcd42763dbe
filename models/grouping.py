"""Batches that are normalized in small groups, and the BatchNorm baseline for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

BATCH = 32


class GroupedBatchNorm(nn.BatchNorm2d):
    """PyTorch's own batch norm on each group of examples, with one update for the batch."""

    def __init__(self, channels: int, group: int) -> None:
        super().__init__(channels, momentum=0.01)
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        groups = len(x) // self.group
        vectors: Any = self.running_mean, self.running_var, self.weight, self.bias
        mean, var, weight, bias = (vector.repeat(groups) for vector in vectors)
        x = x.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2)
        y = nn.functional.batch_norm(x, mean, var, weight, bias, True, 0.01, self.eps)
        for running, moved in zip(vectors, (mean, var), strict=False):
            running.copy_(moved.view(groups, -1).mean(0))
        return y.unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 1)


def draw_batches(
    labels: np.ndarray, seed: int, *, size: int = BATCH, group: int = 8, kinds: int | None = None
) -> Iterator[np.ndarray]:
    """Rows for each batch. With `kinds`, each group holds that many labels in equal parts."""
    random = np.random.default_rng(seed)
    by_label = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    while True:
        if kinds is None:
            yield random.integers(len(labels), size=size)
        else:
            chosen = [
                random.choice(by_label[label], group // kinds)
                for _ in range(size // group)
                for label in random.choice(len(by_label), kinds, replace=False)
            ]
            yield np.concatenate(chosen)
