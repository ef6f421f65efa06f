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

# These need no converter: the function that the standard gives for each is inlined.
DEFINED_BY_FUNCTION = frozenset(
    {
        "AffineGrid",
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "LogCumSumExp",
        "MeanVarianceNormalization",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "RotaryEmbedding",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "Unpack",
    }
)
