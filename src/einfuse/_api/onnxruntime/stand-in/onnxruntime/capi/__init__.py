"""Where ONNX Runtime keeps its native module."""
