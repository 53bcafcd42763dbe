"""Our files in other people's tools, and theirs in ours."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

import renorm_onnx
from models import cnn
from renorm_onnx.nn.layers import BatchRenorm

NORM_ARITHMETIC = {"BatchNormalization", "BatchRenorm", "Div", "Mul", "Reciprocal", "Sqrt", "Sub"}


@pytest.fixture(scope="module", params=["dynamo", "torchscript"])
def exported(request, tmp_path_factory):
    """An unfolded file, an input, and PyTorch's output. inline.onnx lies beside the file."""
    torch.manual_seed(0)
    model, x = cnn().eval(), torch.randn(3, 1, 8, 8)
    path = tmp_path_factory.mktemp("ecosystem") / "brn.onnx"
    with torch.no_grad():
        for layer in (module for module in model.modules() if isinstance(module, BatchRenorm)):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_std):
                tensor.uniform_(0.3, 1.5)
        options = {"exporter": request.param, "verify": False}
        renorm_onnx.export(model, (x[:2],), path, **options)
        renorm_onnx.export(model, (x[:2],), path.with_stem("inline"), inline=True, **options)
        return path, x.numpy(), model(x).numpy()


def assert_gives(session, x, y):
    (output,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(output, y, rtol=0, atol=1e-5 * np.abs(y).max())


def assert_folds_completely(model, x, y):
    result = renorm_onnx.fold(model, inputs=x)
    assert result.verification and not result.model.functions
    assert not NORM_ARITHMETIC & {node.op_type for node in result.model.graph.node}
    assert_gives(ort.InferenceSession(result.model.SerializeToString()), x, y)


def test_a_process_with_only_onnxruntime_runs_the_unfolded_file(exported, tmp_path):
    path, x, y = exported
    for package in (np, ort):
        home = Path(package.__file__).parent
        for folder in (home, *home.parent.glob(f"{home.name}.libs")):
            (tmp_path / folder.name).symlink_to(folder)
    np.save(tmp_path / "x.npy", x)
    code = """
import importlib.util, sys, numpy, onnxruntime
assert not any(map(importlib.util.find_spec, ["renorm_onnx", "onnx", "torch"]))
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save("y.npy", session.run(None, {session.get_inputs()[0].name: numpy.load("x.npy")})[0])
"""
    subprocess.run([sys.executable, "-E", "-S", "-c", code, path], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), y, atol=1e-5 * np.abs(y).max())


def test_openvino_runs_the_inline_and_the_folded_file(exported, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # It would report the import.
    import openvino

    path, x, y = exported
    renorm_onnx.fold(path, tmp_path / "folded.onnx")
    for file in (path.with_stem("inline"), tmp_path / "folded.onnx"):
        compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        np.testing.assert_allclose(compiled(x)[0], y, rtol=0, atol=1e-5 * np.abs(y).max())


def test_the_functions_nodes_have_distinct_names(exported):
    """pnnx crashes on a node without one."""
    (function,) = onnx.load(exported[0]).functions
    assert len({node.name for node in function.node} - {""}) == len(function.node)


@pytest.mark.parametrize("tool", ["onnxslim", "onnxscript"])
def test_the_unfolded_file_survives_other_optimizers(exported, tool):
    import onnxscript.optimizer
    import onnxslim

    path, x, y = exported
    optimize = onnxslim.slim if tool == "onnxslim" else onnxscript.optimizer.optimize
    optimized = optimize(onnx.load(path))
    assert_gives(ort.InferenceSession(optimized.SerializeToString()), x, y)
    assert renorm_onnx.verify(path, optimized)
    assert_folds_completely(optimized, x, y)


def test_a_file_whose_function_was_stripped_still_runs_and_folds(exported):
    path, x, y = exported
    model = onnx.load(path)
    del model.functions[:]
    with pytest.raises(Exception, match="BatchRenorm"):
        ort.InferenceSession(model.SerializeToString())
    assert_gives(renorm_onnx.load_session(model), x, y)
    assert_folds_completely(model, x, y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_keras_renorm_folds_completely(kind, tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers

    def norm():
        return layers.BatchNormalization(renorm=True, momentum=0.5)

    if kind == "mlp":
        shape, body = (5,), [norm(), layers.Dense(8), norm(), layers.ReLU()]
    else:
        shape = (8, 8, 3)
        body = [layers.Conv2D(4, 3, padding="same", use_bias=False), norm(), layers.ReLU()]
        body += [layers.DepthwiseConv2D(3), norm(), layers.ReLU(), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(shape), *body, layers.Dense(2)])
    x = np.random.default_rng(0).normal(1, 2, (16, *shape)).astype(np.float32)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    for _ in range(3):
        model.train_on_batch(x, np.ones((16, 2), np.float32))
    model.export(tmp_path / "keras.onnx", format="onnx", verbose=False)
    unfolded = onnx.load(tmp_path / "keras.onnx")
    assert NORM_ARITHMETIC & {node.op_type for node in unfolded.graph.node}
    rows = x[: unfolded.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 3]
    assert_folds_completely(unfolded, rows, model.predict_on_batch(rows))
