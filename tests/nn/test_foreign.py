import copy

import onnx
import pytest
import torch
from torch import nn

import renorm_onnx
from renorm_onnx.nn import BatchRenorm1d, BatchRenorm2d, Schedule, convert, to_batchnorm
from tests.nn.paper import randomize

close = torch.testing.assert_close


def trained(layer, shape):
    for _ in range(3):
        layer(3 * torch.randn(shape) + 1)
    return randomize(layer).eval()


@pytest.mark.parametrize("shape", [(6, 4), (6, 4, 3, 3)])
def test_torchrl(shape):
    from torchrl.modules import BatchRenorm1d as Theirs

    source, x = trained(Theirs(4, eps=0.01, max_r=2, max_d=4), shape), torch.randn(shape)
    layer = convert(source)
    close((layer(x), to_batchnorm(layer)(x)), (source(x), source(x)))
    assert layer.limits() == (2, 4)
    assert convert(Theirs(4, warmup_steps=7)).schedule == Schedule(3, 5, 7, 7, 7)


@pytest.mark.parametrize("affine", [True, False])
def test_sb3_contrib(affine):
    from sb3_contrib.common.torch_layers import BatchRenorm1d as Theirs

    source, x = trained(Theirs(4, affine=affine), (6, 4)), torch.randn(6, 4)
    layer = convert(source)
    close(layer(x), source(x))
    assert layer.state_dict().keys() == BatchRenorm1d(4, affine=affine).state_dict().keys()
    loaded = convert(Theirs(4, affine=affine)).eval()
    loaded.load_state_dict(source.state_dict())
    close(loaded(x), source(x))


class LikeAvalanche(nn.Module):
    """The attributes and inference formula of Avalanche 0.6's layer, whose install is large."""

    def __init__(self, mean, std):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.randn(1, 4, 1, 1)) for _ in range(2))
        self.running_avg_mean, self.running_avg_std = mean, std
        self.eps, self.momentum, self.max_r_max, self.max_d_max = 1e-5, torch.tensor(0.01), 3.0, 5.0

    def forward(self, x):
        return self.gamma * (x - self.running_avg_mean) / self.running_avg_std + self.beta


def test_avalanche():
    source = LikeAvalanche(torch.randn(1, 4, 1, 1), torch.rand(1, 4, 1, 1) + 0.1).eval()
    source.beta.requires_grad_(False)
    layer, x = convert(source), torch.randn(6, 4, 3, 3)
    close(layer(x), source(x))
    assert type(layer) is BatchRenorm2d and layer.limits() == (3, 5)
    assert [p.requires_grad for p in layer.parameters()] == [True, False]
    untrained = convert(LikeAvalanche(torch.ones(1, 4, 1, 1), torch.zeros(1, 4, 1, 1)))
    assert untrained(x).isfinite().all() and untrained.limits() == (1, 0)


def test_a_look_alike_with_other_arithmetic_is_refused():
    class Edited(nn.Module):
        def forward(self, x):
            return LikeAvalanche.forward(self, x).relu()

    source = LikeAvalanche(torch.zeros(1, 4, 1, 1), torch.ones(1, 4, 1, 1))
    source.__class__ = Edited
    with pytest.raises(renorm_onnx.InputError, match=r"0 \(Edited\): its forward gives other"):
        convert(nn.Sequential(source))


@pytest.fixture
def agent():
    from sb3_contrib import CrossQ

    options = {"learning_starts": 8, "batch_size": 8, "policy_kwargs": {"net_arch": [16, 16]}}
    return CrossQ("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", **options).learn(20)


def test_a_converted_crossq_agent_goes_on_training(agent):
    convert(agent.policy)
    layers = [module for module in agent.policy.modules() if isinstance(module, BatchRenorm1d)]
    before = copy.deepcopy(layers)
    agent.train(gradient_steps=3, batch_size=8)
    assert len(layers) == 9
    for layer, old in zip(layers, before, strict=True):
        assert layer.num_batches_tracked > old.num_batches_tracked
        assert not torch.equal(layer.weight, old.weight) and not layer.training


class Deterministic(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, observation):
        return self.actor.mu(self.actor.latent_pi(observation)).tanh()


def test_a_crossq_actor_folds_to_no_norms(agent, tmp_path):
    observations, path = torch.randn(5, 3), tmp_path / "actor.onnx"
    expected = agent.actor.eval()(observations, deterministic=True).detach()
    model = Deterministic(convert(agent.actor))
    renorm_onnx.export(model, (observations,), path, exporter="torchscript", fold=True)
    assert {node.op_type for node in onnx.load(path).graph.node} == {"Gemm", "Relu", "Tanh"}
    session = renorm_onnx.load_session(path)
    (actions,) = session.run(None, {session.get_inputs()[0].name: observations.numpy()})
    close(torch.from_numpy(actions), expected)
