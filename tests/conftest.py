import sys

import pytest
import torch

from tests import kit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    kit.reseed()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Makes each device in turn the default for new tensors."""
    torch.set_default_device(None if request.param == "cpu" else request.param)
    yield request.param
    torch.set_default_device(None)


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    """Runs the test in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
