"""The part of these tools that optimum needs to run a model, for when ONNX Runtime is not installed."""
