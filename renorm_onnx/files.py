"""Reading the files that people bring, and writing so that no failure harms an earlier file."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from renorm_onnx.errors import InputError

__all__ = [
    "FilePath",
    "identify",
    "keep_private",
    "locked",
    "move_into_place",
    "reading",
    "refuse_overwrite",
    "replacing",
    "same_file",
    "staging",
    "writing",
]

FilePath = str | os.PathLike[str]

_PREFIX = ".renorm-"
_SIGNATURES = [
    (0, b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the real file"),
    (0, b"\x1f\x8b", "compressed with gzip; decompress it first"),
    (0, b"BZh", "compressed with bzip2; decompress it first"),
    (0, b"\xfd7zXZ", "compressed with xz; decompress it first"),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd; decompress it first"),
    (257, b"ustar", "a tar archive; unpack it first"),
    (4, b"ORTM", "in onnxruntime's .ort format; use the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (0, b"\x89HDF", "an HDF5 file"),
    (8, b'{"', "a safetensors checkpoint"),
]


def identify(head: bytes) -> str | None:
    """What a file is, from its first 512 bytes, if it is of a kind that is brought by mistake."""
    is_zip = head.startswith(b"PK\x03\x04")
    if head[:2] in (b"\x80\x02", b"\x80\x04", b"\x80\x05") or (is_zip and b"/data.pkl" in head):
        return "a PyTorch checkpoint"
    kinds = (kind for offset, start, kind in _SIGNATURES if head.startswith(start, offset))
    return "a zip archive" if is_zip else next(kinds, None)


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file that is not empty. The system's errors become InputErrors."""
    try:
        status = path.stat()  # First, because opening a pipe waits for a writer.
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path}: it is a pipe or a device; save its content to a file first")
        with path.open("rb") as file:
            if not status.st_size:
                raise InputError(f"{path}: the file is empty")
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror or error}") from error


@contextmanager
def writing(path: FilePath) -> Iterator[Path]:
    """The file that writing to `path` replaces: a link stays, and what it points to is written."""
    try:
        mode = stat.S_IFREG
        with suppress(FileNotFoundError):
            mode = Path(path).stat().st_mode
            if not os.access(path, os.W_OK):
                raise InputError(f"{path}: cannot write it: it is read-only")
        if not stat.S_ISREG(mode):
            kind = "a directory" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise InputError(f"{path}: cannot write it: it is {kind}")
        yield Path(os.path.realpath(path) if Path(path).is_symlink() else path)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from error


def same_file(path: FilePath, other: object) -> bool:
    """Whether both are paths of one file, by whatever name or link."""
    if not isinstance(other, str | os.PathLike):
        return False
    try:
        return Path(path).samefile(other)
    except FileNotFoundError:  # Only two missing files need the slower look at their names.
        return not Path(other).exists() and os.path.realpath(path) == os.path.realpath(other)
    except OSError:
        return False


def refuse_overwrite(output: FilePath, inputs: Iterable[object]) -> None:
    """Raise if `output` is one of a command's `inputs`. Those that are no paths are skipped."""
    if any(same_file(output, other) for other in inputs):
        raise InputError(f"{output}: cannot write it: it is one of the files being read")


@contextmanager
def staging(path: FilePath) -> Iterator[Path]:
    """A private scratch folder from which a rename to `path` is atomic."""
    with writing(path) as target, tempfile.TemporaryDirectory("", _PREFIX, target.parent) as folder:
        yield Path(folder)


@contextmanager
def replacing(path: FilePath, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """A temporary path whose file replaces `path` if the block succeeds.

    A new file is as private as the `sources` of its content.
    """
    with writing(path) as target:
        # Not in a scratch folder: removing one can wait for the disk longer than a fold takes.
        staged = target.parent / f"{_PREFIX}{os.urandom(8).hex()}{Path(path).suffix}"
        try:
            staged.touch(_mode_within([target, *sources]), exist_ok=False)
            yield staged
            move_into_place(staged, target, durable=target.exists())
        finally:
            staged.unlink(missing_ok=True)


def keep_private(path: Path, sources: Iterable[Path]) -> None:
    """Let nobody at `path` who is not allowed at all of `sources`."""
    path.chmod(path.stat().st_mode & _mode_within(sources))


def _mode_within(sources: Iterable[Path]) -> int:
    mode = 0o666
    for source in sources:
        with suppress(OSError):
            mode &= source.stat().st_mode
    return mode | 0o600


def move_into_place(staged: Path, target: Path, *, durable: bool) -> None:
    """Rename, keeping `target`'s owner and mode. If `durable`, it survives a power cut."""
    if durable:
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
    if target.exists():
        if sys.platform != "win32":
            with suppress(OSError):  # Only some users may give a file away.
                os.chown(staged, target.stat().st_uid, target.stat().st_gid)
        shutil.copymode(target, staged)
    staged.replace(target)
    if durable:
        with suppress(OSError), _opened(target.parent) as folder:  # Not every system can.
            os.fsync(folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other writers to `folder`, where the file system has locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.flock(stack.enter_context(_opened(folder)), fcntl.LOCK_EX)
        yield


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
