"""What a released version wrote has to open in every later one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import renorm_onnx
from renorm_onnx.nn import BatchRenorm1d, BatchRenorm2d, Schedule

FOLDER = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


def assert_gives(source, name, **options):
    output = renorm_onnx.load_session(source, **options).run(None, {"input": EXPECTED["input"]})[0]
    np.testing.assert_allclose(output, EXPECTED[name], atol=1e-5)


def test_checkpoint():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        BatchRenorm2d(4, schedule=Schedule.for_steps(100)),
        nn.ReLU(),
        nn.Flatten(),
        BatchRenorm1d(16, affine=False),
        nn.Linear(16, 3),
    )
    model.load_state_dict(torch.load(FOLDER / "checkpoint.pt"))
    assert model[1].num_batches_tracked == 30
    for mode, name in ((False, "output"), (True, "training_output")):
        output = model.train(mode)(torch.from_numpy(EXPECTED["input"]))
        np.testing.assert_allclose(output.detach(), EXPECTED[name], atol=1e-5)


def test_a_pickled_module_resumes():
    model, recorded = (
        torch.load(FOLDER / "module.pt", weights_only=False),
        np.load(FOLDER / "module.npz"),
    )
    inputs = torch.from_numpy(recorded["inputs"])
    with torch.no_grad():
        found = {"before": model.eval()(inputs[0])}
        found["training"] = torch.stack([model.train()(x) for x in inputs])
        found["after"] = model.eval()(inputs[0])
    for name, values in found.items():
        np.testing.assert_allclose(values, recorded[name], atol=1e-5)


def test_a_checkpoint_keeps_its_position_under_the_default_schedule():
    layer = BatchRenorm2d(4)
    state = torch.load(FOLDER / "checkpoint.pt")
    layer.load_state_dict({key[2:]: value for key, value in state.items() if key.startswith("1.")})
    assert layer.step == 30
    np.testing.assert_allclose(layer.running_std, state["1.running_std"], rtol=2e-7)


@pytest.mark.parametrize("kernel", ["function", "reference"])
def test_exported_models_run(kernel):
    assert_gives(FOLDER / "inference.onnx", "output", kernel=kernel)
    assert_gives(FOLDER / "training.onnx", "training_output", kernel=kernel)


def test_exported_models_fold():
    state = torch.load(FOLDER / "checkpoint.pt")
    statistics = {name: values.numpy() for name, values in state.items() if "running" in name}
    for name, options in (("inference", {}), ("training", {"statistics": statistics})):
        result = renorm_onnx.fold(FOLDER / f"{name}.onnx", **options)
        assert result.report.summary == "2 of 2 norms folded"
        assert_gives(result.model, "output")
