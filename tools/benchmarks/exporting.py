"""Export of a network with our layers, against torch.onnx.export of the same with BatchNorm."""

from __future__ import annotations

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

import models
from renorm_onnx import export
from tools.benchmarks.harness import Table, medians

NETWORKS = {
    "MLP": (models.mlp, (1, 64)),
    "small CNN": (models.cnn, (1, 1, 28, 28)),
    "ResNet-18": (models.resnet18, (1, 3, 224, 224)),
}
ROUNDS = {"dynamo": 3, "torchscript": 9}


def stock_export(model: torch.nn.Module, x: torch.Tensor, path: Path, exporter: str) -> None:
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":  # It takes a batch of 1 for fixed.
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            torch.onnx.export(
                model, (torch.cat([x, x]),), path, dynamic_shapes=shapes, verbose=False
            )
        else:
            axes = {"x": {0: "batch"}}
            torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def run() -> list[Table]:
    table = Table(
        "Export",
        "Module to file with a dynamic batch, imports aside; medians of 3 (dynamo) or 9 "
        "(TorchScript) interleaved rounds, in ms. The peer is `torch.onnx.export` of the same "
        "network with BatchNorm. A ratio above 1 means that ours is faster.",
        ["network", "exporter", "torch.onnx.export", "ours", "ratio", "ours, verified"],
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, (factory, shape) in NETWORKS.items():
            x, peer, model = torch.randn(shape), factory("bn").eval(), factory("brn").eval()
            for exporter, rounds in ROUNDS.items():
                ours = partial(export, model, x, Path(folder, "ours.onnx"), exporter=exporter)
                jobs = {
                    "peer": partial(stock_export, peer, x, Path(folder, "peer.onnx"), exporter),
                    "ours": partial(ours, verify=False),
                    "verified": ours,
                }
                # Only the first network pays for imports and caches, so only it warms up.
                seconds = medians(jobs, rounds, warmup=int(name == "MLP"))
                stock, plain, verified = (f"{1e3 * value:.0f}" for value in seconds.values())
                ratio = f"{seconds['peer'] / seconds['ours']:.2f}x"
                table.rows.append([name, exporter, stock, plain, ratio, verified])
    return [table]
