"""One converter for each operator, by family. Importing this package registers them all."""

from einfuse._frontends.onnx.converters import elementwise, indexing, layers, reductions, shapes, windows

__all__ = ["DEFINED_BY_FUNCTION", "elementwise", "indexing", "layers", "reductions", "shapes", "windows"]

# These need no converter: the function that the standard gives for each is inlined.
DEFINED_BY_FUNCTION: frozenset[str] = frozenset()
