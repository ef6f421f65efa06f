"""Tiny random language models as GGUF files, and a plain NumPy decoder that judges them."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
TOKENS = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th", "the", "Ġthe"]
# Where each type keeps its float16 factors, and a size for them that gives weights of about 0.05.
_FACTORS = {
    "Q4_0": {0: 1e-2}, "Q4_1": {0: 1e-2, 2: -8e-2}, "Q5_0": {0: 5e-3}, "Q5_1": {0: 5e-3, 2: -8e-2}, "Q8_0": {0: 7e-4},
    "Q2_K": {80: 4e-3, 82: 6e-3}, "Q3_K": {108: 1e-3}, "Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.5e-3},
    "Q6_K": {208: 4e-5}, "IQ4_NL": {0: 7e-4}, "IQ4_XS": {0: 4e-5},
}  # fmt: skip
BLOCK_TYPES = tuple(_FACTORS)


def random_matrix(random, kind, rows, columns, fill=None):
    """As a file stores it. `fill` is every byte but those of the factors."""
    if kind not in _FACTORS:
        return random.normal(0, 0.05, (rows, columns)).astype(np.float16 if kind == "F16" else np.float32)
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(rows * columns // elements, size), dtype=np.uint8)
    blocks[:] = blocks if fill is None else fill
    for place, factor in _FACTORS[kind].items():
        blocks[:, place : place + 2] = np.float16(factor * random.uniform(0.5, 1.5, (len(blocks), 1))).view(np.uint8)
    return blocks.reshape(rows, -1)


def dequantized(stored, kind):
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]).astype(np.float64)


class TinyModel:
    """`kinds` are dealt to the matrices in turn."""

    def __init__(self, architecture="llama", kinds=("F32",), width=64, inner=64, heads=(4, 2), layers=1, tied=True):
        self.architecture, self.heads, self.layers, self.width, self.inner = architecture, heads, layers, width, inner
        self.size, random, self.stored = width // heads[0], np.random.default_rng(0), {}
        keys = self.size * heads[1]
        layer = {
            "attn_q": width,
            "attn_k": keys,
            "attn_v": keys,
            "attn_output": width,
            "ffn_gate": inner,
            "ffn_up": inner,
        }
        shapes = {f"blk.{n}.{name}": (rows, width) for n in range(layers) for name, rows in layer.items()}
        shapes |= {f"blk.{n}.ffn_down": (width, inner) for n in range(layers)}
        shapes |= dict.fromkeys(["token_embd", "output"][: 2 - tied], (len(TOKENS), width))
        for place, (name, shape) in enumerate(shapes.items()):
            kind = kinds[place % len(kinds)]
            self.stored[f"{name}.weight"] = random_matrix(random, kind, *shape), kind
        vectors = {"attn_norm.weight": width, "ffn_norm.weight": width}
        if architecture == "qwen2":
            vectors |= {f"attn_{x}.bias": layer[f"attn_{x}"] for x in "qkv"}
        if architecture == "qwen3":
            vectors |= {f"attn_{x}_norm.weight": self.size for x in "qk"}
        lengths = {f"blk.{n}.{name}": x for n in range(layers) for name, x in vectors.items()}
        for name, length in (lengths | {"output_norm.weight": width}).items():
            self.stored[name] = np.float32(random.uniform(0.5, 1.5, length)), "F32"
        if architecture == "llama":
            self.stored["rope_freqs.weight"] = np.float32(np.linspace(1, 4, self.size // 2)), "F32"

    def write(self, path, context=2048, **metadata):
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_block_count(self.layers)
        writer.add_context_length(context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count(self.heads[0])
        writer.add_head_count_kv(self.heads[1])
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(1000.0)
        writer.add_chat_template(TEMPLATE)
        given = {"model": "gpt2", "pre": "gpt-2", "tokens": TOKENS, "merges": ["t h", "th e", "Ġ the"]}
        given |= {"token_type": [3, 3] + [1] * (len(TOKENS) - 2), "bos_token_id": 0, "eos_token_id": 1}
        for key, value in (given | metadata).items():
            add = {str: writer.add_string, int: writer.add_uint32, list: writer.add_array}[type(value)]
            add(f"tokenizer.ggml.{key}", value)
        for name, (array, kind) in self.stored.items():
            writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def logits(self, tokens):
        """For every token, in float64, with no cache and no rounding of activations."""
        w, count, size = {name: dequantized(*pair) for name, pair in self.stored.items()}, len(tokens), self.size
        frequencies = 1000.0 ** (-np.arange(0, size, 2) / size) / w.get("rope_freqs.weight", 1)
        turns = np.exp(1j * np.arange(count)[:, None, None] * frequencies)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name] if name in w else x

        def linear(x, name):
            return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

        def heads(x, name):
            y = norm(linear(x, name).reshape(count, -1, size), f"{name}_norm.weight")
            if not name.endswith("v"):
                a, b = (y[..., ::2], y[..., 1::2]) if self.architecture == "llama" else np.split(y, 2, -1)
                y = ((a + 1j * b) * turns).view(np.float64)
            return y.repeat(self.heads[0] // y.shape[1], 1).swapaxes(0, 1)

        x = w["token_embd.weight"][tokens]
        for layer in (f"blk.{n}" for n in range(self.layers)):
            q, k, v = (heads(norm(x, f"{layer}.attn_norm.weight"), f"{layer}.attn_{name}") for name in "qkv")
            terms = np.tril(np.exp(q @ k.swapaxes(1, 2) / size**0.5))
            mixed = terms / terms.sum(-1, keepdims=True) @ v
            x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.attn_output")
            gate, up = (linear(norm(x, f"{layer}.ffn_norm.weight"), f"{layer}.ffn_{name}") for name in ("gate", "up"))
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.ffn_down")
        return linear(norm(x, "output_norm.weight"), "output" if "output.weight" in w else "token_embd")
