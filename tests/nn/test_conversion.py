import copy
import inspect
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from renorm_onnx import InputError
from renorm_onnx.nn import (
    BatchRenorm,
    BatchRenorm1d,
    BatchRenorm2d,
    BatchRenorm3d,
    Schedule,
    SyncBatchRenorm,
    convert,
    to_batchnorm,
)
from tests.nn.paper import Paper, assert_exact, call, outcome, random_layer, randomize

close = torch.testing.assert_close


@pytest.mark.parametrize("options", [{}, {"affine": False, "eps": 0.1}, {"bias": False}])
@pytest.mark.parametrize(
    ("theirs", "ours", "shape"),
    [
        (nn.BatchNorm1d, BatchRenorm1d, (5, 4)),
        (nn.BatchNorm2d, BatchRenorm2d, (5, 4, 3, 3)),
        (nn.BatchNorm3d, BatchRenorm3d, (5, 4, 2, 2, 2)),
        (nn.SyncBatchNorm, SyncBatchRenorm, (5, 4, 3)),
    ],
)
def test_there_and_back_keeps_eval_outputs(theirs, ours, shape, options):
    if not options.keys() <= inspect.signature(theirs).parameters.keys():
        pytest.skip("this torch's BatchNorm has no `bias` argument")
    norm, x = randomize(theirs(4, **options).double()).eval(), torch.randn(shape).double()
    layer = convert(norm)
    back = to_batchnorm(layer)
    assert (type(layer), type(back)) == (ours, theirs)
    assert_exact((layer(x), back(x)), (norm(x), norm(x)))
    assert_exact(back.running_var, norm.running_var)
    assert vars(back).keys() == vars(norm).keys()


def test_mode_parameters_sharing_and_hooks_survive():
    shared, frozen, calls = nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval().requires_grad_(False), []
    shared.tag = "kept"
    handle = shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, frozen, shared, nn.Sequential(shared))
    tensors = [*model.parameters(), *model.buffers()]
    assert convert(model) is model
    assert model[0] is model[2] is model[3][0] and isinstance(model[0], BatchRenorm1d)
    assert (model[0].training, model[1].training, model[0].tag) == (True, False, "kept")
    assert all(
        a is b for a, b in zip((*model.parameters(), *model.buffers()), tensors, strict=True)
    )
    model(torch.randn(3, 4))
    handle.remove()
    model(torch.randn(3, 4))
    assert len(calls) == 3


def test_device_and_type_survive():
    assert convert(nn.BatchNorm2d(4, device="meta")).running_std.is_meta
    norm, x = randomize(nn.BatchNorm1d(4)).half().eval(), torch.randn(5, 4).half()
    layer = convert(norm)
    assert (layer.weight.dtype, layer.running_std.dtype) == (torch.float16, torch.float32)
    close((layer(x), to_batchnorm(layer)(x)), (norm(x), norm(x)))
    layer.train()(x)
    layer.running_std.fill_(300)
    with pytest.raises(InputError, match="overflows"):
        to_batchnorm(layer)


def test_a_pruned_layer_stays_pruned():
    norm = prune.l1_unstructured(randomize(nn.BatchNorm1d(4)).eval(), "weight", 2)
    x, layer = torch.randn(5, 4), convert(norm)
    close(layer(x), norm(x))
    layer.train()(x).square().sum().backward()
    assert (layer.weight_orig.grad == 0).sum() == 2


def test_a_sigma_below_epsilon_goes_back_exactly():
    layer, x = random_layer().eval(), torch.randn(5, 4).double()
    layer.running_std[0] = 1e-4
    norm = to_batchnorm(layer)
    assert_exact(norm(x), layer(x))
    assert_exact(norm(x)[:, 0], (x - norm.running_mean)[:, 0] * 1e4 * norm.weight[0] + norm.bias[0])


def called(layer, times):
    for _ in range(times):
        layer(torch.randn(6, 4))
    return layer


