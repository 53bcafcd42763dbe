"""Everything that the commands print. Names from a model are never read as markup."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from renorm_onnx.errors import InputError

__all__ = ["print_error", "print_json", "print_line", "print_table", "working"]


def _plain(text: object) -> str:
    """Spell out control characters, which a terminal would obey, and those that it cannot show."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _print(text: str, *, err: bool = False) -> None:
    """If the reader has left, as `head` does, go on: the exit status still tells the outcome."""
    try:
        click.echo(text, err=err)
    except OSError as error:
        # Or Python would try again, and fail again, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        if not err and not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot print the result: {error.strerror}") from error


def print_line(text: str) -> None:
    _print(_plain(text))


def print_error(text: str) -> None:
    _print(f"error: {_plain(text)}", err=True)


def print_json(data: object) -> None:
    _print(json.dumps(data, indent=2, allow_nan=False))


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
    with console.capture() as rendered:
        console.print(table)
    _print(rendered.get().removesuffix("\n"))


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
