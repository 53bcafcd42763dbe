"""Just enough of protobuf's wire format to move weights past it, since it copies all it touches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from mmap import mmap

import numpy as np

from renorm_onnx.graph.storage import Array

__all__ = ["header", "lift_weights"]

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Field numbers in a model, a graph and a tensor.
_WORTH_LIFTING = 1 << 13
_WIDTHS = {1: 8, 5: 4}  # Of the kinds of field that have a fixed one.


def header(number: int, size: int) -> bytes:
    """The tag and length for a field of bytes, of a number below 16."""
    encoded = bytearray([number << 3 | 2])
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def lift_weights(content: mmap) -> tuple[bytes, dict[int, Array]]:
    """A serialized model less the raw data of its large initializers, and that data by index.

    The data is copied, so it outlasts any change to the file. Damage raises a LookupError.
    """
    weights: dict[int, Array] = {}
    indices = itertools.count()

    def edited(
        number: int, begin: int, end: int, edit: Callable[[int, int], bytes | None]
    ) -> bytes:
        """The message, with each field of this number replaced by what `edit` makes of it."""
        pieces = []
        for tag, start, stop in _fields(content, begin, end, number):
            if (inner := edit(start, stop)) is not None:
                prefix = b"" if number == _RAW_DATA else header(number, len(inner))
                pieces += [content[begin:tag], prefix, inner]
                begin = stop
        return b"".join([*pieces, content[begin:end]])

    def tensor(start: int, stop: int) -> bytes | None:
        def lift(first: int, last: int) -> bytes:
            weights[index] = np.frombuffer(content[first:last], np.uint8)
            return b""

        index = next(indices)
        return edited(_RAW_DATA, start, stop, lift) if stop - start >= _WORTH_LIFTING else None

    def graph(start: int, stop: int) -> bytes | None:
        return edited(_INITIALIZER, start, stop, tensor)

    return edited(_GRAPH, 0, len(content), graph), weights


def _fields(content: mmap, at: int, end: int, number: int) -> Iterator[tuple[int, int, int]]:
    """Where each bytes field of this number has its tag, its first byte and its end."""
    wanted = number << 3 | 2
    while at < end:
        tag, size, start = content[at], content[at + 1], at + 2
        if (tag | size) & 0x80:  # One of them takes more than a byte.
            tag, start = _varint(content, at)
            size, start = (0, start + 1) if tag & 7 in _WIDTHS else _varint(content, start)
        if (kind := tag & 7) == 2:
            stop = start + size
        else:
            stop = start - 1 + _WIDTHS[kind] if kind else start
        if stop > end or tag < 8:
            raise IndexError("this is no field")
        if tag == wanted:
            yield at, start, stop
        at = stop


def _varint(content: mmap, at: int) -> tuple[int, int]:
    if (value := content[at]) < 0x80:
        return value, at + 1
    if (high := content[at + 1]) < 0x80:
        return value & 0x7F | high << 7, at + 2
    value = 0
    for length, byte in enumerate(content[at : at + 10]):
        value |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return value, at + length + 1
    raise IndexError("a number does not end")
