"""Feeds for a model: the user's arrays, fitted to its inputs, or generated ones."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renorm_onnx.errors import InputError, one_line
from renorm_onnx.graph.loading import Source, load
from renorm_onnx.graph.model import Model
from renorm_onnx.graph.walk import all_nodes
from renorm_onnx.runtime.signature import Input, inputs_of, is_float

__all__ = ["Feed", "Shapes", "as_array", "generate_inputs", "read_arrays", "read_inputs"]

Feed = dict[str, Any]
# Keys: an input's name or position, with its shape, or a symbolic dimension, with its size.
Shapes = Mapping[Any, Sequence[int] | int]

MAX_GENERATED_ELEMENTS = 1 << 30
# By rank, for dimensions of no fixed size. Images must survive a CNN's five halvings.
_FREE_SIZE = {4: 64, 5: 32}


def read_inputs(source: Source, inputs: Any) -> Feed:
    """Check `inputs` against the model and convert them to its types.

    `inputs` is the path of an .npz file, a mapping by name, a sequence in order, or one array.
    """
    model = load(source)
    wanted = inputs_of(model)
    required = [entry.name for entry in wanted if entry.required]
    origin = "the inputs"
    if isinstance(inputs, str | os.PathLike):
        origin, inputs = str(inputs), _read_arrays(Path(inputs), required)
    if not isinstance(inputs, Mapping):
        values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        names = [entry.name for entry in wanted] if len(values) == len(wanted) else required
        if len(values) != len(names):
            raise InputError(
                f"{origin}: {len(values)} given, but {model.label} takes {len(names)}: {names}"
            )
        inputs = dict(zip(names, values, strict=True))

    absent = [entry for entry in wanted if entry.name not in inputs]
    known = {value.name for value in (*model.proto.graph.input, *model.proto.graph.output)}
    # Labels and the like may ride along, unless they could be a misspelt optional input.
    if any(entry.required for entry in absent) or (absent and not known.issuperset(inputs)):
        missing = [entry.name for entry in absent if entry.required] or [e.name for e in absent]
        raise InputError(
            f"{origin}: no array for {_listed(missing)}, which {model.label} takes; "
            f"found {_listed(list(inputs)) or 'no arrays'}"
        )
    return {e.name: _fit(e, inputs[e.name], origin) for e in wanted if e.name in inputs}


def as_array(value: Any) -> NDArray[Any]:
    """An array from anything array-like, PyTorch tensors on any device included."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":  # onnx has taught NumPy this name.
        return np.asarray(tensor.float().numpy().astype("bfloat16"))
    return np.asarray(tensor.numpy(force=True))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def read_arrays(path: Path) -> dict[str, NDArray[Any]] | NDArray[Any]:
    """The arrays of an .npz file by name, or the one array of an .npy file."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise InputError(f"{path}: it is not an .npz file; numpy.savez writes those")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror or error}") from error
    except Exception as error:  # zipfile, zlib and NumPy share no narrower base class.
        raise InputError(f"{path}: cannot read it as an .npz file: {one_line(error)}") from error


def _read_arrays(path: Path, required: list[str]) -> Any:
    """As `read_arrays`, but arrays that were saved without names come as a list."""
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        return arrays
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(required))]
    return list(arrays.values()) if unnamed and set(arrays) != set(required) else arrays


def _fit(entry: Input, value: Any, origin: str) -> Any:
    if entry.kind == "map" or (value is None and not entry.required):
        return value
    if entry.kind == "sequence":
        return [_convert(entry, item, origin) for item in value]
    array = _convert(entry, value, origin)
    entry.check_shape(array.shape, origin)
    return array


def _convert(entry: Input, value: Any, origin: str) -> NDArray[Any]:
    """Cast to the model's type. Floats may be rounded; no other value may change."""
    subject, wanted = f"{origin}: {entry.name!r}", entry.dtype
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} is not an array: {one_line(error)}") from error
    if array.dtype == np.dtype((np.void, wanted.itemsize)):  # How .npz stores bfloat16.
        array = array.view(wanted)
    if array.dtype == wanted:
        return np.asarray(array, order="C")
    if wanted.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    if wanted.kind == "O" or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        name = "strings" if wanted.kind == "O" else wanted.name
        raise InputError(f"{subject} holds {array.dtype}, but the model takes {name}")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted, order="C")
        kept = np.isfinite(cast) == np.isfinite(array) if is_float(wanted) else cast == array
    if not kept.all():
        raise InputError(f"{subject} holds {array.dtype} values that do not fit {wanted.name}")
    return cast


