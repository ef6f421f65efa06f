"""One converter for each operator, by family. Importing this package registers them all."""

from einfuse._frontends.onnx.converters import (  # noqa: F401
    attention,
    control,
    elementwise,
    fused,
    indexing,
    layers,
    quantization,
    random,
    recurrent,
    reductions,
    resampling,
    selection,
    shapes,
    signals,
    windows,
)
