"""One converter for each operator, by family. Importing this package registers them all."""

from einfuse._frontends.onnx.converters import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    quantization,
    reductions,
    resampling,
    shapes,
    signals,
    windows,
)
