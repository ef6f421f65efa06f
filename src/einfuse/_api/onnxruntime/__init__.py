"""ONNX Runtime's Python interface, over compiled modules."""
