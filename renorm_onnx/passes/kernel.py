"""The arithmetic on a layer's weights, block by block and apart from any graph.

Every weight is seen as (group, row, column, tap). Rows are a layer's outputs and columns its
inputs, or the other way round. Scales are collected in float64 and applied once, on writing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from renorm_onnx.graph.storage import BLOCK_BYTES, Array, InMemory, Storage
from renorm_onnx.passes.affine import Blocked
from renorm_onnx.passes.guards import LIMITS

__all__ = ["Kernel", "Scales"]


@dataclass(frozen=True)
class Scales:
    """Factors by input channel and by output channel. None means 1."""

    inputs: Array | None = None
    outputs: Array | None = None

    def times(self, factor: Array, *, on_inputs: bool) -> Scales:
        if on_inputs:
            return Scales(factor if self.inputs is None else self.inputs * factor, self.outputs)
        return Scales(self.inputs, factor if self.outputs is None else self.outputs * factor)


class Kernel:
    """Float weights."""

    def __init__(self, storage: Storage, dtype: np.dtype[Any], groups: int, outputs_first: bool):
        self.storage = storage
        self.dtype = dtype
        self.outputs_first = outputs_first
        rows, columns, *taps = storage.shape
        self.layout = (groups, rows // groups, columns, math.prod(taps))
        sizes = (rows, groups * columns)
        self.output_count, self.input_count = sizes if outputs_first else sizes[::-1]
        self._peaks: dict[bool, Array] = {}
        # If a list, checks wait here, and run only if writing the weights raises a float flag.
        self.postponed: list[tuple[Scales, Array, Callable[[], float], bool]] | None = None

    def respond(self, shift: Array) -> Array:
        """The unscaled layer's output, without bias, for an input that is `shift` everywhere."""
        groups, rows, columns, taps = self.layout
        shift = shift.reshape(groups, -1)
        result = np.zeros((groups, rows if self.outputs_first else columns))
        for group, row, block in self._blocks():
            matrix = block.astype(np.float64).reshape(*block.shape[:2], -1)
            if self.outputs_first:
                result[group, row] = (matrix @ shift[group].repeat(taps, 1)[..., None])[..., 0]
            else:
                per_tap = (shift[group, None, row] @ matrix).reshape(-1, columns, taps)
                result[group] += per_tap.sum(-1)
        return result.reshape(-1)

    def check(
        self, scales: Scales, step: Array, faintest: Callable[[], float], *, on_inputs: bool
    ) -> None:
        """Refuse `scales`, whose latest factor is `step`, if weights would leave their type."""
        if self.postponed is None:
            self._check(scales, step, faintest, on_inputs)
        else:
            self.postponed.append((scales, step, faintest, on_inputs))

    def run_postponed_checks(self) -> None:
        with np.errstate(all="ignore"):
            for arguments in self.postponed or ():
                self._check(*arguments)

    def _check(
        self, scales: Scales, step: Array, faintest: Callable[[], float], on_inputs: bool
    ) -> None:
        own, other = (scales.inputs, scales.outputs)[:: 1 if on_inputs else -1]
        by_row = on_inputs != self.outputs_first
        if by_row not in self._peaks:
            self._peaks[by_row] = self._find_peaks(by_row, Scales())
        stored, limits = self._peaks[by_row], LIMITS[self.dtype]
        size = np.abs(step)
        shrinks = (size < 1 / 4) & (size >= faintest()) & (stored > stored.max() * limits.epsilon)

        def fault(low: Array, high: Array) -> str | None:
            if not high.max() <= limits.largest:
                return "overflow"
            return "underflow" if np.count_nonzero(shrinks & (low < limits.smallest / 4)) else None

        peaks = stored if own is None else stored * np.abs(own)
        if other is None:
            found = fault(peaks, peaks)
        elif found := fault(peaks * np.abs(other).min(), peaks * np.abs(other).max()):
            peaks = self._find_peaks(by_row, scales)  # The bounds were not enough to tell.
            found = fault(np.where(peaks > 0, peaks, np.inf), peaks)
        if found:
            raise Blocked(f"its weights would {found} {self.dtype}")

    def scaled(self, scales: Scales) -> Storage:
        return _Scaled(self, scales)

    def factors(self, scales: Scales) -> list[Array]:
        """The scales, shaped to broadcast against `layout`."""
        rows, columns = (scales.outputs, scales.inputs)[:: 1 if self.outputs_first else -1]
        groups = self.layout[0]
        shaped = ((rows, (groups, -1, 1, 1)), (columns, (groups, 1, -1, 1)))
        return [factor.reshape(shape) for factor, shape in shaped if factor is not None]

    def blocks_with_factors(self, scales: Scales) -> Iterator[tuple[slice, slice, Array, Array]]:
        factors = self.factors(scales)
        for group, row, block in self._blocks():
            parts = [f[group, row] if f.shape[1] > 1 else f[group] for f in factors]
            yield (
                group,
                row,
                block,
                parts[0] * parts[1] if len(parts) == 2 else next(iter(parts), _ONE),
            )

    def _blocks(self) -> Iterator[tuple[slice, slice, Array]]:
        groups, rows, columns, taps = self.layout
        if groups == 1:
            for part, block in self.storage.rows(columns * taps):
                yield slice(None), part, block.reshape(1, -1, columns, taps)
        else:
            for part, block in self.storage.rows(rows * columns * taps):
                yield part, slice(None), block.reshape(-1, rows, columns, taps)

    def _find_peaks(self, by_row: bool, scales: Scales) -> Array:
        """The largest magnitude in each row or column."""
        groups, rows, columns, _ = self.layout
        peaks = np.zeros((groups, rows if by_row else columns))
        for group, row, stored, factor in self.blocks_with_factors(scales):
            block = stored if factor is _ONE else stored * factor
            # Without their sign, floats order as integers do, and those compare faster.
            bits = block.view(f"i{block.itemsize}") & (1 << 8 * block.itemsize - 1) - 1
            if by_row:
                peaks[group, row] = bits.reshape(*bits.shape[:2], -1).max(-1).view(block.dtype)
            else:
                peaks[group] = np.maximum(peaks[group], bits.max(1).max(-1).view(block.dtype))
        # A stored infinity or NaN spoils its channel with or without a fold.
        return (
            np.where(np.isfinite(peaks), peaks, 0).reshape(-1) if factor is _ONE else peaks.ravel()
        )


