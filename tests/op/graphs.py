"""Small models around our operators, and the paper's formulas to compare them with."""

import numpy as np
import onnx
from onnx import helper

from renorm_onnx.domain import DOMAIN, INFERENCE, INPUTS, OUTPUTS

SETTINGS = {"r_max": 1.5, "d_max": 0.75, "momentum": 0.125, "epsilon": 2.0**-12}


def one_node(op_type=INFERENCE, dtype=np.float32, opset=18, **attributes):
    """One call with no function. Every input is fed, and may have any shape."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = helper.make_node(op_type, INPUTS, OUTPUTS[op_type], "norm", domain=DOMAIN, **attributes)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, element, None) for name in names]
        for names in (node.input, node.output)
    )
    return helper.make_model(
        helper.make_graph([node], "one", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)],
        ir_version=10,
    )


def parse(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "{DOMAIN}": 1, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def random_feed(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    scale, bias, mean = rng.normal(size=(3, shape[1]))
    arrays = (rng.normal(0.3, 1.2, shape), scale, bias, mean, rng.uniform(0.4, 3, shape[1]))
    return {name: array.astype(dtype) for name, array in zip(INPUTS, arrays, strict=True)}


def channels_last(feed):
    x, *parameters = (feed[name].astype(np.float64) for name in INPUTS)
    return np.moveaxis(x, 1, -1), *parameters


def paper_inference(feed):
    x, gamma, beta, mu, sigma = channels_last(feed)
    return np.moveaxis(gamma * (x - mu) / sigma + beta, -1, 1)


def paper_training(feed, r_max, d_max, momentum, epsilon):
    x, gamma, beta, mu, sigma = channels_last(feed)
    samples = x.reshape(-1, x.shape[-1])
    mu_b, sigma_b = samples.mean(0), np.sqrt(samples.var(0) + epsilon)
    r = np.clip(sigma_b / sigma, 1 / r_max, r_max)
    d = np.clip((mu_b - mu) / sigma, -d_max, d_max)
    y = gamma * ((x - mu_b) / sigma_b * r + d) + beta
    return np.moveaxis(y, -1, 1), mu + momentum * (mu_b - mu), sigma + momentum * (sigma_b - sigma)


def assert_near(actual, expected, dtype=np.float32):
    """Within a few roundings of `dtype`, relative to the largest value."""
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    limit = 8 * np.finfo(dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=limit)
