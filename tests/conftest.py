import sys
from contextlib import nullcontext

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
    with nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    """Runs the test in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
