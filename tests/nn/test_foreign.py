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
    assert layer.step == 3 and layer.limits() == (1, 0)  # Its warm-up goes on.
    assert convert(source, skip_warmup=True).limits() == (2, 4)
    assert convert(Theirs(4, warmup_steps=7)).schedule == Schedule(3, 5, 7, 7, 7)


@pytest.mark.parametrize("affine", [True, False])
def test_sb3_contrib(affine):
    from sb3_contrib.common.torch_layers import BatchRenorm1d as Theirs

    source, x = trained(Theirs(4, affine=affine), (6, 4)), torch.randn(6, 4)
    layer = convert(source)
    close(layer(x), source(x))
    assert list(map(id, layer.parameters())) == list(map(id, source.parameters()))
    assert list(layer.state_dict()) == list(source.state_dict())
    theirs = Theirs(4, affine=affine)
    for fresh in (copy.deepcopy(theirs), convert(theirs), BatchRenorm1d(4, 1e-3, affine=affine)):
        fresh.load_state_dict(layer.state_dict())
        close(fresh.eval()(x), source(x))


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


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_crossq_agent_is_saved_loaded_exported_and_folded(agent, exporter, tmp_path):
    observations, path = torch.randn(5, 3), tmp_path / "actor.onnx"
    convert(agent.policy)
    agent.learn(5).save(tmp_path / "agent")
    expected, _ = agent.predict(observations.numpy(), deterministic=True)
    actor = convert(type(agent).load(tmp_path / "agent", device="cpu").policy).actor
    options = {"kwargs": {"deterministic": True}, "exporter": exporter, "fold": True}
    torch.distributions.Distribution.set_default_validate_args(True)  # torchrl turns them off.
    result = renorm_onnx.export(actor, (observations,), path, **options)
    assert result.verification and len(result.report.folded) == 3
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert operators.isdisjoint({"BatchRenorm", "BatchNormalization"})
    session = renorm_onnx.load_session(path)
    (actions,) = session.run(None, {session.get_inputs()[0].name: observations.numpy()})
    close(2 * actions, expected)  # Pendulum's torque runs from -2 to 2.
    with pytest.raises(ValueError, match="scale"):  # The argument checks are back on.
        torch.distributions.Normal(0.0, -1.0)


def mean_return(act, episodes=20):
    import gymnasium

    world, total = gymnasium.make("Pendulum-v1"), 0.0
    for episode in range(episodes):
        (seen, _), over = world.reset(seed=episode), False
        while not over:
            seen, reward, _, over, _ = world.step(act(seen))
            total += reward
    return total / episodes


@pytest.mark.slow
def test_a_crossq_agent_learns_pendulum_and_keeps_its_skill_in_onnx(tmp_path):
    from sb3_contrib import CrossQ

    def return_of(agent):
        return mean_return(lambda seen: agent.predict(seen, deterministic=True)[0])

    # A warm-up this short leaves most of the run to renormalization proper.
    network = {"net_arch": {"pi": [64, 64], "qf": [256, 256]}, "renorm_warmup_steps": 1000}
    agent = CrossQ("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", policy_kwargs=network)
    convert(agent.policy)
    returns = {"untrained": return_of(agent), "trained": return_of(agent.learn(8000))}
    layers = [module for module in agent.policy.modules() if isinstance(module, BatchRenorm1d)]
    assert [layer.limits() for layer in layers] == [(3, 5)] * 9
    agent.save(tmp_path / "agent")
    loaded = CrossQ.load(tmp_path / "agent", device="cpu")
    returns["loaded"] = return_of(loaded)

    actor, path = convert(loaded.policy).actor, tmp_path / "actor.onnx"
    seen = torch.from_numpy(agent.replay_buffer.observations[:8000:50, 0])
    renorm_onnx.export(actor, (seen,), path, kwargs={"deterministic": True}, input_names=["seen"])
    result = renorm_onnx.fold(path, inputs=seen.numpy())
    assert result.verification and len(result.report.folded) == 3
    session = renorm_onnx.load_session(result.model)
    returns["folded"] = mean_return(lambda seen: 2 * session.run(None, {"seen": seen[None]})[0][0])
    print({stage: round(float(value), 2) for stage, value in returns.items()})
    assert returns["untrained"] < -1000 and returns["trained"] > -250
    assert [returns["loaded"], returns["folded"]] == pytest.approx([returns["trained"]] * 2, abs=1)
