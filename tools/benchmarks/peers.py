"""Each optimizer as a function from file to file, called in its fastest documented way."""

from __future__ import annotations

from pathlib import Path


def ours(source: Path, target: Path) -> None:
    import renorm_onnx

    renorm_onnx.fold(source, target, verify=False)


def onnxslim(source: Path, target: Path) -> None:
    import onnx
    import onnxslim

    model = onnxslim.slim(onnx.load(source))
    onnx.save(model, target, save_as_external_data=Path(f"{source}.data").exists())


def onnxsim(source: Path, target: Path) -> None:
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(source))[0], target)


def onnxscript(source: Path, target: Path) -> None:
    import onnx_ir
    import onnxscript.optimizer

    model = onnxscript.optimizer.optimize(onnx_ir.load(source))
    has_data_file = Path(f"{source}.data").exists()
    onnx_ir.save(model, target, external_data=f"{target.name}.data" if has_data_file else None)


def onnxruntime(source: Path, target: Path) -> None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def load_and_save(source: Path, target: Path) -> None:
    import onnx

    onnx.save(onnx.load(source), target)


PYTHON_PEERS = (onnxslim, onnxsim, onnxscript)
