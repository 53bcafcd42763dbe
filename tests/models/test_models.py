import pytest
import torch
from torch import nn

import models
from renorm_onnx import InputError
from renorm_onnx.nn import BatchRenorm, Schedule

KINDS = {"brn": BatchRenorm, "bn": nn.modules.batchnorm._BatchNorm, "none": ()}


@pytest.mark.parametrize("norm", KINDS)
@pytest.mark.parametrize(
    ("factory", "options", "shape", "norms"),
    [
        (models.mlp, {}, (1, 8, 8), 2),
        (models.mlp, {"after_activation": True}, (64,), 2),
        (models.cnn, {}, (1, 8, 8), 3),
        (models.cnn, {"grid": 7}, (1, 28, 28), 3),
        (models.cnn, {"after_activation": True}, (1, 8, 8), 3),
        (models.resnet18, {"classes": 10}, (3, 32, 32), 20),
    ],
)
def test_every_parameter_trains(factory, options, shape, norms, norm):
    torch.manual_seed(0)
    model = factory(norm, **options)
    assert sum(isinstance(m, KINDS[norm]) for m in model.modules()) == norms * (norm != "none")
    logits = model(torch.randn(3, *shape))
    logits.square().sum().backward()
    assert logits.shape == (3, 10)
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_options_reach_the_norms():
    assert models.cnn(schedule=Schedule.constant(2, 4))[1].limits() == (2, 4)
    with pytest.raises(InputError, match="brn, bn, none"):
        models.mlp("layer")


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["brn", "bn"])
def test_the_pretrained_resnet_is_timms(norm):
    import timm

    x = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(x)
        found = models.resnet18(norm, pretrained=True).eval()(x)
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()
