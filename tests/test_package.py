"""The package as users install it: in a clean environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures" / "format_1"
NETWORK = """
from torch import nn
from renorm_onnx.nn import BatchRenorm1d

def network():
    return nn.Sequential(nn.Linear(5, 4), BatchRenorm1d(4), nn.ReLU())
"""


def call(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(requirement, folder):
    """Returns a function that runs the installed program in `folder`."""
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    call("env/bin/pip", "install", "--no-compile", requirement, cwd=folder)
    return lambda line, status=0: call(
        "env/bin/renorm-onnx", *line.split(), cwd=folder, status=status
    )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(ROOT / "renorm_onnx", folder / "renorm_onnx")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    call(sys.executable, "-m", "build", "--wheel", cwd=folder)
    return next(folder.glob("dist/*.whl"))


def test_the_base_install_works_without_torch(wheel, tmp_path):
    assert "renorm_onnx/py.typed" in zipfile.ZipFile(wheel).namelist()
    program = install(wheel, tmp_path)
    call("env/bin/python", "-c", "import torch", cwd=tmp_path, status=1)
    for name in ("inference.onnx", "expected.npz"):
        shutil.copy(FIXTURES / name, tmp_path)
    assert "2 of 2 norms folded" in program("fold inference.onnx -o folded.onnx")
    program("verify inference.onnx folded.onnx")
    program("run folded.onnx --inputs expected.npz -o out.npz")
    outputs = (np.load(tmp_path / name)["output"] for name in ("out.npz", "expected.npz"))
    np.testing.assert_allclose(*outputs, atol=1e-5)
    for extra, line in {
        "torch": "export net:network --shape 2x5 -o brn.onnx",
        "kernel": "run inference.onnx --kernel reference",
        "mlir": "mlir folded.onnx -o model.mlir",
        "plot": "verify inference.onnx folded.onnx --plot errors.png",
    }.items():
        assert f'pip install ".[{extra}]"' in program(line, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_full_install_goes_from_export_to_run(origin, wheel, tmp_path):
    # Older pips want a host in a git URL.
    repository = ROOT.as_uri().replace("file://", "git+file://localhost")
    address = wheel.as_uri() if origin == "wheel" else repository
    program = install(f"renorm-onnx[torch,kernel] @ {address}", tmp_path)
    (tmp_path / "net.py").write_text(NETWORK)
    program("export net:network --shape 2x5 -o brn.onnx")
    assert "1 of 1 norms folded" in program("fold brn.onnx -o folded.onnx")
    assert "verified" in program("verify brn.onnx folded.onnx")
    program("run brn.onnx --kernel reference -o out.npz")
    assert np.load(tmp_path / "out.npz")["output"].shape[1] == 4
    shutil.rmtree(tmp_path / "env")  # Several gigabytes, which pytest would keep.
