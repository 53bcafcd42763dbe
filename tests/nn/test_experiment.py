"""The parts of tools/reproduce_paper.py that decide whether its comparison is fair."""

import numpy as np
import pytest
import torch
from torch import nn

from tools.reproduce_paper import BATCH, MOMENTUM, SETTINGS, GroupedBatchNorm, draw_batches


def test_the_baseline_is_batchnorm_on_each_group():
    x, grouped = 2 * torch.randn(6, 3, 4, 4) + 1, GroupedBatchNorm(3, group=2)
    norms = [nn.BatchNorm2d(3, momentum=MOMENTUM) for _ in range(3)]
    expected = torch.cat([norm(part) for norm, part in zip(norms, x.split(2), strict=True)])
    torch.testing.assert_close(grouped(x), expected)
    torch.testing.assert_close(grouped.running_var, sum(norm.running_var for norm in norms) / 3)


@pytest.mark.parametrize("setting", [setting for setting in SETTINGS if setting.labels])
def test_each_group_has_the_stated_number_of_labels(setting):
    labels = np.arange(500) % 10
    groups = labels[next(draw_batches(labels, setting, seed=0))].reshape(-1, setting.group)
    assert groups.size == BATCH and {len(set(group)) for group in groups} == {setting.labels}
