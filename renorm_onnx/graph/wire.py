"""Just enough of protobuf's wire format to move weights past it, since it copies all it touches."""

from __future__ import annotations

from collections.abc import Iterator
from mmap import mmap

import numpy as np

from renorm_onnx.graph.storage import Array

__all__ = ["header", "lift_weights"]

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Field numbers in a model, a graph and a tensor.
_WORTH_LIFTING = 1 << 13
_ALIGNMENT = 64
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
    spans: dict[int, tuple[int, int]] = {}
    indices = iter(range(len(content)))

    def stripped(begin: int, end: int, number: int, index: int = 0) -> bytes:
        pieces = []
        for tag, start, stop in _fields(content, begin, end, number):
            index = next(indices) if number == _INITIALIZER else index
            if number == _RAW_DATA:
                spans[index] = start, stop
                pieces.append(content[begin:tag])
            elif number == _GRAPH or stop - start >= _WORTH_LIFTING:
                inner = stripped(
                    start, stop, _INITIALIZER if number == _GRAPH else _RAW_DATA, index
                )
                pieces += [content[begin:tag], header(number, len(inner)), inner]
            else:
                continue
            begin = stop
        return b"".join([*pieces, content[begin:end]])

    skeleton, weights = stripped(0, len(content), _GRAPH), {}
    # One allocation, which gets huge pages. NumPy is slow on values that are not aligned.
    free = np.empty(sum(stop - start + _ALIGNMENT for start, stop in spans.values()), np.uint8)
    for index, (start, stop) in spans.items():
        weights[index] = data = free[: stop - start]
        data[:] = np.frombuffer(content, np.uint8, len(data), start)
        data.flags.writeable = False
        free = free[len(data) + -len(data) % _ALIGNMENT :]
    return skeleton, weights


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
