"""Runs a compiled decoder a few tokens at a time, and works out what each of its inputs is for."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import UnsupportedError
from einfuse._runtime.plan import Port

_TOKENS_A_CHUNK = 512  # enough to repay reading the weights, while activations stay in cache
# What an input is fed, given the number of earlier tokens and of all.
_COUNTERS: dict[str, Callable[[int, int], Any]] = {
    "attention_mask": lambda _, total: np.ones(total, np.int64),
    "position_ids": np.arange,
    "cache_position": np.arange,
    "token_type_ids": lambda past, total: np.zeros(total - past, np.int64),
    "use_cache_branch": lambda past, _: past > 0,
    "num_logits_to_keep": lambda *_: 1,
}


class Steps:
    """One sequence. A model with no cache is given all its tokens again at each step."""

    def __init__(self, module: Module) -> None:
        program = module._compiled().program
        feeds, results = {x.name: x for x in program.feeds}, {x.name: x for x in program.results}
        named = {name: re.sub("^past(_key_values?)?", "present", name) for name in feeds if name.startswith("past")}
        self._state = dict(program.state) | {past: present for past, present in named.items() if present in results}
        self._counters = [x for x in program.feeds if x.name in _COUNTERS]
        rest = [x for x in program.feeds if x.name not in _COUNTERS and x.name not in self._state]
        if len(rest) != 1 or not rest[0].dtype.is_integer or len(rest[0].shape) != 2:
            raise UnsupportedError(
                "besides its caches, masks and positions, a decoder must take one matrix of tokens; this one takes "
                + (", ".join(f"{x.name} ({x})" for x in rest) or "nothing")
            )
        self._module, self._ids, self._logits = (
            module,
            rest[0],
            "logits" if "logits" in results else next(iter(results)),
        )
        self._cache = {past: _empty(feeds[past], results[present]) for past, present in self._state.items()}
        self.tokens: list[int] = []

    def advance(self, tokens: Sequence[int]) -> Array:
        """The logits of the token that follows these and all the earlier ones."""
        chunk = _TOKENS_A_CHUNK if self._state else len(tokens)
        for start in range(0, len(tokens), chunk):
            logits = self.feed(tokens[start : start + chunk])
        return np.asarray(logits[-1])

    def feed(self, tokens: Sequence[int]) -> Array:
        """One run, which gives a row of logits for each token that the module computes them for."""
        past = len(self.tokens) if self._state else 0
        self.tokens += tokens
        feeds = self._cache | {self._ids.name: np.array([self.tokens[past:]], self._ids.dtype.numpy)}
        for port in self._counters:
            values = np.asarray(_COUNTERS[port.name](past, len(self.tokens)), port.dtype.numpy)
            feeds[port.name] = values.reshape([*[1] * (len(port.shape) - 1), -1][: len(port.shape)])
        outputs = self._module.run(feeds)
        self._cache = {past: outputs[present] for past, present in self._state.items()}
        return outputs[self._logits].reshape(-1, outputs[self._logits].shape[-1])


def _empty(past: Port, present: Port) -> Array:
    """Of the extents that neither port fixes, a batch stays as it is and a length grows."""
    pairs = zip(past.shape, present.shape, strict=False)
    return np.zeros([x.value or after.value or int(x is after) for x, after in pairs], past.dtype.numpy)
