"""`fold` and `inspect`: load, fold, verify, save."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from renorm_onnx.errors import InputError, MismatchError
from renorm_onnx.graph.loading import Source, load
from renorm_onnx.graph.model import Model
from renorm_onnx.graph.saving import save
from renorm_onnx.passes.affine import Blocked
from renorm_onnx.passes.freezing import freeze
from renorm_onnx.passes.pipeline import fold_model
from renorm_onnx.passes.report import Report

if TYPE_CHECKING:
    from renorm_onnx.checking import Verification
    from renorm_onnx.runtime.inputs import Shapes

__all__ = ["FoldResult", "fold", "fold_model", "inspect"]

logger = logging.getLogger(__name__)

FilePath = str | os.PathLike[str]


@dataclass
class FoldResult:
    """`unverified` says why, if verification was wanted but the original could not run."""

    report: Report
    _build: Callable[[], onnx.ModelProto] = field(repr=False)
    verification: Verification | None = None
    unverified: str | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The folded model, weights included. After a fold to a file, built on first use."""
        return self._build()

    def to_dict(self) -> dict[str, Any]:
        return {
            "report": self.report.to_dict(),
            "verified": self.verification is not None,
            "verification": None if self.verification is None else self.verification.to_dict(),
            "unverified": self.unverified,
        }


def inspect(source: Source) -> Report:
    """What `fold` would do with each norm of `source`. Nothing is written or run."""
    return fold_model(load(source))[1]


def fold(
    source: Source,
    output: FilePath | None = None,
    *,
    verify: bool = True,
    inputs: Any = None,
    shapes: Shapes | None = None,
    rtol: float | None = None,
    statistics: Mapping[str, Any] | FilePath | None = None,
) -> FoldResult:
    """Fold every norm that can be folded exactly. `source` is not changed.

    Args:
        source: A path, an `onnx.ModelProto` or a graphsurgeon `Graph`.
        output: Where to write the result, atomically. It may be the source's own path.
        verify: Whether to compare the result with the source in onnxruntime first.
        inputs: What to verify on: an .npz path or arrays by name. By default they are generated.
        shapes: For generated inputs: shapes by input name, or sizes by symbolic dimension.
        rtol: The error that verification allows. By default it follows the type.
        statistics: For a model exported with `training=True`, the statistics to freeze:
            arrays by name, or an .npz path.

    Raises:
        InputError: The model, the inputs or the output path cannot be used.
        MismatchError: Verification failed. Nothing is written.
    """
    original = load(source)
    if statistics is not None:
        original = freeze(original, *_read_statistics(statistics))
    checks = {"inputs": inputs, "shapes": shapes, "rtol": rtol} if verify else None
    logger.info("folding")
    try:
        return _finish(original, *fold_model(original, postpone_checks=True), output, checks)
    except Blocked:
        return _finish(original, *fold_model(original), output, checks)


def _finish(
    original: Model,
    folded: Model,
    report: Report,
    output: FilePath | None,
    checks: dict[str, Any] | None,
) -> FoldResult:
    result = FoldResult(report, folded.to_proto)

    def check(candidate: Source) -> None:
        if checks is not None:
            label = str(output or "the folded model")
            _verify(result, original, replace(load(candidate), label=label), **checks)

    if output is None:
        result.model = folded.to_proto()
        check(folded)
    else:
        logger.info("writing %s", output)
        save(folded, output, check=check)
        if folded.data_files:  # The source's data may have been replaced by now.
            written = Path(output).absolute()
            result._build = lambda: load(written).to_proto()
    return result


def _verify(result: FoldResult, original: Model, candidate: Model, **options: Any) -> None:
    from renorm_onnx import checking  # Brings in onnxruntime, which folding does not need.

    try:
        result.verification = checking.verify_fold(original, candidate, **options)
    except checking.UnverifiableError as error:
        result.unverified = str(error)
        logger.warning("the folded model is unverified: %s", error)
        return
    if not result.verification:
        raise MismatchError(result.verification, result.report)


def _read_statistics(statistics: Mapping[str, Any] | FilePath) -> tuple[Mapping[str, Any], str]:
    if isinstance(statistics, Mapping):
        return statistics, "statistics"
    if not isinstance(statistics, str | os.PathLike):
        raise InputError("statistics must be arrays by name, or the path of an .npz file")
    from renorm_onnx.runtime.inputs import read_arrays

    arrays = read_arrays(Path(statistics))
    if not isinstance(arrays, Mapping):
        raise InputError(f"{statistics}: statistics need names; numpy.savez writes those")
    return arrays, str(statistics)
