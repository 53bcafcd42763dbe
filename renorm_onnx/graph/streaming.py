"""Serializing a model one weight at a time, so that the whole file is never in memory."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from renorm_onnx.graph.loading import text_format
from renorm_onnx.graph.model import Model, Stubs
from renorm_onnx.graph.storage import Embedded, Storage
from renorm_onnx.graph.walk import all_tensors
from renorm_onnx.graph.wire import header

__all__ = ["write_data", "write_model", "write_proto"]

_PAGE = 4096  # Runtimes can map a tensor straight from the file if it starts on a page.
_SEGMENT_BYTES = 1 << 21
_THREADS = min(4, os.cpu_count() or 1)

_Pieces = list[bytes | Storage]


def write_model(model: Model, proto: onnx.ModelProto, stubs: Stubs, path: Path) -> None:
    """Write `proto`, a spare copy of the skeleton, with the values of `stubs` inside it."""
    is_text = text_format(path)
    initializers = [
        _tensor(tensor, model.storage(tensor)) if _is_stub(tensor) else [tensor.SerializeToString()]
        for tensor in (() if is_text else proto.graph.initializer[:])
    ]
    for stub, storage in stubs:
        if _is_stub(stub):  # What was not streamed above.
            storage.fill(stub)
    if is_text:
        write_proto(proto, path)
        return
    graph = _with_field(proto.graph, "initializer", initializers)
    _write(_with_field(proto, "graph", [graph]), path)


def write_proto(proto: onnx.ModelProto, path: Path) -> None:
    """Write `proto` as it is, in the format of `path`'s extension."""
    form = text_format(path) or "protobuf"
    content = onnx.serialization.registry.get(form).serialize_proto(proto)
    if form == "onnxtxt":  # Its printer writes more than its parser reads, and less than there is.
        try:
            parsed = onnx.parser.parse_model(content.decode())
        except (onnx.parser.ParseError, ValueError, RuntimeError):
            parsed = None
        if parsed is None or len([*all_tensors(parsed)]) != len([*all_tensors(proto)]):
            raise OSError("onnx's text format cannot hold this model; use .onnx or .json")
    path.write_bytes(content)


def write_data(stubs: Stubs, path: Path) -> None:
    """Write the values of `stubs` to a data file, and point the stubs at it."""
    pieces: _Pieces = []
    offset = 0
    for stub, storage in stubs:
        padding = -offset % _PAGE if storage.nbytes >= 16 * _PAGE else 0
        pieces += [bytes(padding), storage]
        stub.external_data[0].value = path.name
        stub.external_data.add(key="offset", value=str(offset + padding))
        stub.external_data.add(key="length", value=str(storage.nbytes))
        offset += padding + storage.nbytes
    _write(pieces, path)


def _is_stub(tensor: TensorProto) -> bool:
    # `write_data` gives a reference an offset and a length as well.
    return tensor.data_location == TensorProto.EXTERNAL and len(tensor.external_data) == 1


def _tensor(stub: TensorProto, storage: Storage) -> _Pieces:
    if isinstance(storage, Embedded) and not storage.is_raw:
        storage.fill(stub)
        return [stub.SerializeToString()]
    stub.ClearField("external_data")
    stub.ClearField("data_location")
    if isinstance(storage, Embedded) and storage.tensor.HasField("data_location"):
        stub.data_location = TensorProto.DEFAULT
    return _with_field(stub, "raw_data", [[storage]])


def _with_field(message: Any, name: str, values: list[_Pieces]) -> _Pieces:
    """What `message` would serialize to with `values` in field `name`. Consumes `message`."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    full = message.SerializeToString()
    for field, _ in message.ListFields():
        if field.number < number:
            message.ClearField(field.name)
    cut = len(full) - message.ByteSize()
    pieces = [full[:cut]]
    for value in values:
        pieces += [header(number, sum(map(_size, value))), *value]
    return [*pieces, full[cut:]]


def _write(pieces: _Pieces, path: Path) -> None:
    """Threads write a segment each, so that one weight is scaled while another is copied."""
    segments: dict[int, _Pieces] = {0: []}
    start = end = 0
    for piece in pieces:
        if end - start >= _SEGMENT_BYTES:
            segments[start := end] = []
        segments[start].append(piece)
        end += _size(piece)
    path.touch()
    if len(segments) == 1:
        _write_at(path, 0, pieces)
        return
    pool = ThreadPoolExecutor(_THREADS)
    try:
        list(pool.map(partial(_write_at, path), segments, segments.values()))
    finally:
        pool.shutdown(cancel_futures=True)


def _write_at(path: Path, offset: int, pieces: _Pieces) -> None:
    with path.open("r+b", buffering=1 << 18) as file:
        file.seek(offset)
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                file.writelines(chunk.data for chunk in piece.chunks())


def _size(piece: bytes | Storage) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes
