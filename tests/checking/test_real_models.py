"""Pretrained networks and ONNX's own test models."""

import json
from pathlib import Path

import pytest
import torch

import renorm_onnx
from renorm_onnx.checking import UnverifiableError
from renorm_onnx.nn import convert
from testbed.networks import NETWORKS
from tools.benchmarks.verifying import plant_faults

pytestmark = pytest.mark.slow

TEST_DATA = Path("/usr/share/libonnx-testdata")


@pytest.mark.parametrize("name", ["ResNet-18", "MobileNetV3-small"])
def test_a_fault_in_any_layer_is_caught_and_named(name):
    _, planted, _, caught, named = plant_faults(name)
    assert int(planted) > 20 and planted == caught == named


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", NETWORKS)
def test_no_false_alarm(name, dtype, tmp_path):
    import timm

    torch.manual_seed(0)
    model = convert(timm.create_model(NETWORKS[name], pretrained=True).eval()).to(dtype)
    x, path = torch.randn(1, 3, 224, 224, dtype=dtype), tmp_path / "brn.onnx"
    renorm_onnx.export(model, (x,), path, exporter="torchscript", verify=False)
    folded = renorm_onnx.fold(path, verify=False).model
    for reference, candidate in ((model, path), (model, folded), (path, folded)):
        assert (result := renorm_onnx.verify(reference, candidate, (x,))), result


@pytest.mark.skipif(not TEST_DATA.exists(), reason="needs Debian's libonnx-testdata")
def test_every_model_of_onnx_matches_itself_or_is_unverifiable():
    paths, verified = sorted(TEST_DATA.rglob("*.onnx")), 0
    for path in paths:
        try:
            result = renorm_onnx.verify(path, path)
        except UnverifiableError:
            continue
        assert result and json.dumps(result.to_dict(), allow_nan=False), path
        verified += 1
    assert verified > 0.9 * len(paths)
