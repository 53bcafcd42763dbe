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

_PREFIX = ".renorm-"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        if path.exists() and not path.is_file():
            kind = "a directory" if path.is_dir() else "not a regular file"
            raise InputError(f"{path}: cannot write it: it is {kind}")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: cannot write it: it is read-only")
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from error


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A scratch folder beside `path`, from which a rename is atomic."""
    with _writing(path), tempfile.TemporaryDirectory(prefix=_PREFIX, dir=path.parent) as folder:
        yield Path(folder)


def move_into_place(staged: Path, path: Path) -> None:
    if path.exists():
        shutil.copymode(path, staged)  # A private file stays private.
    staged.replace(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path whose file replaces `path` if the block succeeds."""
    target = Path(path)
    # Not in a scratch folder: removing one can wait for the disk longer than a fold takes.
    staged = target.parent / f"{_PREFIX}{os.urandom(8).hex()}{target.suffix}"
    with _writing(target):
        staged.touch(exist_ok=False)
        try:
            yield staged
            move_into_place(staged, target)
        finally:
            staged.unlink(missing_ok=True)
