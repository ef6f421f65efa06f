"""Imports ONNX models. Operators are defined in `_ops`; here their inputs and attributes are decoded, by opset."""

from einfuse._frontends.onnx.importer import NeedsValues, load

__all__ = ["NeedsValues", "load"]
