"""BatchNorm against BatchRenorm on Fashion-MNIST: ordinary, tiny and non-i.i.d. batches.

Run from the repository's root: python -m tools.reproduce_paper --help
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor, nn

import models
import renorm_onnx
from renorm_onnx.errors import RenormError
from renorm_onnx.graph.files import replacing
from renorm_onnx.nn import Schedule
from tools import fashion_mnist

BATCH = 32
CLASSES = 10
MOMENTUM = 0.01
NORMS = {"bn": "BatchNorm", "brn": "BatchRenorm"}


@dataclass(frozen=True)
class Setting:
    title: str
    group: int  # Images that are normalized together.
    labels: int | None = None  # Distinct labels in a group; None draws images independently.


SETTINGS = (
    Setting("ordinary batches", BATCH),
    Setting("groups of 2", 2),
    Setting("groups of 1", 1),
    Setting("groups of 8, two labels", 8, 2),
    Setting("groups of 8, one label", 8, 1),
)


class GroupedBatchNorm(nn.BatchNorm2d):
    """The baseline: PyTorch's own batch norm on each group, with one update for the batch."""

    def __init__(self, channels: int, group: int) -> None:
        super().__init__(channels, momentum=MOMENTUM)
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        groups = len(x) // self.group
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        mean, var, weight, bias = (vector.repeat(groups) for vector in vectors)
        x = x.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2)
        y = nn.functional.batch_norm(x, mean, var, weight, bias, True, self.momentum, self.eps)
        self.running_mean.copy_(mean.view(groups, -1).mean(0))
        self.running_var.copy_(var.view(groups, -1).mean(0))
        return y.unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 1)


def network(norm: str, **norm_options: object) -> nn.Sequential:
    return models.cnn(norm, grid=7, momentum=MOMENTUM, **norm_options)


def draw_batches(labels: np.ndarray, setting: Setting, seed: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    by_label = [np.flatnonzero(labels == label) for label in range(CLASSES)]
    while True:
        if setting.labels is None:
            yield random.integers(len(labels), size=BATCH)
        else:
            chosen = [
                random.choice(by_label[label], setting.group // setting.labels)
                for _ in range(BATCH // setting.group)
                for label in random.choice(CLASSES, setting.labels, replace=False)
            ]
            yield np.concatenate(chosen)


def train(
    norm: str, setting: Setting, seed: int, steps: int, images: np.ndarray, labels: np.ndarray
) -> dict[str, Tensor]:
    """Both norms get the same initial weights, batches, optimizer and momentum."""
    torch.manual_seed(seed)
    if norm == "brn":
        model = network(norm, schedule=Schedule.for_steps(steps), microbatch_size=setting.group)
    else:
        model = network(norm)
        for index, layer in enumerate(model):
            if isinstance(layer, nn.BatchNorm2d):
                model[index] = GroupedBatchNorm(layer.num_features, setting.group)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _, chosen in zip(range(steps), draw_batches(labels, setting, seed), strict=False):
        x, target = torch.from_numpy(images[chosen]), torch.from_numpy(labels[chosen])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), target).backward()
        optimizer.step()
        decay.step()
    return model.state_dict()


def folded_accuracy(model: nn.Module, images: np.ndarray, labels: np.ndarray) -> float:
    """Percent correct, from the folded ONNX model in onnxruntime."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "folded.onnx")
        renorm_onnx.export(model, (torch.from_numpy(images[:8]),), path, fold=True)
        session = renorm_onnx.load_session(path, threads=torch.get_num_threads())
    name = session.get_inputs()[0].name
    logits = [session.run(None, {name: part})[0] for part in np.array_split(images, 100)]
    return 100 * float(np.mean(np.concatenate(logits).argmax(1) == labels))


Results = dict[tuple[Setting, str], list[float]]


def table(results: Results) -> str:
    lines = ["| Setting | BatchNorm | BatchRenorm | Difference |", "|---|---|---|---|"]
    for setting in SETTINGS:
        runs = [results[setting, norm] for norm in NORMS]
        means = [statistics.mean(run) for run in runs]
        cells = [
            f"{m:.1f} ({min(r):.1f} to {max(r):.1f})" for m, r in zip(means, runs, strict=True)
        ]
        lines.append(f"| {setting.title} | {' | '.join(cells)} | {means[1] - means[0]:+.1f} |")
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for (norm, title), offset in zip(NORMS.items(), (-0.19, 0.19), strict=True):
        rows = np.arange(len(SETTINGS)) + offset
        runs = np.array([results[setting, norm] for setting in SETTINGS])
        axes.barh(rows, runs.mean(1), 0.36, label=title)
        axes.plot(runs, rows, "k|", markersize=6)
        for row, run in zip(rows, runs, strict=True):
            axes.text(run.max() + 1, row, f"{statistics.mean(run):.1f}", va="center", fontsize=9)
    axes.set_yticks(range(len(SETTINGS)), [setting.title for setting in SETTINGS])
    axes.set(xlim=(0, 100), xlabel="Fashion-MNIST test accuracy (%); a tick is one seed")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with replacing(path) as staged:
        figure.savefig(staged, dpi=120, format=path.suffix[1:] or "png")


@click.command(help=__doc__.splitlines()[0], context_settings={"show_default": True})
@click.option("--data", type=Path, default=fashion_mnist.DEFAULT_FOLDER, help="The data's folder.")
@click.option("--steps", type=click.IntRange(1), default=3000, help="Steps of 32 images in a run.")
@click.option("--seeds", type=click.IntRange(1), default=3, help="Runs of each norm and setting.")
@click.option(
    "--checkpoints",
    type=Path,
    default="build/paper",
    help="Where trained networks are kept. A run that is already there is not trained again.",
)
@click.option("--plot", "plot_path", type=Path, default="build/paper.png", help="Plot to write.")
def main(data: Path, steps: int, seeds: int, checkpoints: Path, plot_path: Path) -> None:
    runs = list(product(range(seeds), SETTINGS, NORMS))
    results: Results = {(setting, norm): [] for setting in SETTINGS for norm in NORMS}
    try:
        training_set, test_set = (fashion_mnist.load(split, data) for split in ("train", "test"))
        for folder in (checkpoints, plot_path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        for number, (seed, setting, norm) in enumerate(runs, start=1):
            title = f"[{number}/{len(runs)}] {NORMS[norm]}, {setting.title}, seed {seed}: "
            click.echo(title, nl=False, err=True)
            path = checkpoints / f"{norm}-{setting.group}-{setting.labels}-{steps}-{seed}.pt"
            if not path.exists():
                state = train(norm, setting, seed, steps, *training_set)
                with replacing(path) as staged:
                    torch.save(state, staged)
            model = network(norm)
            model.load_state_dict(torch.load(path, weights_only=True))
            results[setting, norm].append(folded_accuracy(model, *test_set))
            click.echo(f"{results[setting, norm][-1]:.2f}%", err=True)
        click.echo(table(results))
        plot(results, plot_path)
    except (RenormError, OSError) as error:
        raise click.UsageError(str(error)) from error


if __name__ == "__main__":
    main()
