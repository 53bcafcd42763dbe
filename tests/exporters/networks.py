"""Models with statistics far from their initial values, and ways to run their exports."""

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import nn

from renorm_onnx.nn import BatchRenorm2d
from renorm_onnx.nn.layers import BatchRenorm


def trained(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.reset_parameters()
            if isinstance(module, BatchRenorm):
                module.running_std.uniform_(0.4, 2)
                for tensor in (module.running_mean, *module.parameters()):
                    tensor.normal_(0.3, 0.7)
    return model.eval()


def small_cnn(**options):
    layers = [nn.Conv2d(3, 4, 3), BatchRenorm2d(4, **options), nn.ReLU()]
    layers += [nn.Conv2d(4, 4, 3), BatchRenorm2d(4, affine=False, **options), nn.Flatten()]
    return trained(nn.Sequential(*layers, nn.Linear(64, 5)))


def our_nodes(path):
    return [node for node in onnx.load(path).graph.node if node.domain == "ai.renorm"]


def run(path, *tensors):
    """In stock onnxruntime, with nothing of ours."""
    session = ort.InferenceSession(path)
    pairs = zip(session.get_inputs(), tensors, strict=True)
    return session.run(None, {entry.name: tensor.cpu().numpy() for entry, tensor in pairs})


def assert_matches(actual, expected, limit=1e-5):
    expected = expected.detach().cpu().numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= limit * np.abs(expected).max()
