"""Reads GGUF files. Weights stay mapped, as the file has them."""

import mmap
import struct
from pathlib import Path
from typing import Any, cast

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._frontends.language.decoder import Decoder, Stored, frequencies_of
from einfuse._ops.gguf import FORMATS

try:
    import gguf
except ImportError:
    raise UnsupportedError("reading GGUF files needs the extra `generate` of einfuse") from None

ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING


class _Reader(gguf.GGUFReader):
    """Takes a list in one piece. With an array for each entry, a vocabulary takes ten seconds and half a gigabyte."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, start = cast(mmap.mmap, self.data.base), orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind != _STRING:
            values = np.frombuffer(data, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count, start)
            return 12 + values.nbytes, [values], [0], [_ARRAY, kind]
        strings, length_at = [], struct.Struct("<Q").unpack_from
        for _ in range(count):
            end = start + 8 + length_at(data, start)[0]
            strings.append(data[start + 8 : end].decode(errors="replace"))
            start = end
        return start - orig_offs, [np.array(strings, object)], [0], [_ARRAY, kind]


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            reader = _Reader(path)
            fields = reader.fields.items()
            self.metadata = {k: x.parts[-1].tolist() if x.types[0] == _ARRAY else x.contents() for k, x in fields}
        except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
            raise ProgramError(f"{path} is not a whole GGUF file: {error}") from None
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.architecture = self.metadata.get("general.architecture")
        if self.architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise UnsupportedError(f"{path} has the architecture {self.architecture!r}; those supported are {known}")
        if reader.byte_order != "I":
            raise UnsupportedError(f"{path} is big-endian")
        if self.metadata.get("split.count", 1) > 1:
            raise UnsupportedError(f"{path} is one part of a model; join the parts with llama-gguf-split --merge")

    def setting(self, name: str, default: Any = None) -> Any:
        value = self.metadata.get(key := f"{self.architecture}.{name}", default)
        if value is None or isinstance(value, list):
            raise ProgramError(f"{self.path} does not give one value for {key}")
        return value

    def decoder(self) -> Decoder:
        heads, scaling = self.setting("attention.head_count"), self.setting("rope.scaling.type", "linear")
        size = self.setting("attention.key_length", self.setting("embedding_length") // max(heads, 1))
        if self.setting("expert_count", 0):
            raise UnsupportedError(f"{self.path} is a mixture of experts, which is not supported")
        if scaling not in ("none", "linear") or self.setting("rope.dimension_count", size) != size:
            raise UnsupportedError(f"{self.path} rotates part of each head or scales by {scaling}: not supported")
        frequencies = frequencies_of(self.setting("rope.freq_base", 10000.0), size)
        if scaling == "linear":
            frequencies /= self.setting("rope.scaling.factor", self.setting("rope.scale_linear", 1.0)) or 1
        if divisors := self._stored("rope_freqs.weight"):
            if divisors.shape != frequencies.shape or divisors.form:
                raise ProgramError(f"{self.path}: rope_freqs.weight must have {len(frequencies)} floats")
            frequencies /= divisors.array

        def weights(name: str) -> Stored | None:
            stored = self._stored(name)
            if stored and self.architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
                return _by_halves(stored, size)
            return stored

        layers, key_heads = self.setting("block_count"), self.setting("attention.head_count_kv", heads)
        epsilon = self.setting("attention.layer_norm_rms_epsilon")
        is_quantized = any(x.tensor_type.name.lower() in FORMATS for x in self._tensors.values())
        cache_type = DType.FLOAT16 if is_quantized else DType.FLOAT32  # it then rounds less than the activations do
        return Decoder(layers, heads, key_heads, size, epsilon, frequencies, weights, cache_type)

    def _stored(self, name: str) -> Stored | None:
        if (tensor := self._tensors.get(name)) is None:
            return None
        array, form = np.asarray(tensor.data), tensor.tensor_type.name.lower()
        if form in ("f32", "f16", "bf16"):
            return Stored(array.view(DType.BFLOAT16.numpy) if form == "bf16" else array)
        if form not in FORMATS:
            raise UnsupportedError(f"{self.path}: {name} has the type {form.upper()}, which is not supported")
        return Stored(array, form)


def _by_halves(stored: Stored, head_size: int) -> Stored:
    """Llama's files have the two rows of a rotated pair side by side."""
    array = stored.array
    if head_size % 2 or len(array) % head_size:
        raise ProgramError(f"{len(array)} rows are not a whole number of heads of {head_size} in pairs")
    return Stored(
        array.reshape(-1, head_size // 2, 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape), stored.form
    )
