"""Writing what a command derives from a model, without harm to the files that it read."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from renorm_onnx.files import replacing

__all__ = ["as_arrays", "write_npz"]


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Outputs as arrays that NumPy stores without pickling. A sequence gives `name.0`, `name.1`."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays |= as_arrays({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            array = np.asarray(value)
            arrays[name] = array.astype(str) if array.dtype == object else array
    return arrays


def write_npz(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    # Not np.savez: it takes an output named "file" for its own argument, and renames the file.
    with replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
