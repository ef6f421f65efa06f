"""One converter for each operator, by family. Importing this package registers them all."""

from einfuse._frontends.onnx.converters import (  # noqa: F401
    attention,
    casts,
    control,
    elementwise,
    fused,
    indexing,
    layers,
    ml_features,
    ml_models,
    qlinear,
    quantization,
    random,
    recurrent,
    reductions,
    resampling,
    selection,
    sequences,
    shapes,
    signals,
    windows,
)
