"""What every benchmark section shares: interleaved medians and result tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from renorm_onnx.runtime.timing import interleave

DOCS = Path(__file__).parents[2] / "docs"


@dataclass
class Table:
    """One result. `method` says in a sentence or two what was timed; cells are final text."""

    title: str
    method: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)


def medians(
    jobs: Mapping[str, Callable[[], object]], rounds: int, *, warmup: int = 1, calls: int = 1
) -> dict[str, float]:
    """Median seconds per call of each job, from one interleaved run."""
    timings = interleave(jobs, rounds, warmup=warmup, calls=calls)
    return {name: statistics.median(seconds) for name, seconds in timings.items()}


def run_section(name: str) -> list[Table]:
    return import_module(f"tools.benchmarks.{name}").run()
