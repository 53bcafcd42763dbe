"""The parts of the training experiments that decide whether their comparison is fair."""

import numpy as np
import pytest
import torch
from torch import nn

from models.grouping import BATCH, GroupedBatchNorm, draw_batches


def test_the_baseline_is_batchnorm_on_each_group():
    x, grouped = 2 * torch.randn(6, 3, 4, 4) + 1, GroupedBatchNorm(3, group=2)
    norms = [nn.BatchNorm2d(3, momentum=grouped.momentum) for _ in range(3)]
    expected = torch.cat([norm(part) for norm, part in zip(norms, x.split(2), strict=True)])
    torch.testing.assert_close(grouped(x), expected)
    torch.testing.assert_close(grouped.running_var, sum(norm.running_var for norm in norms) / 3)


@pytest.mark.parametrize("kinds", [1, 2])
def test_each_group_has_the_stated_number_of_labels(kinds):
    labels = np.arange(500) % 10
    groups = labels[next(draw_batches(labels, seed=0, kinds=kinds))].reshape(-1, 8)
    assert groups.size == BATCH and {len(set(group)) for group in groups} == {kinds}
