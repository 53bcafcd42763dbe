"""A model past 2 GB, and graphs of up to 100,000 nodes."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx

import renorm_onnx
from tools.benchmarks import peers
from tools.benchmarks.generated import SHAPES, write_large
from tools.benchmarks.harness import Table, medians

ROUNDS = 3
LARGE_ROUNDS = 6
Job = Callable[[Path, Path], None]


def copy_the_data(source: Path, target: Path) -> None:
    shutil.copyfile(f"{source}.data", f"{target}.data")


def fold_and_verify(source: Path, target: Path) -> None:
    if not renorm_onnx.fold(source, target).verification:
        raise RuntimeError("the large model was not verified")


def _measure(job: Job, source: Path) -> tuple[float, float]:
    """Seconds and peak megabytes. A small run first does the imports."""
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        job(source.with_name("small.onnx"), Path(folder, "small.onnx"))
        start = time.perf_counter()
        job(source, Path(folder, "out.onnx"))
        seconds = time.perf_counter() - start
    # Unlike getrusage, this does not inherit the parent's peak.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["VmHWM"].split()[0]) * 1024 / 1e6


def _in_new_process(job: Job, source: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, job, source).result()


def _past_2_gb(folder: Path) -> Table:
    jobs: dict[str, Job] = {
        "copying the data file": copy_the_data,
        "renorm-onnx": peers.ours,
        "renorm-onnx, with verification": fold_and_verify,
        "onnxscript": peers.onnxscript,
    }
    write_large(folder / "small.onnx", 2, 64)
    write_large(folder / "large.onnx")
    os.sync()  # Or the first job would compete with the writing of its input.
    rounds = []
    for index in range(LARGE_ROUNDS):
        # A job finds the page cache as its forerunner left it, so the order alternates.
        order = list(jobs)[:: -1 if index % 2 else 1]
        rounds.append({name: _in_new_process(jobs[name], folder / "large.onnx") for name in order})
    seconds = {name: statistics.median(r[name][0] for r in rounds) for name in jobs}
    copy = seconds["copying the data file"]
    return Table(
        "A 3.2 GB model",
        f"48 Gemm and norm layers, 4096 wide, with external data in the page cache. Median of "
        f"{LARGE_ROUNDS} interleaved rounds, each job in a new process; its peak resident memory "
        "includes Python and the imports. The copy is `shutil.copyfile`.",
        ["job", "seconds", "over the copy", "peak MB"],
        [
            [
                name,
                f"{value:.2f}",
                f"{value / copy:.2f}x",
                f"{max(r[name][1] for r in rounds):,.0f}",
            ]
            for name, value in seconds.items()
        ],
    )


def _scaling(folder: Path) -> Table:
    sizes = (1_000, 10_000, 100_000)
    table = Table(
        "Graph size",
        "Microseconds per node, file to file, without verification; median of 3 interleaved "
        "rounds. In brackets, the norms folded. Level figures mean linear time.",
        ["graph", *(f"{size:,} nodes" for size in sizes)],
    )
    for name, build in SHAPES.items():
        paths = {size: folder / f"{size}.onnx" for size in sizes}
        for size, path in paths.items():
            onnx.save(build(size), path)
        # Always a new file: replacing one waits for the disk.
        targets = (folder / f"{name}.{number}.onnx" for number in itertools.count())
        jobs = {
            str(size): lambda path=path, targets=targets: peers.ours(path, next(targets))
            for size, path in paths.items()
        }
        seconds = medians(jobs, ROUNDS, warmup=0)
        cells = []
        for size, path in paths.items():
            report = renorm_onnx.inspect(path)
            count = f"{len(report.folded):,}/{len(report.entries):,}"
            cells.append(f"{1e6 * seconds[str(size)] / size:.0f} ({count})")
        table.rows.append([name, *cells])
    return table


def run() -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        return [_past_2_gb(Path(folder)), _scaling(Path(folder))]
