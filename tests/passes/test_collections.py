"""Whole collections: the fold cases, other libraries' exports, ONNX's models, random graphs."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import renorm_onnx
from testbed.fold_cases.make_cases import CASES, write_case
from testbed.fold_cases.score import count_affine, score_case
from testbed.judging import assert_close, judge, run
from testbed.random_graphs import random_model

LIBRARY_EXPORTS = Path(__file__).parents[1] / "fixtures" / "library_exports"
ONNX_TEST_MODELS = Path("/usr/share/libonnx-testdata")


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_fold_cases(seed, tmp_path):
    verdicts = {}
    for case in CASES:
        write_case(case, tmp_path, seed)
        source, output = tmp_path / f"{case.name}.onnx", tmp_path / f"{case.name}.folded.onnx"
        assert renorm_onnx.fold(source, output).verification
        verdicts[case.name] = score_case(source, output, case.max_affine_left, seed).verdict
    assert verdicts == dict.fromkeys(verdicts, "ok")
    assert len(verdicts) == 86


@pytest.mark.parametrize("path", sorted(LIBRARY_EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_other_libraries_exports(path):
    data = np.load(path.with_suffix(".npz"))
    result = judge(onnx.load(path), {"input": data["input"]}, [data["output"]])
    assert result.report.folded
    assert count_affine(result.model) == 0
    assert not {"Sub", "Div", "Mul"} & {node.op_type for node in result.model.graph.node}


@pytest.mark.skipif(not ONNX_TEST_MODELS.exists(), reason="needs Debian's libonnx-testdata")
def test_onnx_test_models_come_back_intact(tmp_path):
    paths = sorted(ONNX_TEST_MODELS.rglob("*.onnx"))
    assert len(paths) > 1000
    for path in paths:
        renorm_onnx.fold(path, tmp_path / "out.onnx", verify=False)
        assert onnx.load(tmp_path / "out.onnx") == onnx.load(path), path


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_random_graphs(first_seed):
    folded = 0
    for seed in range(first_seed, first_seed + 100):
        model, feed = random_model(seed)
        try:
            folded += len(judge(model, feed).report.folded)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert folded > 100


def test_the_judge_sees_a_wrong_fold():
    with pytest.raises(AssertionError, match="relative error"):
        assert_close([np.ones(3, np.float32)], [np.full(3, 1.002, np.float32)])
    model, feed = random_model(0)
    with pytest.raises(AssertionError):
        judge(model, feed, [output + 1 for output in run(model, feed)])


@pytest.mark.parametrize("seed", [106007, 108165, 109607, 110143, 116849, 117067])
def test_graphs_whose_leftovers_can_fold_further(seed):
    assert judge(*random_model(seed)).report.folded
