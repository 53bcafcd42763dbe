"""`renorm-onnx inspect`."""

from __future__ import annotations

from pathlib import Path

import click

from renorm_onnx.cli import options
from renorm_onnx.cli.fold import show_report
from renorm_onnx.cli.terminal import print_json, print_line, working

__all__ = ["command"]


@click.command("inspect")
@click.argument("source", metavar="IN", type=options.FILE)
@options.json
def command(source: Path, as_json: bool) -> None:
    """List each norm and what a fold would do with it.

    A dry run: shows each norm's form, where it would go or why it would stay, and statistics
    that look wrong. Nothing is written.
    """
    with working(f"reading {source}"):
        from renorm_onnx.folding import inspect

        report = inspect(source)
    if as_json:
        print_json(report.to_dict())
        return
    show_report(report, dry_run=True)
    for entry in report.entries:
        for warning in entry.warnings:
            print_line(f"suspicious: {entry.name}: {warning}")
