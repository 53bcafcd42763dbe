"""Folds that would change the result, break the file or make it worse."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import renorm_onnx
from tests.kit import (
    BN,
    error,
    f,
    fold,
    folded_right,
    h,
    model,
    normal,
    ops,
    run,
    session,
    stats,
    uniform,
)

pytestmark = pytest.mark.usefixtures("in_tmp")


def test_an_epsilon_before_log_survives():
    m = model(
        "g(float[N,4] x)=>(float[N,4] y){p=Tanh(x) s=Add(p,one) t=Mul(s,k) e=Add(t,eps) y=Log(e)}",
        one=f(1),
        k=f(0.5),
        eps=f(1e-8),
    )
    folded_right(m, x=np.linspace(-12, 12, 32, dtype=f).reshape(8, 4))


def test_whole_numbers_land_in_the_same_cell():
    m = model(
        """g(int64[N,2] p)=>(int64[N,2] y){x=Cast<to=1>(p) a=Sub(x,o) c=Div(a,d) e=Floor(c)
            y=Cast<to=7>(e)}""",
        o=f([3, 3]),
        d=f([25, 25]),
    )
    folded_right(m, 0, p=np.stack([np.arange(4096)] * 2, 1))


def test_a_second_reader_keeps_its_exact_zeros():
    m = model(
        """g(float[N,8] x)=>(float[N,8] z,float[N,8] y){s=Gemm(x,W) a=Add(s,c) y=Tanh(a)
            u=Gemm(s,W) e=Add(u,eps) z=Log(e)}""",
        W=np.abs(normal(8, 8)),
        c=f(1),
        eps=f(1e-10),
    )
    folded_right(m, 1e-2, x=np.zeros((1, 8), f))


def test_a_tiny_gamma_in_a_quantized_layer_under_default_optimizations():
    p = stats(8)
    p["g"][0], p["b"][0] = 1e-6, 2
    m = model(
        f"""g(float[N,4,8,8] x)=>(float[N,8,6,6] y){{q=QuantizeLinear(x,xs,z)
            d=DequantizeLinear(q,xs,z)
        w=DequantizeLinear<axis=0>(Q,ws,wz) c=Conv(d,w) n={BN}(c,g,b,m,v)
        r=QuantizeLinear(n,ys,z) y=DequantizeLinear(r,ys,z)}}""",
        19,
        xs=f(0.02),
        z=np.uint8(128),
        ys=f(0.05),
        Q=uniform(-60, 60, 8, 4, 3, 3, t=np.int8),
        ws=np.full(8, 0.01, f),
        wz=np.zeros(8, np.int8),
        **p,
    )
    for each in (m, fold(m)):
        assert run(each, True, x=normal(1, 4, 8, 8))[0, 0].mean() == pytest.approx(2, abs=0.11)


def test_stale_annotations_are_not_believed():
    """Height and width were freed after export, and value_info still says 64."""
    m = model(
        f"""g(float[N,3,H,W] x)=>(float[N,4] y){{c=Conv(x,K) r=Reshape(c,sh)
            u=ReduceSum<keepdims=0>(r,ax) y={BN}(u,g,b,m,v)}}""",
        K=normal(4, 3, 1, 1),
        sh=np.array([0, 4, -1]),
        ax=np.array([2]),
        **stats(4),
    )
    info = onnx.helper.make_tensor_value_info
    m.graph.value_info.extend([info("c", 1, ["N", 4, 64, 64]), info("r", 1, ["N", 4, 4096])])
    x = normal(1, 3, 10, 10)
    assert error(run(m, x=x), run(fold(m), x=x)) < 1e-4


def test_a_size_on_which_inference_and_the_runtime_disagree():
    m = model(
        f"""g(float[2,3,5,5] x)=>(float[2,5] y){{t={BN}(x,g,b,m,v)
        p=MaxPool<kernel_shape=[2,2],strides=[2,2],pads=[1,1,1,1],ceil_mode=1>(t)
        r=ReduceSum<keepdims=0>(p,ax) y=Gemm(r,W)}}""",
        17,
        W=normal(3, 5),
        ax=np.array([2, 3]),
        **stats(3),
    )
    folded_right(m, x=normal(2, 3, 5, 5))


def test_a_window_that_overhangs_a_small_input():
    m = model(
        f"""g(float[N,4,H,W] x)=>(float[N,4,?,?] y){{c=Conv(x,K)
        p=AveragePool<kernel_shape=[7,7],strides=[7,7],count_include_pad=1>(c)
        y={BN}(p,g,b,m,v)}}""",
        K=normal(4, 4, 1, 1),
        **stats(4),
    )
    x = normal(1, 4, 5, 5)
    assert error(run(m, x=x), run(fold(m), x=x)) < 1e-4


def test_a_wide_float16_feature_is_not_a_dead_channel():
    m = model(
        "g(float16[N,4] x)=>(float16[N,16] y){a=Div(x,d) y=MatMul(a,W)}",
        d=h([1, 60000] * 2),
        W=normal(4, 16, k=0.01, t=h),
    )
    folded_right(m, 1e-2, x=(uniform(0, 1, 64, 4) * [1, 60000, 1, 60000]).astype(h))


def test_unsqueeze_axes_index_the_output():
    m = model(
        "g(float[2,3,3] x)=>(float[2,3,3] y){t=Conv(x,W) u=Unsqueeze<axes=[1,0]>(s) y=Mul(t,u)}",
        11,
        W=normal(3, 3, 1),
        s=normal(3),
    )
    folded_right(m, x=normal(2, 3, 3))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")
def test_gemm_of_any_rank_from_opset_29():
    m = model(
        f"g(float[N,3,1,3] x)=>(float[] y){{s=Squeeze(x) t={BN}(s,g,b,m,v) y=Gemm(t,W)}}",
        29,
        ir=14,
        W=normal(3, 5),
        **stats(3),
    )
    feed = {"x": normal(2, 3, 1, 3)}
    want, got = (ReferenceEvaluator(each).run(None, feed)[0] for each in (m, fold(m)))
    assert error(want, got) < 1e-4


def test_quantized_weights_in_a_branch_still_load():
    m = model(
        f"""g(float[N,32] x,bool k)=>(float[N,8] y){{y=If(k)<
        then_branch=t()=>(float[N,8] u){{w=DequantizeLinear<axis=1>(Q,s) c=MatMul(x,w)
        u={BN}(c,g,b,m,v)}},
        else_branch=e()=>(float[N,8] z){{z=MatMul(x,W)}}>}}""",
        21,
        W=normal(32, 8),
        **stats(8),
    )
    new = onnx.numpy_helper.from_array
    m.graph.node[0].attribute[0].g.initializer.extend(
        [new(uniform(-100, 100, 32, 8, t=np.int8), "Q"), new(np.full(8, 0.01, f), "s")]
    )
    folded_right(m, 2e-2, x=normal(2, 32), k=np.array(True))


def test_float8_codes_are_not_widened():
    m = model(
        f"""g(float[2,256] x)=>(float[2,256] y){{c=Cast<to=1>(Q) w=Mul(c,s) t=MatMul(x,w)
            y={BN}(t,g,b,m,v)}}""",
        21,
        Q=normal(256, 256, t=ml_dtypes.float8_e4m3fn),
        s=uniform(1, 2, 256),
        **stats(256),
    )
    assert fold(m).ByteSize() < 1.1 * m.ByteSize()


def test_a_shared_weight_is_not_copied_for_nothing():
    body = " ".join(f"a{i}=MatMul(h{i},W) b{i}=Mul(a{i},s) h{i + 1}=Tanh(b{i})" for i in range(12))
    m = model(
        f"g(float[1,256] h0)=>(float[1,256] h12){{{body}}}", W=normal(256, 256, k=0.15), s=f(0.35)
    )
    assert folded_right(m, h0=normal(1, 256)).ByteSize() < 1.1 * m.ByteSize()


def test_a_layer_norm_of_unknown_width_still_fuses():
    m = model(
        """g(float[N,T,C] x)=>(float[N,T,8] y){mu=ReduceMean<axes=[-1]>(x) d=Sub(x,mu)
            p=Pow(d,two) v=ReduceMean<axes=[-1]>(p)
        ve=Add(v,eps) sd=Sqrt(ve) n=Div(d,sd) ng=Mul(n,g) ln=Add(ng,b) mm=MatMul(ln,W)
        y=Add(mm,B)}""",
        13,
        two=f(2),
        eps=f(1e-5),
        g=normal(16),
        b=normal(16),
        W=normal(16, 8),
        B=normal(8),
    )
    session(fold(m), True, keep="fused.onnx")
    assert "LayerNormalization" in ops(onnx.load("fused.onnx"))


def test_inspect_and_fold_agree():
    m = model(
        "g(float[2,3] x)=>(float[2,3] y){a=Gemm(x,W) y=Mul(a,s)}",
        W=np.full((3, 3), 2.0**-100, f),
        s=np.full(3, 2.0**-40, f),
    )
    assert renorm_onnx.inspect(m).to_dict() == renorm_onnx.fold(m, verify=False).report.to_dict()


def test_the_long_name_of_the_default_domain():
    m = model(
        f"""g(float[2,3,4,4] x)=>(float[2,5] y){{t=Conv(x,K) r=Relu(t) u={BN}(r,g,b,m,v)
            q=GlobalAveragePool(u) l=Flatten(q) y=Gemm(l,W)}}""",
        13,
        K=normal(4, 3, 1, 1),
        W=normal(4, 5),
        **stats(4),
    )
    for node in m.graph.node:
        node.domain = "ai.onnx"
    assert BN not in ops(folded_right(m, x=normal(2, 3, 4, 4)))


def test_depth_does_not_decide_what_folds():
    """As deep as ResNet-1001."""
    constants, blocks = {"K": normal(4, 3, 1, 1), **stats(4)}, ""
    for i in range(333):
        constants |= {f"W{i}": normal(4, 4, 3, 3, k=0.005), **stats(4, str(i))}
        blocks += f""" n{i}={BN}(s{i},g{i},b{i},m{i},v{i}) r{i}=Relu(n{i})
            c{i}=Conv<pads=[1,1,1,1]>(r{i},W{i}) s{i + 1}=Add(s{i},c{i})"""
    m = model(
        f"g(float[N,3,6,6] x)=>(float[N,4,6,6] y){{s0=Conv(x,K) {blocks} y={BN}(s333,g,b,m,v)}}",
        **constants,
    )
    result = folded_right(m, x=normal(2, 3, 6, 6))
    assert BN not in ops(result)
    assert fold(result) == result


def test_an_output_between_two_convs_survives_the_optimizer():
    m = model(
        """g(float[1,3,4,4] x,float[1,3,4,4] z)=>(float[1,3,4,4] a,float[1,3,4,4] y){
        n=Sub(x,mu) a=Conv<group=3>(n,A) c=Conv<group=3>(z,B) s=Add(c,a) y=Sub(z,s)}""",
        mu=normal(3, 1, 1),
        A=normal(3, 1, 1, 1),
        B=normal(3, 1, 1, 1),
    )
    assert ops(folded_right(m, x=normal(1, 3, 4, 4), z=normal(1, 3, 4, 4)))["Sub"] == 1
