"""torch.func, forward mode, make_fx and fake tensors, in training mode."""

import copy

import pytest
import torch
from torch import func, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from renorm_onnx.nn import BatchRenorm1d, BatchRenorm2d
from tests.nn.paper import TIGHT, Paper, assert_exact, random_layer

pytestmark = pytest.mark.usefixtures("device")


def batch():
    return 2 * torch.randn(6, 4, 3).double() + 1


def buffers_of(model):
    return {name: value.clone() for name, value in model.named_buffers()}


@pytest.mark.filterwarnings("error")  # vmap warns about each operator that it has to loop over.
@pytest.mark.parametrize("options", [{}, {"schedule": None, "momentum": "auto"}])
def test_an_ensemble_under_vmap(options):
    layers, x = [random_layer(limits=TIGHT, **options) for _ in range(3)], batch()
    state = func.stack_module_state(layers)
    y = torch.vmap(lambda *own: func.functional_call(layers[0], own, x))(*state)
    y.sin().sum().backward()
    for index, layer in enumerate(layers):
        layer(x).sin().sum().backward()
        assert_exact(state[0]["weight"].grad[index], layer.weight.grad)
        assert_exact({name: b[index] for name, b in state[1].items()}, dict(layer.named_buffers()))


def test_derivatives_of_every_kind():
    layer, x, direction = random_layer(limits=TIGHT), batch(), batch()
    jacobian = torch.autograd.functional.jacobian(Paper(layer), x)
    pushed = torch.tensordot(jacobian, direction, 3)

    def run(x):
        return func.functional_call(layer, buffers_of(layer), x)

    assert_exact(func.jacrev(run)(x), jacobian)
    assert_exact(func.jacfwd(run)(x), jacobian)
    assert_exact(func.jvp(run, (x,), (direction,))[1], pushed)
    pulled = func.grad(lambda x: (run(x) * direction).sum())(x)
    assert_exact(pulled, torch.tensordot(direction, jacobian, 3))
    with forward_ad.dual_level():
        assert_exact(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction)))[1], pushed)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_a_graph_from_make_fx_goes_on_training(mode):
    layer = BatchRenorm1d(4).double()
    state, twin = {k: v.clone() for k, v in layer.state_dict().items()}, copy.deepcopy(layer)
    trace = make_fx(lambda state, x: func.functional_call(layer, state, x), tracing_mode=mode)
    graph = trace(copy.deepcopy(state), batch())
    for _ in range(3):
        assert_exact(graph(state, x := batch()), twin(x))
    assert_exact(state, dict(twin.state_dict()))


def test_a_dry_run_on_fake_tensors_leaves_nothing_behind():
    real = BatchRenorm2d(8, eps=3e-5)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for layer in (BatchRenorm2d(8, eps=3e-5), real):
            layer(torch.empty(4, 8, 5, 5, requires_grad=True)).sum()
    assert type(real(torch.randn(4, 8, 5, 5))) is type(real.running_var) is torch.Tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["CrossQLoss", "SACLoss"])
def test_torchrls_losses_train_with_their_defaults(name):
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import modules, objectives
    from torchrl.data import Bounded

    class Critic(nn.Sequential):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action], -1))

    policy = nn.Sequential(BatchRenorm1d(3), nn.Linear(3, 2), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(policy, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=Bounded(-1, 1, (1,)),
        distribution_class=modules.TanhNormal,
    )
    critic = Critic(nn.Linear(4, 8), BatchRenorm1d(8), nn.ReLU(), nn.Linear(8, 1))
    loss = getattr(objectives, name)(
        actor, modules.ValueOperator(critic, ["observation", "action"])
    )
    ended = torch.ones(32, 1, dtype=torch.bool)
    following = {"observation": torch.randn(32, 3), "reward": torch.ones(32, 1)}
    following |= {"done": ended, "terminated": ended}
    data = {"observation": torch.randn(32, 3), "action": torch.rand(32, 1), "next": following}
    optimizer, history = torch.optim.Adam(loss.parameters(), 0.02), []
    for _ in range(40):
        terms = loss(TensorDict(data, [32]))
        optimizer.zero_grad()
        (terms["loss_qvalue"] + terms["loss_actor"]).backward()
        optimizer.step()
        history.append(terms["loss_qvalue"].item())
    assert history[-1] < history[0] / 5
    assert loss.qvalue_network_params["module", "1", "running_mean"].any()