def test_where_a_converted_layer_starts():
    def trained():
        return randomize(nn.BatchNorm1d(4))  # Its count is zero, as in many published weights.

    given = Schedule.for_steps(10_000, 2, 3)
    assert convert(trained()).step == convert(called(nn.BatchNorm1d(4), 600)).step == 0
    assert convert(trained(), skip_warmup=True).limits() == (3, 5)
    assert convert(trained(), schedule=given).limits() == (2, 3)
    assert convert(called(nn.BatchNorm1d(4), 60), schedule=given).limits() == (2, 3)
    assert convert(trained(), schedule=given, skip_warmup=False).limits() == (1, 0)
    for options in ({"schedule": given}, {"skip_warmup": True}):  # One call checks shapes.
        assert convert(called(nn.BatchNorm1d(4), 1), **options).limits() == (1, 0)


def test_options_reach_layers_that_are_ours_already():
    layer, schedule = called(BatchRenorm1d(4), 7), Schedule.for_steps(100)
    assert convert(layer, schedule=schedule, momentum=0.5, microbatch_size=2) is layer
    assert (layer.schedule, layer.momentum, layer.microbatch_size) == (schedule, 0.5, 2)
    assert layer.limits() == schedule.limits(7)


def test_batchnorms_ways_to_freeze_survive():
    still, untracked = nn.BatchNorm1d(4, momentum=0), nn.BatchNorm1d(4)
    untracked.track_running_stats = False
    for layer in called(convert(nn.Sequential(still, untracked)), 2):
        assert not layer.running_mean.any()


@pytest.mark.parametrize(
    "only", ["head", ["head.0", "head.1"], "h*", lambda name, _: name.startswith("head")]
)
def test_a_part_of_the_model(only):
    head = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    model = convert(nn.ModuleDict({"body": nn.BatchNorm1d(4), "head": head}), only=only)
    assert [type(m) for m in (model.body, *model.head)] == [nn.BatchNorm1d, *[BatchRenorm1d] * 2]
    with pytest.raises(InputError, match="no submodule named 'neck'"):
        convert(model, only="neck")


@pytest.mark.parametrize("model", [nn.Linear(2, 2), BatchRenorm1d(2)])
def test_converting_nothing_warns(model):
    with pytest.warns(UserWarning, match="converted nothing"):
        convert(model)


