"""The rarer refusals of the fold. Each case meets one guard, and fails if that guard is removed."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import renorm_onnx
from renorm_onnx.passes import merge
from testbed.judging import judge
from tests.passes.sketch import op_types, sketch

BN = "BatchNormalization<epsilon = 0.0>"
ONES, ZEROS = np.ones(3), np.zeros(3)
MATRIX = {"x": (2, 3), "w": (3, 3), "one": ONES, "zero": ZEROS}
IMAGE = {"x": (2, 3, 4, 4), "k": (3, 3, 1, 1), "one": ONES, "zero": ZEROS}
CODES = np.arange(1, 10, dtype=np.int8).reshape(3, 3)
HALF = MATRIX | {"dtype": np.float16}


def full(value):
    return np.full(3, float(value))


# The words of the reason, a body, and the arguments for `sketch`.
REASONS = {
    "the shape of 'u' is unknown": (
        "n = Norm3(x) u = Reshape(n, q) q = local.Mystery(x) y = MatMul(u, w)",
        MATRIX,
    ),
    "folding starts at 7": ("c = Conv(x, k) y = Norm3(c)", IMAGE | {"opset": 6}),
    "spatial=0": (
        "c = Conv(x, k) y = BatchNormalization<spatial = 0>(c, p, p, p, p)",
        IMAGE | {"opset": 8, "p": np.ones((3, 4, 4))},
    ),
    "sigma is not positive": (f"a = Gemm(x, w) y = {BN}(a, one, one, one, zero)", MATRIX),
    "acts along another axis": ("n = Norm3(x) t = Transpose(n) y = Norm2(t)", MATRIX),
    "2 bias nodes in place of one": (
        "s = Sub(x, one) a = MatMul(s, w) b = MatMul(s, v) y = Tanh(a) y2 = Tanh(b)",
        MATRIX | {"v": (3, 3), "one": (3,)},
    ),
    "could leave the range of float16": (
        "a = Gemm(x, w) y = Mul(a, s) b = Gemm(a, v) y2 = Tanh(b)",
        HALF | {"s": full(40), "v": (3, 3)},
    ),
    "quantized weights are not constant": (
        "q = Cast<to = 3>(xq) d = DequantizeLinear(q, s) a = Gemm(x, d) y = Norm3(a)",
        MATRIX | {"xq": (3, 3), "s": ()},
    ),
    "not quantized along the norm's axis": (
        "d = DequantizeLinear<axis = 0>(q, s) a = Gemm(x, d) y = Norm3(a)",
        MATRIX | {"q": CODES, "s": (3,)},
    ),
    "quantization scales would overflow": (
        "d = DequantizeLinear(q, s) a = Gemm(x, d) y = Mul(a, big)",
        MATRIX | {"q": CODES, "s": full(1e30), "big": full(1e9)},
    ),
    "weights would overflow float16": (
        "d = DequantizeLinear(q, s) a = Gemm(x, d) y = Mul(a, big)",
        HALF | {"q": CODES, "s": full(100), "big": full(100), "opset": 21},
    ),
}


@pytest.mark.parametrize("reason", REASONS)
def test_a_norm_stays_and_says_why(reason):
    body, arguments = REASONS[reason]
    stayed = renorm_onnx.inspect(sketch(body, **arguments)[0]).stayed
    assert any(reason in entry.reason for entry in stayed), [entry.reason for entry in stayed]


BRANCHES = {"x": (1, 3, 6, 6), "k": (3, 3, 3, 3), "v": (3, 3, 1, 1), "half": np.array(0.5)}
FRAME = [0, 0, 1, 1, 0, 0, 1, 1]
BESIDE = "b = Conv(x, v) y = Add(a, b)"

# Two layers that must stay two, each beside a twin that merges.
UNMERGED = {
    "padding that varies with the size": (
        'a = Conv<auto_pad = "{}", strides = [2, 2]>(x, k) y = Conv(a, v)',
        ("VALID", "SAME_UPPER"),
        {"x": (1, 3, "H", "W"), "k": (3, 3, 2, 2)},
    ),
    "a Pad that repeats the edge": (
        f'p = Pad<mode = "{{}}">(x, pads) a = Conv(p, k) {BESIDE}',
        ("constant", "edge"),
        {"pads": FRAME},
    ),
    "a Pad with a constant": (
        f"p = Pad(x, pads{{}}) a = Conv(p, k) {BESIDE}",
        ("", ", half"),
        {"pads": FRAME},
    ),
    "a Pad that crops": (
        f"p = Pad(x, {{}}) a = Conv(p, k) {BESIDE}",
        ("pads", "crops"),
        {"pads": FRAME, "crops": [0, 0, -1, 1, 0, 0, 3, 1]},
    ),
    "a bias for each row": (
        "a = Gemm(x, w, {}) y = Gemm(a, u)",
        ("columns", "rows"),
        {"x": (3, 3), "w": (3, 3), "u": (3, 3), "columns": (3,), "rows": (3, 1)},
    ),
    "products along two axes": (
        "a = MatMul({}) y = MatMul(a, u)",
        ("x, w", "w, x"),
        {"x": (3, 3), "w": (3, 3), "u": (3, 3)},
    ),
    "a mean that would cancel the signal": (
        f"n = {BN}(x, one, zero, {{}}, one) a = Conv(x, v) y = Add(n, a)",
        ("one", "far"),
        {"one": ONES, "zero": ZEROS, "far": full(2000)},
    ),
}


@pytest.mark.parametrize("name", UNMERGED)
def test_a_merge_is_refused(name):
    body, (plain, spoilt), tensors = UNMERGED[name]
    for spelling, merges in ((plain, 1), (spoilt, 0)):
        source, feed = sketch(body.format(spelling), **BRANCHES | tensors)
        assert len(judge(source, feed).report.merges) == merges, spelling


def test_a_merged_bias_has_to_fit_its_type():
    for size, merges in ((3e4, 1), (4e4, 0)):
        body = "a = Gemm(x, w, big) b = Gemm(x, u, big) y = Add(a, b)"
        source, _ = sketch(body, **HALF, u=(3, 3), big=full(size))
        assert len(renorm_onnx.inspect(source).merges) == merges


def test_a_mean_too_large_to_multiply_keeps_its_subtraction():
    body = "a = Mul(x, s) b = Sub(a, far) c = Div(b, s) y = Tanh(c)"
    source, feed = sketch(body, x=(2, 3), s=(3,), far=full(1e5))
    assert "Sub" in op_types(judge(source, feed).model)


@pytest.mark.parametrize(("size", "stays"), [(3e4, 0), (4e4, 1)])
def test_two_norms_whose_shifts_would_overflow_stay_two(size, stays):
    body = f"n = {BN}(x, gain, big, zero, one) y = {BN}(n, two, zero, zero, one)"
    source, _ = sketch(body, **HALF, gain=full(1e4), big=full(size), two=full(2))
    assert len(renorm_onnx.inspect(source).stayed) == 1 + stays


@pytest.mark.parametrize(
    ("channels", "written"), [(8, ["BatchNormalization"]), (4096, ["Mul", "Add"])]
)
def test_a_leftover_does_not_become_more_parameters_than_the_file_has_room_for(channels, written):
    source, feed = sketch(
        "a = Mul(x, s) y = Add(a, t)", x=(2, channels), s=(channels,), t=(channels,)
    )
    assert op_types(judge(source, feed).model) == written


def test_bfloat16_gets_no_batch_normalization_before_it_is_allowed():
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
    for opset, count in ((13, 0), (15, 1)):
        body = "a = Sub(x, t) b = Div(a, s) y = Add(b, t)"
        source, _ = sketch(body, opset=opset, dtype=dtype, x=(2, 3), s=(3,), t=(3,))
        folded = renorm_onnx.fold(source, verify=False).model
        assert op_types(folded).count("BatchNormalization") == count


def test_a_merged_layer_is_not_too_large_to_compute_whole(monkeypatch):
    source, _ = sketch("a = Gemm(x, w) y = Gemm(a, u)", **MATRIX, u=(3, 3))
    for limit, merges in ((9, 1), (8, 0)):
        monkeypatch.setattr(merge, "MOST_WEIGHTS", limit)
        assert len(renorm_onnx.inspect(source).merges) == merges
