"""Libraries that were written for ONNX Runtime, with `einfuse.replace_onnxruntime()` as the one added line."""
