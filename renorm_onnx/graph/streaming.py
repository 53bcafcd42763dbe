"""Serializing a model one weight at a time, so that the whole file is never in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from renorm_onnx.graph.model import Model
from renorm_onnx.graph.storage import Embedded, Storage

__all__ = ["write_data", "write_model"]

_PAGE = 4096  # Runtimes can map a tensor straight from the file if it starts on a page.


@dataclass
class _Stream:
    size: int
    chunks: Iterable[Any]


def _whole(data: bytes) -> _Stream:
    return _Stream(len(data), [data])


def _header(number: int, size: int) -> bytes:
    """Protobuf's tag and length for a field of bytes, of a number below 16."""
    digits = [size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def _with_field(message: Any, name: str, values: list[_Stream]) -> _Stream:
    """What `message` would serialize to with `values` in field `name`. Consumes `message`."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    full = message.SerializeToString()
    for field, _ in message.ListFields():
        if field.number < number:
            message.ClearField(field.name)
    cut = len(full) - message.ByteSize()
    parts = [_whole(full[:cut])]
    for value in values:
        parts += [_whole(_header(number, value.size)), value]
    parts.append(_whole(full[cut:]))
    return _Stream(sum(p.size for p in parts), chain.from_iterable(p.chunks for p in parts))


def _lazy_chunks(storage: Storage) -> Iterator[Any]:
    yield from storage.chunks()


def _tensor(stub: TensorProto, storage: Storage) -> _Stream:
    if isinstance(storage, Embedded) and not storage.tensor.HasField("raw_data"):
        storage.fill(stub)
        return _whole(stub.SerializeToString())
    stub.ClearField("external_data")
    stub.ClearField("data_location")
    if isinstance(storage, Embedded) and storage.tensor.HasField("data_location"):
        stub.data_location = TensorProto.DEFAULT
    return _with_field(stub, "raw_data", [_Stream(storage.nbytes, _lazy_chunks(storage))])


def _is_stub(tensor: TensorProto) -> bool:
    # `write_data` gives a reference an offset and a length as well.
    return tensor.data_location == TensorProto.EXTERNAL and len(tensor.external_data) == 1


def write_model(
    model: Model, proto: onnx.ModelProto, stubs: list[tuple[TensorProto, Storage]], path: Path
) -> None:
    """Write `proto`, a spare copy of the skeleton, with the values of `stubs` inside it."""
    initializers = [
        _tensor(t, model.storage(t)) if _is_stub(t) else _whole(t.SerializeToString())
        for t in proto.graph.initializer
    ]
    for stub, storage in stubs:
        if _is_stub(stub):  # Only nested tensors are left.
            storage.fill(stub)
    graph = _with_field(proto.graph, "initializer", initializers)
    with path.open("wb", buffering=1 << 18) as file:
        file.writelines(_with_field(proto, "graph", [graph]).chunks)


def write_data(stubs: list[tuple[TensorProto, Storage]], path: Path) -> None:
    """Write the values of `stubs` to a data file, and point the stubs at it."""
    with path.open("wb") as file:
        for stub, storage in stubs:
            if storage.nbytes >= 16 * _PAGE:
                file.write(bytes(-file.tell() % _PAGE))
            stub.external_data[0].value = path.name
            stub.external_data.add(key="offset", value=str(file.tell()))
            stub.external_data.add(key="length", value=str(storage.nbytes))
            file.writelines(storage.chunks())
