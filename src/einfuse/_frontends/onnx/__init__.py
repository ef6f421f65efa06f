"""Imports ONNX models. Operators are defined in `_ops`; here their inputs and attributes are decoded, by opset."""

from einfuse._base.errors import NeedsValues
from einfuse._frontends.onnx.importer import load

__all__ = ["NeedsValues", "load"]
