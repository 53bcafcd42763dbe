"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence)."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

import numpy as np

from renorm_onnx.errors import InputError, one_line

DEFAULT_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
_MEAN, _STD = 0.2860, 0.3530  # Of the training pixels, scaled to [0, 1].


def load(split: str, folder: Path | str = DEFAULT_FOLDER) -> tuple[np.ndarray, np.ndarray]:
    """Standardized float32 images (N, 1, 28, 28) and int64 labels of "train" or "test"."""
    stem = {"train": "train", "test": "t10k"}[split]
    pixels = _read_idx(Path(folder, f"{stem}-images-idx3-ubyte.gz"))
    labels = _read_idx(Path(folder, f"{stem}-labels-idx1-ubyte.gz"))
    return (pixels[:, None] / np.float32(255) - _MEAN) / _STD, labels.astype(np.int64)


def _read_idx(path: Path) -> np.ndarray:
    try:
        data = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise InputError(
            f"cannot read {path}: {one_line(error)}. Install Debian's dataset-fashion-mnist, "
            "or name the folder that holds the four .gz files"
        ) from error
