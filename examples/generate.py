"""Continues a prompt with distilgpt2. One compile serves the prompt and every token, and the cache grows in place.

python -m benchmarks write-models models distilgpt2_cache
python examples/generate.py models/distilgpt2_cache.onnx "The compiler was"
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import einfuse

LAYERS, HEADS, FEATURES = 6, 12, 64


def main(path: str, prompt: str, count: int = 40) -> None:
    tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2")
    state = {f"past.{number}": f"present.{number}" for number in range(2 * LAYERS)}
    module = einfuse.compile(path, state=state)

    tokens = new = tokenizer.encode(prompt).ids
    cache = dict.fromkeys(state, np.empty((1, HEADS, 0, FEATURES), np.float32))
    for _ in range(count):
        outputs = module.run({"input_ids": [new], **cache})
        cache = {past: outputs[present] for past, present in state.items()}
        new = [int(outputs["logits"].argmax())]
        tokens = tokens + new
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
