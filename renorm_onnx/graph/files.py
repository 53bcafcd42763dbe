"""Writing files so that a failure or an interrupt leaves earlier ones whole."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from renorm_onnx.errors import InputError

__all__ = ["move_into_place", "replacing", "staging"]


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A scratch folder beside `path`, from which a rename is atomic."""
    try:
        if path.exists() and not path.is_file():
            kind = "a directory" if path.is_dir() else "not a regular file"
            raise InputError(f"{path}: cannot write it: it is {kind}")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: cannot write it: it is read-only")
        with tempfile.TemporaryDirectory(prefix=".renorm-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from error


def move_into_place(staged: Path, path: Path) -> None:
    if path.exists():
        shutil.copymode(path, staged)  # A private file stays private.
    staged.replace(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path whose file replaces `path` if the block succeeds."""
    target = Path(path)
    with staging(target) as folder:
        yield folder / target.name
        move_into_place(folder / target.name, target)
