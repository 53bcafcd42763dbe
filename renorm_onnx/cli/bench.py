"""`renorm-onnx bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from renorm_onnx.cli import options
from renorm_onnx.cli.run import kernel
from renorm_onnx.cli.terminal import print_json, print_table, working

__all__ = ["command"]

_COUNT = click.IntRange(min=1)


@click.command("bench", short_help="Compare the latency of models.")
@click.argument("sources", metavar="A [B ...]", nargs=-1, required=True, type=options.FILE)
@options.inputs
@options.shapes
@click.option("--threads", type=_COUNT, metavar="N", help="Threads.  [default: one per core]")
@click.option("--rounds", type=_COUNT, metavar="N", default=30, help="Rounds.  [default: 30]")
@kernel
@options.runtime
@options.provider
@options.json
def command(sources: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Time models in turn, round after round, so that a busy machine slows them all alike.

    The spread is the interquartile range. The ratio is a model's median over that of A, so below
    1 is faster.

    \b
    Example:
      renorm-onnx bench brn.onnx folded.onnx --shape 8x3x224x224 --threads 1
    """
    with working("loading"):
        from renorm_onnx.runtime.bench import bench

        results = bench(*sources, **settings)
    if as_json:
        used = {name: settings[name] for name in ("runtime", "threads", "rounds")}
        print_json(used | {"models": [result.to_dict() for result in results]})
        return
    print_table(
        ["model", "inputs", "median ms", "spread ms", "ratio"],
        (
            [
                result.model,
                ", ".join("x".join(map(str, s)) or "scalar" for s in result.shapes.values()),
                f"{result.median_ms:.4f}",
                f"{result.spread_ms:.4f}",
                f"{result.ratio:.2f}",
            ]
            for result in results
        ),
    )
