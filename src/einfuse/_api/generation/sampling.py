"""Picks a token from logits."""

import math

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, ProgramError

_NUMBERS = (int, float, np.integer, np.floating)


class Sampler:
    """The temperature applies first, then `top_k`, then `top_p` among what is left."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        if not (isinstance(temperature, _NUMBERS) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number from 0 upward, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, _NUMBERS) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        for name, value, least in (("top_k", top_k, 1), ("seed", seed, 0)):
            if value is not None:
                check_count(name, value, least)
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p or 1
        self._random = np.random.default_rng(seed) if temperature else None

    def pick(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ProgramError("the model's logits are not finite")
        if self._random is None:
            return best
        tokens = np.argpartition(logits, -k)[-k:] if (k := self._top_k) and k < len(logits) else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - float(logits[best])) / self._temperature)
        needed = self._top_p * weights.sum()
        if self._top_p < 1:
            # All the lighter tokens together weigh less than is to be left out, so they need no sorting.
            heavy = np.flatnonzero(weights >= (weights.sum() - needed) / len(weights))
            order = heavy[np.argsort(-weights[heavy], kind="stable")]
            tokens, weights = tokens[order], weights[order]
        totals = weights.cumsum()
        last = min(int(totals.searchsorted(needed)), len(totals) - 1)
        return int(tokens[totals.searchsorted(self._random.random() * totals[last], "right")])


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number from {least} upward, not {value!r}")