@pytest.mark.parametrize("library", ["torchvision", "transformers"])
def test_frozen_batchnorm_is_named_or_converted_on_request(library):
    if library == "torchvision":
        from torchvision.ops import FrozenBatchNorm2d as Frozen
    else:
        from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d as Frozen

    model, x = nn.Sequential(OrderedDict(stem=randomize(Frozen(4)))).eval(), torch.randn(2, 4, 3, 3)
    expected = model(x)
    with pytest.warns(UserWarning, match=r"1 FrozenBatchNorm .*\(stem\); include_frozen=True"):
        convert(model)
    convert(model, include_frozen=True)
    assert type(model.stem) is BatchRenorm2d and len(list(model.parameters())) == 2
    close(model(x), expected)
    nn.Sequential(OrderedDict(stem=Frozen(4))).load_state_dict(model.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_works_fused_and_is_refused_otherwise():
    from torch.ao import quantization

    def prepared(fuse):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        model = quantization.fuse_modules_qat(model, [["0", "1"]]) if fuse else model
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    model, x = prepared(fuse=True), torch.randn(2, 3, 8, 8)
    close(convert(copy.deepcopy(model))(x), model(x))
    with pytest.raises(InputError, match="quantized"):
        convert(prepared(fuse=False))


def test_options_reach_the_new_layers():
    layer = convert(nn.BatchNorm2d(4), momentum=0.02, microbatch_size=2)
    assert (layer.momentum, layer.microbatch_size) == (0.02, 2)
    model = convert(nn.Sequential(nn.BatchNorm1d(4), BatchRenorm1d(4)), sync=True)
    assert [type(layer) for layer in model] == [SyncBatchRenorm] * 2


@pytest.mark.parametrize("with_count", [False, True])
def test_a_batchnorm_checkpoint_loads(with_count):
    source, x = randomize(nn.Sequential(nn.BatchNorm1d(4))).eval(), torch.randn(5, 4)
    state = {k: v for k, v in source.state_dict().items() if with_count or "tracked" not in k}
    names, model = list(state), nn.Sequential(BatchRenorm1d(4)).eval()
    model.load_state_dict(state)
    close(model(x), source(x))
    assert model[0].step == 0 and list(state) == names


class CallsSuper(nn.BatchNorm1d):
    """Channels last, with a parameter, a child and a branch of its own."""

    def __init__(self, channels):
        super().__init__(channels)
        self.gain, self.act, self.limit = nn.Parameter(torch.tensor(2.0)), nn.Tanh(), 0.5

    def forward(self, x):
        return self.finish(super().forward(x.transpose(1, 2)).transpose(1, 2))

    def finish(self, y):
        return self.gain * self.act(y) if self.training else y.clamp(max=self.limit)


class CallsFunctional(nn.BatchNorm1d):
    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        return x + functional.batch_norm(x, *state, training=self.training, eps=self.eps).relu()


@pytest.mark.parametrize("kind", [CallsSuper, CallsFunctional])
def test_a_subclass_keeps_its_forward(kind):
    norm, x = randomize(kind(4)).double().eval(), torch.randn(5, 4, 4).double()
    layer = pickle.loads(pickle.dumps(convert(norm)))
    assert isinstance(layer, BatchRenorm1d) and isinstance(layer, kind)
    assert_exact(layer(x), norm(x))
    back = to_batchnorm(copy.deepcopy(layer))
    assert type(back) is kind
    assert_exact(back(x), norm(x))

    paper = Paper(convert(layer, schedule=Schedule.constant(), momentum=0.3))
    if kind is CallsSuper:
        expected = 2 * paper(x.transpose(1, 2)).transpose(1, 2).tanh()
    else:
        expected = x + paper(x).relu()
    assert_exact(layer.train()(x), expected)
    assert_exact(dict(layer.named_buffers()), dict(paper.named_buffers()))


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        return (x - self.running_mean) / (self.running_var + self.eps).sqrt()


class NeverTrains(nn.BatchNorm1d):
    def forward(self, x):
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class StaysInEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class Conditional(nn.BatchNorm1d):
    def forward(self, x, style=None):
        return super().forward(x) * style


@pytest.mark.parametrize(
    "odd",
    [
        OwnArithmetic(4),
        NeverTrains(4),
        StaysInEval(4),
        Conditional(4),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.LazyBatchNorm1d(),
        nn.utils.parametrizations.weight_norm(nn.BatchNorm1d(4)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_what_cannot_be_kept_is_named_and_nothing_changes(odd):
    model = nn.Sequential(OrderedDict(first=nn.BatchNorm1d(4), block=nn.Sequential(odd)))
    with pytest.raises(InputError, match=rf"block\.0 \({type(odd).__name__}\): it"):
        convert(model)
    assert not any(isinstance(module, BatchRenorm) for module in model.modules())


def test_timms_norm_and_activation():
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    norm = randomize(BatchNormAct2d(4, act_layer=nn.Hardswish)).double().eval()
    x = torch.randn(5, 4, 3, 3).double()
    for source in (norm, convert_sync_batchnorm(copy.deepcopy(norm)).eval()):
        layer = convert(copy.deepcopy(source))
        assert_exact((layer(x), to_batchnorm(layer)(x)), (norm(x), norm(x)))
        convert(layer, schedule=Schedule.constant(), momentum=0.3)
        expected = outcome(Paper(layer), lambda m, x: functional.hardswish(m(x)), x)
        compiled = torch.compile(call, fullgraph=True, backend="eager")
        assert_exact(outcome(layer.train(), compiled, x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv3_small_100.lamb_in1k", "densenet121.ra_in1k"])
def test_pretrained_networks_keep_their_outputs(name):
    import timm

    model, x = timm.create_model(name, pretrained=True).eval(), torch.randn(2, 3, 224, 224)
    norms = sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    with torch.no_grad():
        expected = model(x)
        found = convert(model)(x)
        assert sum(isinstance(module, BatchRenorm2d) for module in model.modules()) == norms
        for logits in (found, to_batchnorm(model)(x)):
            assert (logits - expected).abs().max() < 1e-5 * expected.abs().max()
