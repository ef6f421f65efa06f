"""Reads a Hugging Face checkpoint: a folder with config.json and safetensors files."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._base.files import read_json
from einfuse._frontends.language.decoder import Decoder, Stored, frequencies_of

try:
    import gguf
    import safetensors
except ImportError:
    raise UnsupportedError("reading checkpoints needs the extra `generate` of einfuse") from None

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def read_checkpoint(folder: Path, files: list[str]) -> Decoder:
    config = read_json(path := folder / "config.json")
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        raise UnsupportedError(f"{path} has the architecture {kind!r}; those supported are {', '.join(MODEL_TYPES)}")
    has_window = config.get("sliding_window") and config.get("use_sliding_window", kind == "mistral")
    if config.get("quantization_config") or config.get("hidden_act", "silu") != "silu" or has_window:
        raise UnsupportedError(f"{path} asks for quantisation, a sliding window or another activation than SiLU")
    try:
        layers, heads = int(config["num_hidden_layers"]), int(config["num_attention_heads"])
        size = int(config.get("head_dim") or config["hidden_size"] // heads)
        key_heads, epsilon = int(config.get("num_key_value_heads") or heads), float(config.get("rms_norm_eps", 1e-6))
        frequencies = _frequencies(config, size)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ProgramError(f"{path} lacks a setting, or has a bad one: {error}") from None
    names, places = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, min(layers, 1024)), dict[str | None, Any]()
    file: Any
    try:
        for file in (safetensors.safe_open(folder / name, "np") for name in files):
            places |= {names.get_name(key, (".weight", ".bias")): (file, key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ProgramError(f"a safetensors file in {folder} is damaged: {error}") from None
    if config.get("tie_word_embeddings"):
        places.pop("output.weight", None)
    DType.BFLOAT16.numpy  # noqa: B018  (gives NumPy the type)

    @functools.cache
    def weights(name: str) -> Stored | None:
        return Stored(places[name][0].get_tensor(places[name][1])) if name in places else None

    return Decoder(layers, heads, key_heads, size, epsilon, frequencies, weights)


def _frequencies(config: dict[str, Any], size: int) -> Array:
    rope = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    plain, kind = frequencies_of(rope.get("rope_theta", 10000.0), size), rope.get("rope_type") or rope.get("type")
    if kind not in (None, "default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError(f"rotation of part of each head, or with the scaling {kind!r}, is not supported")
    if kind != "llama3":
        return np.asarray(plain / (rope["factor"] if kind == "linear" else 1))
    # Pairs that turn often within the original context are kept, and those that turn seldom are slowed.
    turns, low = plain * rope["original_max_position_embeddings"] / math.tau, rope["low_freq_factor"]
    kept = np.clip((turns - low) / (rope["high_freq_factor"] - low), 0, 1)
    return np.asarray(plain * (kept + (1 - kept) / rope["factor"]))
