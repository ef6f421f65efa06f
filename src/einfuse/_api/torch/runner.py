"""Runs a piece of a graph with whatever weights it is given, packed as constants wherever that pays.

PyTorch shares one graph among all instances of a class, so there is a module for each set of weights. One that changes
is packed again; one that changes a second time is fed like an input, until it has been still for as long as compiling
takes.
"""

import functools
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from einfuse._api.compile import compile_module
from einfuse._api.fallback import FallbackWarning
from einfuse._api.module import Module
from einfuse._api.sources import Source
from einfuse._api.torch.contents import Digests, digests_of
from einfuse._base.dtypes import Array
from einfuse._base.errors import Error
from einfuse._build.settings import Settings
from einfuse._frontends.torch.memory import array_at, span
from einfuse._frontends.torch.piece import Piece

_Places = tuple[int, ...]
_MOST_VARIANTS = 128
_MOST_SHAPES = 1024
_CHANGES_TO_FEED = 2
_SHORTEST_STILLNESS = 1.0  # seconds of running


@dataclass(frozen=True)
class _Variant:
    """`module` is the refusal, if it could not be compiled."""

    module: Module | Error
    feeds: Callable[[Sequence[Any]], list[Array]]
    weights: dict[int, weakref.ref[torch.Tensor]]

    @functools.cached_property
    def result_shapes(self) -> Callable[..., Any]:
        """From the shapes of the feeds. A piece has no sizes that come from data."""
        assert isinstance(self.module, Module)
        executable = self.module._compiled()
        return functools.lru_cache(_MOST_SHAPES)(lambda *shapes: executable.result_shapes(shapes))


class Runner:
    def __init__(self, piece: Piece, weights: Sequence[int], settings: Settings) -> None:
        self._piece, self._settings = piece, settings
        self._weights = tuple(place for place in weights if _is_worth_packing(piece.inputs[place]))
        self._packed: _Places = self._weights
        self._variants: dict[tuple[_Places, Digests], _Variant] = {}
        self._lock, self._changes = threading.Lock(), Counter[int]()
        self._still: dict[int, int] = {}
        self._patience, self._waited, self._has_warned = _SHORTEST_STILLNESS, 0.0, False

    def run(self, args: Sequence[Any]) -> Any:
        variant = self._variants.get(self._key(args)) or self._compile(args)
        start = time.perf_counter()
        if isinstance(variant.module, Error):
            return self._in_pytorch(args, variant.module)
        try:
            executable, feeds = variant.module._compiled(), variant.feeds(args)
            results, arrays = self._piece.blank_results(variant.result_shapes(*[feed.shape for feed in feeds]))
            executable.run_into(variant.module._chosen(feeds)[1], arrays, None)
        except Error as error:
            return self._in_pytorch(args, error)
        if len(self._packed) < len(self._weights):
            self._waited += time.perf_counter() - start
            if self._waited > self._patience:
                self._pack_the_still(args)
        return results

    def _in_pytorch(self, args: Sequence[Any], refusal: Error) -> Any:
        """If the fault is the caller's, such as an index out of range, this raises what eager mode does."""
        results = self._piece.graph(*args)
        if not self._has_warned:
            warnings.warn(f"part of the model runs in PyTorch: {refusal}", FallbackWarning, stacklevel=2)
            self._has_warned = True
        return results

    def _key(self, args: Sequence[Any]) -> tuple[_Places, Digests]:
        packed = self._packed
        return packed, digests_of([args[place] for place in packed])

    def _compile(self, args: Sequence[Any]) -> _Variant:
        with self._lock:
            self._drop_outdated(args)
            packed, _ = key = self._key(args)
            if key not in self._variants:
                constants, start = {place: args[place] for place in packed}, time.perf_counter()
                contents = [array_at(x, [span(x)]).view("u1").data for x in constants.values()]
                described = f"{self._piece.text}\n{packed}\n{list(map(xxhash.xxh3_128_hexdigest, contents))}"
                digest = xxhash.xxh3_128_hexdigest(described.encode())
                module: Module | Error
                try:
                    module = compile_module(
                        Source(digest, lambda *_: self._piece.program(constants)), {}, self._settings
                    )
                except Error as error:
                    module = type(error)(*error.args)  # without the traceback, which would keep the weights alive
                self._patience = max(self._patience, time.perf_counter() - start)
                weights = {place: weakref.ref(constants.pop(place)) for place in packed}
                self._variants[key] = _Variant(module, self._piece.feeding(packed), weights)
            return self._variants[key]

    def _drop_outdated(self, args: Sequence[Any]) -> None:
        for (places, digests), variant in list(self._variants.items()):
            held = {place: reference() for place, reference in variant.weights.items()}
            if sum(args[place].nbytes * (1 if held[place] is args[place] else -1) for place in places) > 0:
                held = {place: args[place] for place in places}  # the same model, with some weights replaced
            pairs = zip(held.items(), digests, strict=True)
            if changed := [place for (place, x), old in pairs if x is None or digests_of([x]) != (old,)]:
                del self._variants[places, digests]
                self._changes.update(changed)
        has_room = len(self._variants) < _MOST_VARIANTS
        self._packed = tuple(place for place in self._weights if has_room and self._changes[place] < _CHANGES_TO_FEED)

    def _pack_the_still(self, args: Sequence[Any]) -> None:
        with self._lock:
            fed = [place for place in self._weights if place not in self._packed]
            now = dict(zip(fed, digests_of([args[place] for place in fed]), strict=True))
            still = {place for place, _ in now.items() & self._still.items()}
            for place in still:
                self._changes[place] = _CHANGES_TO_FEED - 1
            self._packed = tuple(sorted({*self._packed, *still}))
            self._still, self._waited = now, 0.0


def _is_worth_packing(weight: torch.fx.Node) -> bool:
    """A table of embeddings is read in place, a few rows at a time."""
    example = weight.meta["val"]
    if all(user.target is torch.ops.aten.embedding.default for user in weight.users):
        return False
    geometry = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else [None]
    return all(isinstance(number, int) for number in geometry) and example.numel() > 0
