"""Writes each language model as a checkpoint, as GGUF files from llama.cpp's quantiser, and as the builder's ONNX."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.numpy import save_file

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The sizes of Llama 3.2 1B.
_LARGE = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 128256, "rope_theta": 500000.0,
}  # fmt: skip


def write(folder: Path, name: str, forms: Sequence[str]) -> None:
    """NAME/ has the checkpoint, NAME-int4/ the ONNX model, and NAME-FORM.gguf each other form."""
    import llama_cpp

    checkpoint, floats = folder / name, folder / f"{name}-F16.gguf"
    if not checkpoint.exists():
        shutil.copytree(snapshot_download(_REPOSITORY, allow_patterns=["*.json", "*.safetensors"]), checkpoint)
        if name == "llama_1b":
            _randomize(checkpoint)
    if not floats.exists():
        _write_gguf(checkpoint, floats)
    for form in (x for x in forms if x != "F16"):
        if form == "int4":
            options = ["-i", checkpoint, "-o", folder / f"{name}-int4", "-c", folder / "cache", "-p", form, "-e", "cpu"]
            subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *map(str, options)], check=True)
            continue
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(folder / f"{name}-{form}.gguf"), settings):
            raise RuntimeError(f"llama.cpp could not write {name} as {form}")


def _randomize(checkpoint: Path) -> None:
    config: dict[str, Any] = json.loads((checkpoint / "config.json").read_text()) | _LARGE
    (checkpoint / "config.json").write_text(json.dumps(config))
    width, inner, keys = config["hidden_size"], config["intermediate_size"], config["num_key_value_heads"] * 64
    layer = {f"self_attn.{x}_proj": (rows, width) for x, rows in zip("qkvo", (width, keys, keys, width), strict=True)}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes = {f"layers.{n}.{x}": shape for n in range(config["num_hidden_layers"]) for x, shape in layer.items()}
    random = np.random.default_rng(0)
    pool = random.normal(0, 0.02, 10_000_019).astype(ml_dtypes.bfloat16)  # a prime, so that no two rows are alike
    weights = {
        name: np.resize(np.roll(pool, random.integers(len(pool))), shape)
        for name, shape in (shapes | {"embed_tokens": (config["vocab_size"], width)}).items()
    }
    norms = [
        f"layers.{n}.{x}_layernorm" for n in range(config["num_hidden_layers"]) for x in ("input", "post_attention")
    ]
    weights |= {name: np.ones(width, ml_dtypes.bfloat16) for name in (*norms, "norm")}
    save_file(
        {f"model.{name}.weight": x for name, x in weights.items()}, checkpoint / "model.safetensors", {"format": "pt"}
    )


def _write_gguf(checkpoint: Path, path: Path) -> None:
    config, tokenizer, options = (
        json.loads((checkpoint / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer, size = gguf.GGUFWriter(path, "llama"), config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    tokens += [f"[unused {number}]" for number in range(len(tokens), config["vocab_size"])]
    controls = {added["id"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in controls else gguf.TokenType.NORMAL for n in range(len(tokens))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(options["chat_template"])
    file: Any
    names, file = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        safe_open(checkpoint / "model.safetensors", "np"),
    )
    for key in file.keys():  # noqa: SIM118
        array = file.get_tensor(key).astype(np.float32)
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours
            array = array.reshape(-1, 2, size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(str(names.get_name(key, [".weight"])), array.astype(np.float16) if array.ndim > 1 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
