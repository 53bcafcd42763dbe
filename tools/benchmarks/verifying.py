"""What verification catches, and what it costs.

`python -m tools.benchmarks.verifying [NETWORK ...]` plants a fault in each layer in turn.
"""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from onnx import numpy_helper

import renorm_onnx
from testbed.networks import NETWORKS, network_file
from tools.benchmarks.harness import Table, medians

FAULT = 1.002
_COLUMNS = ["Network", "Faults planted", "Seen at the output", "Caught", "Layer named"]


def plant_faults(name: str) -> list[str]:
    """Verify the folded network once for each layer, with that layer's weights off by 0.2%."""
    original = network_file(name, "op")
    folded = renorm_onnx.fold(original).model
    stored = {tensor.name: tensor for tensor in folded.graph.initializer}
    layers = [node for node in folded.graph.node if node.op_type in ("Conv", "Gemm")]
    at_output = caught = named = 0
    for layer in layers:
        tensor = stored[layer.input[1]]
        weights = numpy_helper.to_array(tensor)
        tensor.raw_data = (weights * np.float32(FAULT)).tobytes()
        result = renorm_onnx.verify(original, folded)
        tensor.raw_data = weights.tobytes()
        at_output += not all(output.passed for output in result.outputs)
        caught += not result
        named += result.first_layer is not None and result.first_layer.name == layer.name
    return [name, *map(str, (len(layers), at_output, caught, named))]


def _outputs_only(reference: Path, candidate: Path) -> None:
    """What a hand-written check does: two sessions, two batch sizes, the outputs alone."""
    feeds = [np.random.default_rng(0).standard_normal((n, 3, 224, 224), "f") for n in (1, 2)]
    results = []
    for path in (reference, candidate):
        session = renorm_onnx.load_session(path, optimize=False)
        results.append([session.run(None, {session.get_inputs()[0].name: x})[0] for x in feeds])
    for want, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)


def _cost(name: str, folded: Path) -> list[str]:
    original = network_file(name, "op")
    result = renorm_onnx.fold(original, folded).verification
    assert result is not None
    jobs = {"ours": renorm_onnx.verify, "plain": _outputs_only}
    seconds = medians({k: partial(job, original, folded) for k, job in jobs.items()}, 3, warmup=0)
    return [
        name,
        f"{result.max_error:.1e}",
        str(len(result.layers)),
        f"{seconds['ours']:.2f}",
        f"{seconds['plain']:.2f}",
        f"{seconds['ours'] / seconds['plain']:.2f}x",
    ]


def run() -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        costs = [_cost(name, Path(folder, "folded.onnx")) for name in NETWORKS]
    return [
        Table(
            "Verifying a folded network",
            "`verify(original, folded)` on generated 224x224 inputs at batch 1 and 2, beside two "
            "plain onnxruntime sessions that compare only the outputs. Medians of 3.",
            ["Network", "Output error", "Inner tensors", "verify, s", "Outputs only, s", "Ratio"],
            costs,
        ),
        Table(
            "Planted faults",
            "Each Conv and Gemm of the folded network in turn has its weights multiplied by 1.002. "
            "`python -m tools.benchmarks.verifying` does this for all five networks.",
            _COLUMNS,
            [plant_faults(name) for name in ("ResNet-18", "MobileNetV3-small")],
        ),
    ]


if __name__ == "__main__":
    print(*_COLUMNS, sep=" | ")
    for network in sys.argv[1:] or NETWORKS:
        print(*plant_faults(network), sep=" | ", flush=True)
