"""int8 through onnxruntime's own quantizer: BRN spelled out against folded."""

from __future__ import annotations

import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import renorm_onnx
from testbed.networks import network_file, respell
from testbed.quantizing import quantize
from tools import fashion_mnist
from tools.benchmarks.harness import Table, medians

STEPS, BATCH = 1500, 32


def _variants(
    unfolded: Path, spelled: Path, folder: Path, batches: list[np.ndarray]
) -> dict[str, Path]:
    folded = folder / "folded.onnx"
    renorm_onnx.fold(unfolded, folded)
    return {
        "float32, BRN spelled out": spelled,
        "float32, folded": folded,
        "int8, BRN spelled out": quantize(spelled, folder / "spelled.int8.onnx", batches),
        "int8, folded": quantize(folded, folder / "folded.int8.onnx", batches),
    }


def _latency(folder: Path) -> Table:
    images = list(np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32))
    files = [network_file("ResNet-50", form) for form in ("op", "spelled")]
    jobs = {}
    for label, path in _variants(files[0], files[1], folder, images).items():
        session = renorm_onnx.load_session(path, threads=1)
        jobs[label] = partial(session.run, None, {session.get_inputs()[0].name: images[0]})
    seconds = medians(jobs, 20, warmup=2)
    best = seconds["int8, folded"]
    return Table(
        "ResNet-50 in int8",
        "Batch 1 at 224x224, one thread, onnxruntime's default settings, medians of 20 interleaved "
        "runs. Calibrated on noise, which does not change the time.",
        ["Model", "Latency, ms", "Against int8, folded"],
        [[label, f"{1e3 * time:.1f}", f"{time / best:.2f}x"] for label, time in seconds.items()],
    )


def _train_and_export(images: np.ndarray, labels: np.ndarray, path: Path) -> None:
    import torch

    from models import cnn
    from renorm_onnx.nn import Schedule

    torch.manual_seed(0)
    model = cnn(grid=7, schedule=Schedule.for_steps(STEPS))
    optimizer = torch.optim.Adam(model.parameters())
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    for rows in torch.randint(len(x), (STEPS, BATCH)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        rate.step()
    renorm_onnx.export(model, (x[:2],), path, exporter="torchscript")


def _accuracy(folder: Path) -> Table:
    images, labels = fashion_mnist.load("train")
    test_images, test_labels = fashion_mnist.load("test")
    unfolded, spelled = folder / "cnn.onnx", folder / "cnn.spelled.onnx"
    _train_and_export(images, labels, unfolded)
    onnx.save(respell(onnx.load(unfolded), "spelled", rank=4), spelled)
    rows = []
    for label, path in _variants(unfolded, spelled, folder, np.split(images[:512], 8)).items():
        session = renorm_onnx.load_session(path)
        name = session.get_inputs()[0].name
        logits = [session.run(None, {name: batch})[0] for batch in np.split(test_images, 20)]
        rows.append([label, f"{np.mean(np.concatenate(logits).argmax(1) == test_labels):.2%}"])
    return Table(
        "Fashion-MNIST in int8",
        f"A three-layer CNN trained for {STEPS:,} steps of {BATCH} images with one seed, "
        "calibrated on 512 training images and scored on the 10,000 test images.",
        ["Model", "Accuracy"],
        rows,
    )


def run() -> list[Table]:
    logging.getLogger().setLevel(logging.ERROR)  # The quantizer gives advice on the root logger.
    with tempfile.TemporaryDirectory() as folder:
        return [_latency(Path(folder)), _accuracy(Path(folder))]
