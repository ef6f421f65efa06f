"""The decoder of the Llama and Qwen families, built from operators. Its ports are named as in exported ONNX models."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import InputError, ProgramError
from einfuse._expr import build
from einfuse._expr.index import Index, Size, as_index
from einfuse._expr.scalar import Expr
from einfuse._ops import gguf
from einfuse._ops.assembly import concat
from einfuse._ops.attention import attend, merge_heads, rotate, split_heads
from einfuse._ops.broadcast import apply, cast, elementwise
from einfuse._ops.builder import Builder
from einfuse._ops.contractions import matmul
from einfuse._ops.normalization import rms_norm
from einfuse._ops.quantization import rounded_by_blocks
from einfuse._ops.scalars import mul, number, swish
from einfuse._ops.views import transpose
from einfuse._tensor.ir import Constant, Input, Program, Shape, Tensor

_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Stored:
    """An array of floats, or the rows of a matrix as bytes, in blocks of one of GGUF's forms."""

    array: Array
    form: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        elements, size, _ = gguf.FORMATS[self.form] if self.form else (1, 1, None)
        return (*self.array.shape[:-1], self.array.shape[-1] // size * elements)


@dataclass(frozen=True)
class Decoder:
    """`weights` have GGUF's names, and give None for one that is absent. Rotation pairs the two halves of a head.

    Each pair turns by its one of the `frequencies` from a token to the next.
    """

    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    frequencies: Array
    weights: Callable[[str], Stored | None]
    cache_type: DType = DType.FLOAT32


def frequencies_of(base: float, features: int) -> Array:
    return np.asarray(1 / np.float32(base) ** (np.arange(0, features, 2, dtype=np.float32) / features))


def program_of(decoder: Decoder, shapes: Mapping[str, tuple[int, ...]]) -> Program:
    """For one sequence: `input_ids` follow the tokens whose keys and values are in the caches."""
    if min(decoder.layers, decoder.heads, decoder.key_heads, decoder.head_size) < 1 or decoder.layers > _MOST_LAYERS:
        raise ProgramError(f"the counts of heads and features must be positive, and of layers from 1 to {_MOST_LAYERS}")
    if shapes:
        raise InputError("a language model is compiled for every length, so it takes no shapes")
    return _Layers(decoder).program()


class _Layers:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.g = decoder, Builder()
        self.tokens, self.past = Size("sequence_length").index, Size("past_sequence_length").index
        self.inputs, self.caches = [Input("input_ids", [1, self.tokens], DType.INT64)], dict[str, Tensor]()
        self._rounded: dict[Tensor, Tensor] = {}
        self.turns = [self._turns(name) for name in ("cos", "sin")]

    def program(self) -> Program:
        g, ids, table = self.g, self.inputs[0], self._weight("token_embd.weight", 2)
        rows = table[0]  # floats are widened after the gather, or the whole table would be

        def embedded(i: Shape) -> Expr:
            return build.cast(rows[build.lookup(ids[i[:2]], rows.shape[0]), i[2]], DType.FLOAT32)

        x: Tensor = g.compute("embedding", [1, self.tokens, rows.shape[1]], embedded)
        for layer in range(self.decoder.layers):
            x = apply(g, "add", x, self._attention(self._norm(x, f"blk.{layer}.attn_norm"), layer))
            x = apply(g, "add", x, self._feed_forward(self._norm(x, f"blk.{layer}.ffn_norm"), layer))
        tied = None if self.decoder.weights("output.weight") else table
        logits = self._linear(self._norm(x, "output_norm"), "output", tied)
        return g.program(self.inputs, {"logits": logits, **self.caches})

    def _turns(self, function: str) -> Tensor:
        frequencies = Constant("frequencies", self.decoder.frequencies.astype(np.float32))

        def turn(i: Shape) -> Expr:
            return build.apply(function, mul(number(self.past + i[0], DType.FLOAT32), frequencies[i[1]]))

        return self.g.compute(function, [self.tokens, *frequencies.shape], turn)

    def _weight(self, name: str, rank: int) -> tuple[Tensor, bool]:
        """Its numbers; and whether it is stored in blocks."""
        stored, self.g.origin = self.decoder.weights(name), name.removesuffix(".weight")
        if stored is None or len(stored.shape) != rank:
            raise ProgramError(f"the model has no tensor {name} of {rank} axes")
        if stored.form is None:
            return Constant(name, stored.array), False
        packed, shape = Constant(name, stored.array.reshape(-1)), list(map(as_index, stored.shape))
        return gguf.dequantize_packed(self.g, packed, stored.form, shape), True

    def _vector(self, name: str) -> Tensor:
        return cast(self.g, self._weight(name, 1)[0], DType.FLOAT32)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return rms_norm(self.g, x, self._vector(f"{name}.weight"), [x.rank - 1], self.decoder.epsilon)

    def _linear(self, x: Tensor, name: str, tied: tuple[Tensor, bool] | None = None) -> Tensor:
        """GGUF's block types are meant for products with activations in bytes."""
        g, (weight, is_quantized) = self.g, tied or self._weight(f"{name}.weight", 2)
        g.origin = name
        g.equate(x.shape[-1], weight.shape[1], f"{name} is given {{}} features, but takes {{}}")
        if is_quantized and x not in self._rounded:
            self._rounded[x] = rounded_by_blocks(g, x)
        y = matmul(g, self._rounded[x] if is_quantized else x, transpose(g, cast(g, weight, DType.FLOAT32), [1, 0]))
        if self.decoder.weights(f"{name}.bias"):
            return apply(g, "add", y, self._vector(f"{name}.bias"))
        return y

    def _feed_forward(self, x: Tensor, layer: int) -> Tensor:
        gate, up = (self._linear(x, f"blk.{layer}.ffn_{name}") for name in ("gate", "up"))
        gated = elementwise(self.g, "gated", lambda a, b: mul(swish(a, 1), b), gate, up)
        return self._linear(gated, f"blk.{layer}.ffn_down")

    def _attention(self, x: Tensor, layer: int) -> Tensor:
        g, decoder, prefix = self.g, self.decoder, f"blk.{layer}.attn"

        def heads(name: str, count: int) -> Tensor:
            y = split_heads(g, self._linear(x, f"{prefix}_{name}"), count)
            if decoder.weights(f"{prefix}_{name}_norm.weight"):
                y = self._norm(y, f"{prefix}_{name}_norm")
            return y if name == "v" else rotate(g, y, self.turns[0], self.turns[1], _own_row, interleaved=False)

        def cached(name: str, new: Tensor) -> Tensor:
            shape: list[Index | int] = [1, decoder.key_heads, self.past, decoder.head_size]
            self.inputs.append(Input(f"past_key_values.{layer}.{name}", shape, decoder.cache_type))
            self.caches[f"present.{layer}.{name}"] = present = concat(
                g, [self.inputs[-1], cast(g, new, decoder.cache_type)], 2
            )
            return present

        def causal(score: Expr, i: Shape) -> Expr:
            return build.select(build.nonneg(self.past + i[2] - i[3]), score, -math.inf)

        q = heads("q", decoder.heads)
        k, v = cached("key", heads("k", decoder.key_heads)), cached("value", heads("v", decoder.key_heads))
        g.origin = prefix
        return self._linear(merge_heads(g, attend(g, q, k, v, None, causal)), f"{prefix}_output")


def _own_row(_: Index, token: Index) -> Expr:
    return build.index_value(token)