_ONE = np.ones(())


class _Scaled(Storage):
    """Weights times scales, computed in float64 and cast once as they are read."""

    def __init__(self, kernel: Kernel, scales: Scales) -> None:
        super().__init__(kernel.storage.data_type, kernel.storage.shape)
        self._kernel = kernel
        self._scales = scales

    def chunks(self, step: int = BLOCK_BYTES) -> Iterator[Array]:
        flags: list[str] = []
        for _, _, block, factor in self._kernel.blocks_with_factors(self._scales):
            if factor.shape[2] > 1:  # NumPy is slow when its innermost axis is short.
                factor = factor.repeat(block.shape[3], 3).reshape(*factor.shape[:2], -1)
            else:
                factor = factor[..., 0]
            matrix = block.reshape(*block.shape[:2], -1)
            result = np.empty(matrix.shape, self.dtype)
            with np.errstate(all="call", call=lambda kind, _: flags.append(kind)):
                np.setbufsize(1024)  # For this block only: the casts then stay in the L1 cache.
                np.multiply(matrix, factor, out=result, dtype=np.float64, casting="unsafe")
            yield result.reshape(-1).view(np.uint8)
        if flags:
            self._kernel.run_postponed_checks()

    def rows(self, length: int) -> Iterator[tuple[slice, Array]]:
        return InMemory(self.array()).rows(length)  # `chunks` follows the kernel's rows.
