"""Everything that the commands print. Names from a model are never read as markup."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

__all__ = ["print_error", "print_json", "print_line", "print_table", "working"]


def _plain(text: object) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_line(text: str) -> None:
    click.echo(_plain(text))


def print_error(text: str) -> None:
    click.echo(f"error: {_plain(text)}", err=True)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(_plain(name)), overflow="fold") for name in columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(_plain(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # A row on one line, for grep.
    console.print(table)


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a spinner, the elapsed time and the library's latest step on a terminal's stderr."""
    import logging

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    progress = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = progress.add_task(_plain(description))

    class Steps(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Warnings repeat what results say, and each command prints its result.
            if record.levelno == logging.INFO:
                progress.update(task, description=_plain(record.getMessage()))

    logger, handler = logging.getLogger("renorm_onnx"), Steps()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with progress:
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
