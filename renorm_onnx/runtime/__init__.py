"""Running models: onnxruntime sessions, the reference kernel, IREE and timing."""
