"""The long run of the fold's property test: python -m tools.fuzz_fold --graphs 20000"""

from __future__ import annotations

import sys
from collections import Counter

import click
from rich.progress import track

from testbed.judging import judge, run
from testbed.random_graphs import random_model


@click.command(help="Fold random graphs and compare their outputs with the originals'.")
@click.option("--graphs", default=20_000, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(graphs: int, first_seed: int) -> None:
    totals: Counter[str] = Counter()
    for seed in track(range(first_seed, first_seed + graphs), "folding"):
        model, feed = random_model(seed)
        try:
            expected = run(model, feed)
        except Exception:  # onnxruntime's errors share no narrower base class.
            totals["graphs that onnxruntime cannot run"] += 1
            continue
        totals["graphs judged"] += 1
        try:
            report = judge(model, feed, expected).report
        except Exception as error:
            totals["failures"] += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:200]}")
        else:
            totals.update(f"norms {entry.status}" for entry in report.entries)
    print(", ".join(f"{count} {what}" for what, count in sorted(totals.items())))
    sys.exit(bool(totals["failures"]))


if __name__ == "__main__":
    main()
