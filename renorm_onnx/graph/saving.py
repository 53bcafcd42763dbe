"""Saving a model and its data file as one atomic step.

Two files cannot be replaced at once. So the data goes under a name that nothing uses yet, and
the rename of the model file switches from the old pair to the new one.
"""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from renorm_onnx.errors import InputError
from renorm_onnx.graph.files import move_into_place, replacing, staging
from renorm_onnx.graph.loading import read_proto
from renorm_onnx.graph.model import Model, Stubs, copy_of
from renorm_onnx.graph.storage import Embedded
from renorm_onnx.graph.streaming import write_data, write_model
from renorm_onnx.graph.walk import all_tensors

__all__ = ["as_file", "save"]

SINGLE_FILE_LIMIT = onnx.checker.MAXIMUM_PROTOBUF - (1 << 20)


def save(
    model: Model,
    path: str | os.PathLike[str],
    *,
    check: Callable[[Path], object] | None = None,
    external_data: bool | None = None,
) -> None:
    """Write `model` to `path`. `check` sees the finished files first, and may raise to cancel.

    By default weights go to `<path>.data` if they came from a data file or outgrow protobuf.
    """
    target, check = Path(path), check or (lambda _: None)
    if target.resolve() in model.data_files:
        raise InputError(f"{target}: cannot write it: it is the data file of {model.label}")
    proto = copy_of(model.proto)
    stubs = model.stubs(proto)
    outside = _for_data_file(model, stubs, external_data)
    if not outside:
        with replacing(target) as staged:
            write_model(model, proto, stubs, staged)
            check(staged)
        return
    with staging(target) as folder:
        staged, data_name = folder / target.name, _unused_data_name(target)
        write_data(outside, folder / data_name)
        write_model(model, proto, stubs, staged)
        check(staged)
        usual = target.with_name(f"{target.name}.data")
        in_place = target.exists() and _is_same_file(model.label, target)
        replaceable = usual.name in _data_names(target) and (
            in_place or usual.resolve() not in model.data_files
        )
        _commit_pair(staged, data_name, target, mode_of=usual)
        if replaceable:
            with suppress(OSError):  # Without hard links, the data keeps its numbered name.
                _rename_data(target, data_name, usual, folder)


@contextmanager
def as_file(model: Model) -> Iterator[Path]:
    """A path from which a runtime can load `model`."""
    if model.path is not None:
        yield model.path
        return
    with tempfile.TemporaryDirectory(prefix="renorm-") as folder:
        path = Path(folder, "model.onnx")
        save(model, path)
        yield path


def _for_data_file(model: Model, stubs: Stubs, external_data: bool | None) -> Stubs:
    outside = []
    if external_data is None and model.data_files:
        outside = [pair for pair in stubs if not isinstance(pair[1], Embedded)]
    inside = sum(s.nbytes for _, s in stubs) - sum(s.nbytes for _, s in outside)
    # Measuring the skeleton means serializing it, so only when it could matter.
    is_close = inside > SINGLE_FILE_LIMIT / 4
    too_large = is_close and inside + model.proto.ByteSize() > SINGLE_FILE_LIMIT
    return stubs if external_data or too_large else outside


def _unused_data_name(target: Path) -> str:
    numbered = (f"{target.name}.{number}.data" for number in itertools.count(1))
    names = itertools.chain([f"{target.name}.data"], numbered)
    return next(name for name in names if not os.path.lexists(target.with_name(name)))


def _is_same_file(label: str, target: Path) -> bool:
    """Whether replacing `target` replaces the source; another link to it would live on."""
    source = Path(label)
    return source.name == target.name and source.parent.resolve() == target.parent.resolve()


def _locations(proto: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    external = (t for t in all_tensors(proto) if t.data_location == TensorProto.EXTERNAL)
    return [entry for t in external for entry in t.external_data if entry.key == "location"]


def _data_names(path: Path) -> set[str]:
    try:
        return {entry.value for entry in _locations(read_proto(path))}
    except (InputError, DecodeError):
        return set()


def _commit_pair(staged: Path, data_name: str, target: Path, mode_of: Path) -> None:
    data = target.with_name(data_name)
    if mode_of.is_file():
        shutil.copymode(mode_of, staged.with_name(data_name))
    try:
        staged.with_name(data_name).replace(data)
        move_into_place(staged, target)
    finally:
        if staged.exists():  # The switch did not happen.
            data.unlink(missing_ok=True)


def _rename_data(target: Path, data_name: str, usual: Path, folder: Path) -> None:
    """Give the new data the old data's name. `target` has its data after every step."""
    proto = read_proto(target)
    for entry in _locations(proto):
        entry.value = usual.name
    staged = folder / target.name
    staged.write_bytes(proto.SerializeToString())
    (folder / usual.name).hardlink_to(target.with_name(data_name))
    try:
        (folder / usual.name).replace(usual)
        move_into_place(staged, target)
    finally:  # onnx refuses a data file that has two links.
        (usual if staged.exists() else target.with_name(data_name)).unlink()