def generate_inputs(
    source: Source, *, shapes: Shapes | None = None, batch: int = 1, seed: int = 0
) -> Feed:
    """Random values for each input that has no default.

    `batch` sizes every free first axis that `shapes` does not. Seeds 0 and 1 between them give
    each boolean flag both values.
    """
    model = load(source)
    entries = [entry for entry in inputs_of(model) if entry.default is None]
    sizes = _resolve_shapes(entries, shapes or {}, batch, model.label)
    tables = _table_sizes(model) if any(entry.dtype.kind == "i" for entry in entries) else {}
    rng = np.random.default_rng(seed)
    feed: Feed = {}
    flags = 0
    for entry in entries:
        shape = sizes[entry.name]
        if entry.kind == "map":
            raise InputError(f"{model.label}: cannot generate the map that {entry.name!r} takes")
        if math.prod(shape) > MAX_GENERATED_ELEMENTS:
            raise InputError(
                f"{model.label}: {entry.name!r} of shape {list(shape)} is too large to generate; "
                f"the limit is {MAX_GENERATED_ELEMENTS:,} elements"
            )
        if entry.kind == "sequence":
            feed[entry.name] = [_random(rng, entry.dtype, shape, None) for _ in range(3)]
        elif entry.dtype == bool and math.prod(shape) == 1:
            # Seeds 2 and 3 set neighbouring flags against each other.
            feed[entry.name] = np.full(shape, (seed + seed // 2 * flags) % 2 == 0)
            flags += 1
        else:
            feed[entry.name] = _random(rng, entry.dtype, shape, tables.get(entry.name))
            if seed % 2 and len(shape) >= 4 and is_float(entry.dtype):
                feed[entry.name] = _with_patches(rng, feed[entry.name])
    return feed


def _with_patches(rng: np.random.Generator, noise: NDArray[Any]) -> NDArray[Any]:
    """Add coarse structure, as pictures have. Fine noise alone leaves some ReLUs all at zero."""
    cells = [
        np.arange(size) // (16 if axis and size >= 32 else 1)
        for axis, size in enumerate(noise.shape)
    ]
    coarse = rng.standard_normal([cell.max(initial=0) + 1 for cell in cells], dtype=np.float32)
    return np.asarray(0.96 * coarse[np.ix_(*cells)] + 0.28 * noise, noise.dtype)


def _random(
    rng: np.random.Generator, dtype: np.dtype[Any], shape: tuple[int, ...], table: int | None
) -> NDArray[Any]:
    values: Any
    if dtype == np.float64:
        values = rng.standard_normal(shape)
    elif is_float(dtype) or dtype.kind == "c":
        values = rng.standard_normal(shape, dtype=np.float32)
    elif dtype.kind == "O":
        values = rng.integers(0, 10, shape).astype(str)
    elif table:
        values = rng.integers(0, table, shape)
    elif dtype in (np.uint8, np.int8):  # Pixels, or quantized values.
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    elif math.prod(shape) == 1:  # A count, of which zero would run nothing.
        values = rng.integers(1, 4, shape)
    else:  # Valid as a mask, and as indices into almost anything.
        values = rng.integers(0, 2, shape)
    return np.asarray(values).astype(dtype, copy=False)


def _table_sizes(model: Model) -> dict[str, int]:
    """For each tensor that indexes stored tables, the length of the shortest."""
    stored = {tensor.name: tensor.dims for tensor in model.proto.graph.initializer}
    sizes: dict[str, int] = {}
    for node in all_nodes(model.proto):
        if node.op_type == "Gather" and len(node.input) == 2:
            dims = stored.get(node.input[0], ())
            axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
            length = dims[axis] if -len(dims) <= axis < len(dims) else 2
            sizes[node.input[1]] = min(length, sizes.get(node.input[1], length))
    return sizes


def _resolve_shapes(
    entries: list[Input], shapes: Shapes, batch: int, label: str
) -> dict[str, tuple[int, ...]]:
    by_key: dict[Any, Input] = {**dict(enumerate(entries)), **{e.name: e for e in entries}}
    named = {dim for entry in entries for dim in entry.dims or () if isinstance(dim, str)}
    symbols: dict[Any, int] = {}
    resolved = {}
    for key, given in shapes.items():
        shape = tuple(int(size) for size in np.atleast_1d(given))
        if min(shape, default=1) < 1:
            raise InputError(f"the shape for {key!r} has a size below 1: {list(shape)}")
        entry = by_key.get(key)
        if entry is not None and not (key in named and len(shape) == 1):
            entry.check_shape(shape, "the given shapes")
            resolved[entry.name] = shape
            pairs = zip(entry.dims or (), shape, strict=False)
            symbols.update((dim, size) for dim, size in pairs if dim in named)
            batch = shape[0] if entry.has_batch else batch
        elif key in named and len(shape) == 1:
            symbols[key] = shape[0]
        else:
            raise InputError(
                f"the shape for {key!r} fits nothing in {label}: its inputs are "
                f"{[e.name for e in entries]} and its symbolic dimensions {sorted(named)}"
            )
    for entry in entries:
        if entry.dims and entry.dims[0] in named:
            symbols.setdefault(entry.dims[0], batch)
    for entry in entries:
        dims = entry.dims or ()
        sizes = []
        for axis, dim in enumerate(dims):
            free = batch if axis == 0 else _FREE_SIZE.get(len(dims), 16)
            if isinstance(dim, str):
                dim = symbols.setdefault(dim, free)
            sizes.append(free if dim is None else dim)
        resolved.setdefault(entry.name, tuple(sizes))
    return resolved
