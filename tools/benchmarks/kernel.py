"""The reference kernel against the function, and against a kernel written the ordinary way."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime_extensions import PyCustomOpDef, get_library_path, onnx_op

from renorm_onnx import load_session
from renorm_onnx.domain import INPUTS
from renorm_onnx.op.reference import batch_renorm
from tools.benchmarks.harness import Table, medians

SHAPES = [(1, 256), (256, 256), (8, 64, 28, 28), (8, 64, 112, 112)]
CALLS = {
    "frozen": "Y = ai.renorm.BatchRenorm",
    "training": "Y, m, s = ai.renorm.BatchRenormTraining"
    "<r_max = 3.0, d_max = 5.0, momentum = 0.01, epsilon = 0.00001>",
}


def one_node(call: str, shape: tuple[int, ...]) -> onnx.ModelProto:
    tensor = f"float{list(shape)}"
    parameters = ", ".join(f"float[{shape[1]}] {name}" for name in INPUTS[1:])
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18, "ai.renorm": 1, "ordinary": 1]>
        g ({tensor} X, {parameters}) => ({tensor} Y) {{ {call}({", ".join(INPUTS)}) }}
    """)


def ordinary_session(shape: tuple[int, ...]) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(get_library_path())
    return ort.InferenceSession(one_node("Y = ordinary.Norm", shape).SerializeToString(), options)


def run() -> list[Table]:
    onnx_op(op_type="ordinary::Norm", inputs=[PyCustomOpDef.dt_float] * 5)(batch_renorm)
    table = Table(
        "The reference kernel",
        "One float32 node in onnxruntime on one thread; medians of 7 interleaved rounds, in ms. "
        "The ordinary kernel is the same NumPy code, registered with onnxruntime-extensions as "
        "its manual shows. The last two columns are the training form.",
        [
            *("input", "function", "kernel", "ordinary kernel", "ordinary / kernel"),
            *("training function", "training kernel"),
        ],
    )
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        sessions = {
            f"{form} {kernel}": load_session(one_node(call, shape), kernel=kernel, threads=1)
            for form, call in CALLS.items()
            for kernel in ("function", "reference")
        }
        sessions["ordinary"] = ordinary_session(shape)
        feed = {name: rng.uniform(0.5, 2, shape[1]).astype(np.float32) for name in INPUTS}
        feed["X"] = rng.standard_normal(shape, np.float32)
        jobs = {name: partial(session.run, None, feed) for name, session in sessions.items()}
        seconds = medians(jobs, 7, calls=1 + 200_000 // feed["X"].size)
        ms = {name: f"{1e3 * value:.3f}" for name, value in seconds.items()}
        table.rows.append(
            [
                "x".join(map(str, shape)),
                *(ms[name] for name in ("frozen function", "frozen reference", "ordinary")),
                f"{seconds['ordinary'] / seconds['frozen reference']:.1f}x",
                *(ms[name] for name in ("training function", "training reference")),
            ]
        )
    return [table]
