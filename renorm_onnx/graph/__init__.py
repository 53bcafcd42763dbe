"""Reading, viewing and writing ONNX models without copying their weights."""
