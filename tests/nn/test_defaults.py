"""The default schedule and momentum, and how a checkpoint tells our statistics from BatchNorm's."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from renorm_onnx.nn import BatchRenorm1d, Schedule, convert, to_batchnorm
from tests.nn.paper import Paper, assert_exact, call, outcome

pytestmark = pytest.mark.usefixtures("device", "branch")


def train(layer, steps):
    for _ in range(steps):
        layer(2 * torch.randn(6, 4).double() + 1)
    return layer


def fresh(**options):
    return BatchRenorm1d(4, dtype=torch.float64, **options)


@pytest.mark.parametrize("step", [0, 1, 49, 51, 200, 400, 989, 991, 1200])
def test_each_step_is_the_papers_at_the_documented_limits_and_rate(step):
    layer, x = train(fresh(), step), 9 * torch.randn(6, 4).double() + 20
    paper = Paper(layer)
    paper.r_max, paper.d_max = Schedule(3, 5, 50, 500, 300).limits(step)
    paper.momentum = max(0.01, 1 / (1 + step / 10))
    assert_exact(outcome(layer, call, x)[:3], outcome(paper, call, x)[:3])
    assert_exact((layer.running_mean, layer.running_var), (paper.running_mean, paper.running_var))


@pytest.mark.parametrize(
    ("options", "rate"), [({"momentum": 0.01}, 0.01), ({"schedule": Schedule()}, 0.01), ({}, 1)]
)
def test_only_the_defaults_together_start_fast(options, rate):
    layer, x = fresh(**options), torch.randn(6, 4).double()
    layer(x)
    assert_exact(layer.running_mean, rate * x.mean(0))


def through_safetensors(source, target):
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())))
    return target


def tensor_by_tensor(source, target):
    """As accelerate and transformers load: behind the module's back."""
    for name, tensor in source.state_dict().items():
        getattr(target, name).data.copy_(tensor)
    return target


@pytest.mark.parametrize("load", [through_safetensors, tensor_by_tensor])
def test_our_checkpoints_resume_and_batchnorms_start_anew(load):
    layer, x = train(fresh(), 120), 5 * torch.randn(6, 4).double()
    assert_exact(outcome(load(layer, fresh()), call, x), outcome(layer, call, x))
    norm = train(nn.BatchNorm1d(4).double(), 120)
    loaded, converted = load(norm, train(fresh(), 70)), convert(copy.deepcopy(norm))
    assert loaded.step == 0
    assert_exact(outcome(loaded, call, x), outcome(converted, call, x))
    assert_exact(loaded.running_mean, x.mean(0))


def test_the_position_carries_over_to_other_schedules_and_to_batchnorm():
    layer = train(fresh(), 7)
    assert through_safetensors(layer, fresh(schedule=Schedule())).num_batches_tracked == 7
    assert to_batchnorm(layer).num_batches_tracked == 7
