import copy

import pytest
import torch
from torch import nn

from renorm_onnx import InputError
from renorm_onnx.nn import BatchRenorm1d, convert, freeze_statistics, recalibrate
from tests.nn.paper import assert_exact, random_layer, randomize


def network():
    layers = nn.Dropout(), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
    return randomize(nn.Sequential(*layers)).double()


def data():
    return 3 * torch.randn(5, 6, 4, 3).double() + 2


@pytest.mark.parametrize("norm", ["bn", "brn"])
def test_it_gives_pytorchs_population_statistics(norm):
    model, batches = network(), data()
    expected = copy.deepcopy(model)[1:]
    torch.optim.swa_utils.update_bn(batches, expected)
    model = convert(model) if norm == "brn" else model
    model[1].eval()
    modes = [module.training for module in model.modules()]
    counts = [int(model[index].num_batches_tracked) for index in (1, 4)]
    recalibrate(model, ((x, "label") for x in batches))
    assert modes == [module.training for module in model.modules()]
    assert counts == [model[index].num_batches_tracked for index in (1, 4)]
    assert_exact(model.eval()(batches[0]), expected.eval()(batches[0]))


def test_batches_count_by_their_size_and_unusable_ones_not_at_all():
    x = torch.randn(12, 4).double()
    parts = x.split([10, 2])
    layer = recalibrate(random_layer(), [*parts, x[:1], x[:0], x / 0])
    assert_exact(layer.running_mean, x.mean(0))
    assert_exact(layer.running_std, ((9 * parts[0].var(0) + parts[1].var(0)) / 10 + 1e-5).sqrt())


def test_masks_pass_as_keywords_or_through_forward():
    x, mask = data()[0], torch.rand(6, 3) < 0.6
    by_name = recalibrate(random_layer(), [{"x": x, "mask": mask}])
    layer = random_layer()
    recalibrate(layer, [(x, mask)], forward=lambda batch: layer(*batch))
    expected = x.transpose(1, 2)[mask].mean(0)
    assert_exact((by_name.running_mean, layer.running_mean), (expected, expected))


def test_frozen_layers_keep_their_statistics():
    model = convert(network())
    before = copy.deepcopy(freeze_statistics(model[1]).state_dict())
    recalibrate(model, list(data()))
    assert_exact(model[1].state_dict(), before)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty or already used up"),
        (torch.ones(8, 4), "split"),
        ([torch.ones(1, 4)], "saw no finite batch"),
        ([torch.ones(3, 4), torch.ones(4)], "got 1D input"),
    ],
)
def test_a_failure_changes_nothing(batches, message):
    layer = randomize(BatchRenorm1d(4))
    before, attributes = copy.deepcopy(layer.state_dict()), set(vars(layer))
    with pytest.raises(InputError, match=message):
        recalibrate(layer, batches)
    assert_exact(layer.state_dict(), before)
    assert layer.training and set(vars(layer)) == attributes
