"""`renorm-onnx fold`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from renorm_onnx.cli import options, verify
from renorm_onnx.cli.terminal import print_json, print_line, print_table, working

if TYPE_CHECKING:
    from renorm_onnx.passes.report import Report

__all__ = ["command", "show_report"]

_MOST_ROWS = 500  # Laying out more takes longer than folding them.


@click.command("fold")
@click.argument("source", metavar="IN", type=options.FILE)
@click.option(
    "-o",
    "--output",
    required=True,
    type=options.FILE,
    metavar="OUT",
    help="Where to write the folded model. It may be IN.",
)
@options.no_verify
@options.inputs
@options.shapes
@click.option("--rtol", type=float, help="Error that verification allows. [default: by type]")
@click.option(
    "--statistics",
    type=options.FILE,
    metavar="STATS.npz",
    help="Adapted statistics to freeze into a model exported with --training.",
)
@options.json
def command(
    source: Path,
    output: Path,
    no_verify: bool,
    inputs: Path | None,
    shapes: dict[str | int, tuple[int, ...]],
    rtol: float | None,
    statistics: Path | None,
    as_json: bool,
) -> None:
    """Fold frozen norms into the weights around them.

    Takes BatchRenorm, BatchNormalization, and norms spelled out as Add, Sub, Mul and Div. The
    result is compared with IN in onnxruntime, and is written only if it matches.

    \b
    Example:
      renorm-onnx fold brn.onnx -o folded.onnx --inputs batch.npz
    """
    with working(f"reading {source}"):
        from renorm_onnx.folding import fold

        result = fold(
            source,
            output,
            verify=not no_verify,
            inputs=inputs,
            shapes=shapes or None,
            rtol=rtol,
            statistics=statistics,
        )
    if as_json:
        print_json({"output": str(output), **result.to_dict()})
        return
    show_report(result.report)
    if result.verification is not None:
        print_line("")
        verify.show(result.verification, as_json=False)
    if result.unverified:
        print_line(f"The result is unverified: {result.unverified}")
        print_line("To verify it, pass real inputs with --inputs DATA.npz, or sizes with --shape.")
    print_line(f"wrote {output}" + (" (unverified)" if result.verification is None else ""))


def show_report(report: Report, *, dry_run: bool = False) -> None:
    words = {"folded": "folds", "merged": "merges", "stayed": "stays"} if dry_run else {}
    entries = report.entries
    if len(entries) > _MOST_ROWS:
        entries = (report.stayed + report.folded)[:_MOST_ROWS]
    if entries:
        rows = ((e.name, e.form, words.get(e.status, e.status), e.detail) for e in entries)
        print_table(["norm", "form", "result", "where or why"], rows)
    if hidden := len(report.entries) - len(entries):
        print_line(f"... and {hidden} more; --json lists them all")
    print_line(report.summary.replace("folded", "would fold") if dry_run else report.summary)
