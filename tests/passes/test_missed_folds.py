"""Folds that other people's exports need, and reports that must not mislead."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import renorm_onnx
from tests.kit import BN, cli, error, f, fold, folded_right, model, normal, ops, run, stats

pytestmark = pytest.mark.usefixtures("in_tmp")

SAME = "Conv<pads=[1,1,1,1]>"


def test_parallel_branches_become_one_conv():
    m = model(
        f"""g(float[N,4,H,W] x)=>(float[N,4,H,W] y){{a={SAME}(x,A) an={BN}(a,g,b,m,v)
            c=Conv(x,C) cn={BN}(c,g1,b1,m1,v1)
        i={BN}(x,g2,b2,m2,v2) s=Add(an,cn) t=Add(s,i) y=Relu(t)}}""",
        A=normal(4, 4, 3, 3),
        C=normal(4, 4, 1, 1),
        **stats(4),
        **stats(4, "1"),
        **stats(4, "2"),
    )
    assert ops(folded_right(m, x=normal(2, 4, 7, 9))) == {"Conv": 1, "Relu": 1}
    assert ops(fold(m, merge=False))["Conv"] == 2


def test_layers_in_a_row_become_one_if_that_is_cheaper():
    text = f"g(float[N,32] x)=>(float[N,32] y){{a=Gemm(x,A) n={BN}(a,g,b,m,v) y=Gemm(n,B)}}"
    wide, narrow = (model(text, A=normal(32, n), B=normal(n, 32), **stats(n)) for n in (64, 4))
    assert ops(folded_right(wide, x=normal(3, 32))) == {"Gemm": 1}
    assert ops(folded_right(narrow, x=normal(3, 32))) == {"Gemm": 2}


def test_a_spelled_out_hard_swish():
    m = model(
        """g(float[1,16,8,8] x)=>(float[1,16,8,8] y){a=Conv(x,U) b=Add(a,three)
            c=Clip(b,zero,six) d=Mul(a,c) e=Div(d,six) y=Conv(e,V)}""",
        13,
        U=normal(16, 16, 1, 1),
        V=normal(16, 16, 1, 1),
        three=f(3),
        zero=f(0),
        six=f(6),
    )
    assert ops(folded_right(m, x=normal(1, 16, 8, 8))) == {"Conv": 2, "HardSigmoid": 1, "Mul": 1}


def test_into_an_lstm():
    m = model(
        """g(float[T,N,8] x)=>(float[T,1,N,4] y){a=Sub(x,mu) d=Div(a,sd)
            y=LSTM<hidden_size=4>(d,W,R)}""",
        mu=normal(8),
        sd=1 + np.abs(normal(8)),
        W=normal(1, 16, 8),
        R=normal(1, 16, 4),
    )
    assert ops(folded_right(m, x=normal(5, 2, 8))) == {"LSTM": 1}


def test_into_another_normalizations_own_scale():
    m = model(
        f"""g(float[N,4,8,8] x)=>(float[N,4,8,8] y){{i=InstanceNormalization(x,s,t)
            y={BN}(i,g,b,m,v)}}""",
        s=normal(4),
        t=normal(4),
        **stats(4),
    )
    assert ops(folded_right(m, x=normal(2, 4, 8, 8))) == {"InstanceNormalization": 1}


def test_a_dilated_keras_conv_with_free_sizes():
    """Conv2D(dilation_rate=2), BatchNormalization and ReLU, through tf2onnx."""
    m = onnx.load(Path(__file__).parents[1] / "fixtures" / "tf2onnx_dilated.onnx")
    left = ops(folded_right(m, x=normal(2, 12, 10, 3)))
    assert left["Mul"] < ops(m)["Mul"]
    assert BN not in left


def test_instance_norm_with_running_statistics():
    net = nn.Sequential(
        nn.Conv1d(3, 4, 3), nn.InstanceNorm1d(4, affine=True, track_running_stats=True), nn.ReLU()
    )
    net(torch.randn(4, 3, 11) * 2 + 1)
    renorm_onnx.export(net, (torch.randn(3, 3, 11),), "m.onnx", fold=True)
    assert BN not in ops(onnx.load("m.onnx"))


def conv_norm(opset):
    return model(
        f"g(float[1,3,8,8] x)=>(float[1,8,6,6] y){{c=Conv(x,W) y={BN}(c,g,b,m,v)}}",
        opset,
        ir=8,
        W=normal(8, 3, 3, 3),
        **stats(8),
    )


def weights_as_inputs(m):
    m.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in m.graph.initializer
    )


def in_training_mode(m):
    m.graph.node[1].attribute.append(onnx.helper.make_attribute("training_mode", 1))
    m.graph.node[1].output.extend(["new_mean", "new_var"])


@pytest.mark.parametrize(
    ("spoil", "option"), [(weights_as_inputs, "constant_weights"), (in_training_mode, "eval_mode")]
)
def test_exports_that_need_the_users_consent(spoil, option):
    m, x = conv_norm(17), normal(1, 3, 8, 8)
    want = run(m, x=x)
    spoil(m)
    onnx.save(m, "m.onnx")
    assert "--" + option.replace("_", "-") in cli("inspect", "m.onnx").stdout
    result = renorm_onnx.fold(m, **{option: True}).model
    assert ops(result) == {"Conv": 1}
    assert error(want, run(result, x=x)) < 1e-5


def test_mxnets_spatial_flag_on_an_ordinary_norm():
    m, x = conv_norm(8), normal(1, 3, 8, 8)
    want = run(m, x=x)
    m.graph.node[1].attribute.append(onnx.helper.make_attribute("spatial", 0))
    assert error(want, run(fold(m), x=x)) < 1e-5


def test_an_attention_mask_is_no_norm():
    m = model(
        "g(float[1,1,1,8] x)=>(float[1,1,1,8] y){s=Sub(one,x) y=Mul(s,low)}",
        one=f(1),
        low=np.finfo(f).min,
    )
    assert not renorm_onnx.inspect(m).entries


def test_the_report_of_a_large_model_fits_a_screen():
    body = " ".join(
        f"c{i}={SAME}(x{i},W) r{i}=Tanh(c{i}) x{i + 1}={BN}(r{i},g,b,m,v)" for i in range(80)
    )
    m = model(
        f"g(float[1,4,8,8] x0)=>(float[1,4,8,8] x80){{{body}}}",
        W=normal(4, 4, 3, 3, k=0.1),
        **stats(4),
    )
    for i, node in enumerate(m.graph.node):
        node.name = f"/stages.0/blocks/blocks.{i // 3}/token_mixer/mixer/conv_scale/{node.op_type}"
    onnx.save(m, "m.onnx")
    lines = cli("fold", "m.onnx", "-o", "out.onnx").stdout.splitlines()
    assert 0 < len(lines) <= 30
    assert max(map(len, lines)) <= 120
