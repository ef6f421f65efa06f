"""Writes the models that people deploy: quantised by ONNX Runtime's own tools, or with a key-value cache."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers as tr

from benchmarks.engines import Feeds

_CALIBRATION_BATCHES = 4


def statically_quantized(source: Path, path: Path) -> Feeds:
    """In QDQ form, with a scale for each channel of a weight."""
    from onnxruntime import quantization

    feeds, rng = dict(np.load(source.with_suffix(".npz"))), np.random.default_rng(1)
    batches: Iterator[Feeds] = (
        {name: rng.standard_normal(x.shape, np.float32) for name, x in feeds.items()}
        for _ in range(_CALIBRATION_BATCHES)
    )
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    quantization.quantize_static(source, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8)
    return feeds


def with_int4_weights(source: Path, path: Path) -> Feeds:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return dict(np.load(source.with_suffix(".npz")))


class _Decoder(torch.nn.Module):  # type: ignore[misc]  # torch is not type-checked
    """GPT-2 with its cache as plain tensors. It gives the last token's logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.net, self.heads = model.transformer, model.config.n_head
        self.register_buffer("unembedding", model.lm_head.weight.detach().T.contiguous())

    def forward(self, ids: Any, past: list[Any]) -> Any:
        def dense(layer: Any, x: Any) -> Any:
            return x @ layer.weight + layer.bias

        keys = torch.arange(past[0].shape[2] + ids.shape[1])
        queries = torch.arange(ids.shape[1]) + past[0].shape[2]
        x, mask = self.net.wte(ids) + self.net.wpe(queries), torch.where(keys > queries[:, None], -1e30, 0.0)
        present: list[Any] = []
        for number, block in enumerate(self.net.h):
            parts = dense(block.attn.c_attn, block.ln_1(x)).chunk(3, -1)
            q, *new = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
            k, v = (torch.cat(pair, 2) for pair in zip(past[2 * number :], new, strict=False))
            weights = (q @ k.transpose(2, 3) / q.shape[3] ** 0.5 + mask).softmax(-1)
            x = x + dense(block.attn.c_proj, (weights @ v).transpose(1, 2).flatten(2))
            hidden = torch.nn.functional.gelu(dense(block.mlp.c_fc, block.ln_2(x)), approximate="tanh")
            x, present = x + dense(block.mlp.c_proj, hidden), [*present, k, v]
        return self.net.ln_f(x[:, -1]) @ self.unembedding, *present


def distilgpt2_with_cache(path: Path) -> Feeds:
    """The inputs are `input_ids` and `past.N`; the outputs are `logits` and `present.N`."""
    decoder = _Decoder(tr.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")).eval()
    ids, past = (
        torch.tensor([[464, 3290, 318]]),
        [torch.zeros(1, decoder.heads, 5, 64) for _ in 2 * list(decoder.net.h)],
    )
    names, length = [f"past.{number}" for number in range(len(past))], torch.export.Dim("past")
    torch.onnx.export(
        decoder,
        (ids, past),
        path,
        input_names=["input_ids", *names],
        output_names=["logits", *(name.replace("past", "present") for name in names)],
        dynamic_shapes=({1: torch.export.Dim("tokens")}, [{2: length}] * len(past)),
        external_data=False,
        verbose=False,
    )
    return {"input_ids": ids.numpy()} | {name: x.numpy() for name, x in zip(names, past, strict=True)}
