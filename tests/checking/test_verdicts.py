"""Wrong models that must not pass, right ones that must, and checks that must end."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import renorm_onnx
from renorm_onnx.nn import BatchRenorm1d, BatchRenorm2d, convert
from tests.kit import BN, CLI, cli, f, h, model, normal, passes, stats

pytestmark = pytest.mark.usefixtures("in_tmp")


def export(module, *args, **options):
    return renorm_onnx.export(module, args, "m.onnx", exporter="torchscript", **options)


class TestWrongModelsDoNotPass:
    @pytest.mark.parametrize(
        ("tail", "kind"), [("Identity(t)", "float[N,10]"), ("ArgMax<axis=1>(t)", "int64[N,1]")]
    )
    def test_masked_logits(self, tail, kind):
        first, last = normal(16, 32, k=0.3), normal(32, 10, k=0.3)
        a, b = (
            model(
                f"""g(float[N,16] x,bool[N,10] k)=>({kind} y){{
                a=MatMul(x,U) r=Relu(a) s=MatMul(r,W) t=Where(k,s,c) y={tail}}}""",
                U=first,
                W=weights,
                c=f(-1e9),
            )
            for weights in (last, -last)
        )
        assert not passes(a, b)
        assert not passes(a, b, {"x": normal(50, 16), "k": normal(50, 10) > -0.5})

    def test_height_and_width_swapped(self):
        a, b = (
            model(
                """g(float[N,3,H,W] x)=>(float[N,3,?,?] y){
                s=Shape(x) t=Gather(s,o) a=Reshape(x,fl) r=Relu(a) y=Reshape(r,t)}""",
                o=np.array(order),
                fl=np.array([0, 3, -1]),
            )
            for order in ([0, 1, 2, 3], [0, 1, 3, 2])
        )
        assert not passes(a, b)

    def test_outputs_that_are_all_zero_on_generated_inputs(self):
        a, b = (
            model(
                "g(float[N,3,32,32] x)=>(float[N,8,30,30] y){a=Div(x,d) c=Conv(a,W,B) y=Relu(c)}",
                d=f(255),
                W=normal(8, 3, 3, 3, k=0.3),
                B=np.full(8, -0.1, f),
            )
            for _ in "ab"
        )
        assert not passes(a, b)

    def test_a_detector_that_finds_nothing(self):
        class Detector(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(
                    nn.Conv2d(3, 8, 3), BatchRenorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 3)
                )
                self.net[3].bias.data.fill_(-4.6)

            def forward(self, x):
                width = x.shape[3] if torch.jit.is_tracing() else torch.as_tensor(x.shape[3])
                x = nn.functional.pad(x, (0, (torch.ceil(width.float() / 8) * 8).long() - width))
                scores = self.net(x).sigmoid().flatten()
                return scores[scores > 0.5]

        export(net := Detector().eval(), x := torch.rand(1, 3, 30, 30))
        faulty = onnx.load("m.onnx")
        node = next(n for n in faulty.graph.node if n.op_type == "BatchRenorm")
        sigma = next(t for t in faulty.graph.initializer if t.name == node.input[4])
        sigma.raw_data = (onnx.numpy_helper.to_array(sigma) * f(1.2)).tobytes()
        assert not passes(net, faulty, (x,))

    def test_a_size_that_tracing_froze(self):
        class Segmenter(nn.Sequential):
            def forward(self, x):
                return nn.functional.interpolate(
                    super().forward(x), size=(int(x.shape[2]), int(x.shape[3]))
                )

        net = Segmenter(nn.Conv2d(3, 4, 3, 2, 1), BatchRenorm2d(4))
        with pytest.raises(renorm_onnx.MismatchError):
            export(net, torch.randn(1, 3, 32, 32), dynamic_axes={"x": {0: "b", 2: "h", 3: "w"}})


class TestRightModelsAreWritten:
    def test_inputs_far_from_zero(self):
        m = model(
            """g(float[N,3,32,32] x)=>(float[N,8,30,30] y){
            a=Sub(x,mu) d=Div(a,sd) c=Conv(d,W) y=InstanceNormalization(c,g,b)}""",
            mu=np.full((3, 1, 1), 1024, f),
            sd=np.full((3, 1, 1), 400, f),
            W=normal(8, 3, 3, 3, k=0.3),
            g=np.ones(8, f),
            b=np.zeros(8, f),
        )
        assert renorm_onnx.fold(m).verification

    def test_float16_inside_a_branch(self):
        weights = normal(8, 3, 3, 3, k=0.3)
        m = model(
            f"""g(float[N,3,32,32] x,bool k)=>(float[N,8,30,30] y){{y=If(k)<
            then_branch=t()=>(float[N,8,30,30] u){{
                h=Cast<to=10>(x) c=Conv(h,W) n={BN}(c,g,b,m,v) u=Cast<to=1>(n)}},
            else_branch=e()=>(float[N,8,30,30] w){{w=Conv(x,V)}}>}}""",
            W=weights.astype(h),
            V=weights,
            **stats(8, t=h),
        )
        assert renorm_onnx.fold(m).verification

    def test_an_oscillator_that_amplifies_rounding(self):
        m = model(
            """g(float[1,2000,16] x)=>(float[1,2000,1] y){
            a=MatMul(x,W) b=Div(a,root) p=Abs(b) c=CumSum(p,ax)
            w=Mod<fmod=1>(c,tau) s=Sin(w) t=MatMul(s,V) y=Tanh(t)}""",
            W=normal(16, 8, k=50),
            V=normal(8, 1, k=0.3),
            root=f(2**0.5),
            tau=f(2 * np.pi),
            ax=np.array(1),
        )
        renorm_onnx.fold(m)
        renorm_onnx.fold(m, inputs={"x": normal(1, 2000, 16)})

    def test_nan_at_the_same_places(self):
        m = model(
            f"g(float[N,4,8,8] x)=>(float[N,4,8,8] y){{c=Conv(x,W) n={BN}(c,g,b,m,v) y=Log(n)}}",
            W=normal(4, 4, 1, 1),
            **stats(4),
        )
        renorm_onnx.fold(m, inputs={"x": normal(2, 4, 8, 8)})

    def test_a_scale_close_to_one(self):
        for _ in range(10):
            net = convert(
                nn.Sequential(
                    nn.Linear(3, 8), nn.ReLU(), nn.BatchNorm1d(8, eps=1e-3), nn.Linear(8, 1)
                )
            )
            assert export(net, torch.randn(1, 3), fold=True).verification

    def test_verify_accepts_what_export_wrote(self):
        class WithNumber(nn.Sequential):
            def forward(self, x):
                return {"y": super().forward(x), "aux_loss": 0.0}

        export(net := WithNumber(BatchRenorm1d(3)), x := torch.randn(4, 3))
        assert passes(net, "m.onnx", (x,))

    def test_one_result_for_each_image(self):
        class Detector(nn.Sequential):
            def forward(self, images):
                return [{"scores": each.mean((1, 2))} for each in super().forward(images)]

        assert export(
            Detector(nn.Conv2d(3, 4, 3), BatchRenorm2d(4)), torch.randn(1, 3, 8, 8)
        ).verification

    @pytest.mark.parametrize(
        ("shape", "conv", "kernel"),
        [
            ("N,1,T", "Conv<strides=[160]>", (8, 1, 400)),
            ("N,C,H,W", "Conv", (8, 3, 3, 3)),
            ("None,3,None,None", "Conv", (8, 3, 7, 7)),
        ],
    )
    def test_ordinary_free_sizes_are_verified(self, shape, conv, kernel):
        m = model(
            f"g(float[{shape}] x)=>(float[] y){{c={conv}(x,K) y={BN}(c,g,b,m,v)}}",
            K=normal(*kernel),
            **stats(8),
        )
        assert renorm_onnx.fold(m).verification

    def test_an_unchanged_file_needs_no_advice(self):
        onnx.save(
            model("g(float[N] x)=>(float[N] y){y=loc.Unknown(x)}", imports=',"loc":1'), "m.onnx"
        )
        done = cli("fold", "m.onnx", "-o", "out.onnx")
        assert done.returncode == 0
        assert "unverified" not in done.stdout + done.stderr

    def test_tf32_convolutions(self, monkeypatch):
        """Rounds as cuDNN does by default on Ampere and later."""
        exact = nn.Conv2d._conv_forward

        def rounded(self, x, weight, bias):
            tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
            if (
                torch.backends.cudnn.conv.fp32_precision == "tf32"
                and x.dtype is torch.float32
                and not tracing
            ):
                x, weight = (
                    ((t.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(t.dtype)
                    for t in (x, weight)
                )
            return exact(self, x, weight, bias)

        monkeypatch.setattr(nn.Conv2d, "_conv_forward", rounded)
        assert export(
            nn.Sequential(nn.Conv2d(3, 8, 3), BatchRenorm2d(8)), torch.randn(2, 3, 32, 32)
        ).verification


class TestCost:
    def test_a_loop_that_generated_inputs_never_leave(self):
        onnx.save(
            model(
                f"""g(float[N,4] x,float dt)=>(float[N,4] y){{c=Gemm(x,W) n={BN}(c,g,b,m,v)
            y,tt=Loop(,go,n,t0)<body=bd(int64 i,bool k,float[N,4] s,float t)
            =>(bool k2,float[N,4] s2,float t2)
            {{s2=Tanh(s) t2=Add(t,dt) k2=Less(t2,one)}}>}}""",
                W=normal(4, 4),
                go=np.array(True),
                t0=f(0),
                one=f(1),
                **stats(4),
            ),
            "m.onnx",
        )
        assert cli("fold", "m.onnx", "-o", "out.onnx", timeout=40).returncode == 0

    def test_memory_does_not_grow_with_depth(self):
        """One plain run of this decoder takes about 150 MB."""
        layers = " ".join(
            f"c{i}=Conv<group=64>(x{i},D) n{i}={BN}(c{i},g,b,m,v) x{i + 1}=Tanh(n{i})"
            for i in range(10)
        )
        onnx.save(
            model(
                f"""g(float[N,4,64,64] z)=>(float[N,3,256,256] y){{
                u=Conv(z,U) x0=Resize(u,,sc) {layers} y=Conv(x10,O)}}""",
                U=normal(64, 4, 1, 1),
                D=normal(64, 1, 1, 1),
                O=normal(3, 64, 1, 1),
                sc=f([1, 1, 4, 4]),
                **stats(64),
            ),
            "m.onnx",
        )
        measure = (
            "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
            "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss >> 10)"
        )
        printed = subprocess.check_output(
            [sys.executable, "-c", measure, *CLI, "fold", "m.onnx", "-o", "out.onnx"], text=True
        )
        assert int(printed.split()[-1]) < 600
