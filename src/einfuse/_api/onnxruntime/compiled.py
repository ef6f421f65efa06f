"""The modules behind a session: one for all shapes where that is possible, and else one for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from einfuse._api.module import Module
from einfuse._api.sources import open_source
from einfuse._base.errors import Error, InputError, UnsupportedError
from einfuse._expr.memo import compiling

if TYPE_CHECKING:
    from einfuse._frontends.onnx.interface import Interface

_Shapes = tuple[tuple[int, ...], ...]
_MOST_SHAPES = 16
_TRIAL_SIZE = 64
_SMALLEST_GROWN = 64 << 10  # bytes of a cache; less is soon copied, and is then the caller's own to write


class Compiled:
    """`general` is None if the model can be compiled only for given shapes."""

    def __init__(self, model: Interface, compile: Callable[..., Module], saved: Module | None = None) -> None:
        self._model, self._compile, self._is_saved = model, compile, saved is not None
        self._tensors = [x for x in model.inputs if x.type.startswith("tensor")]
        self._pinned = functools.lru_cache(_MOST_SHAPES)(self._compile_pinned)
        self.general = saved or self._compile_general()
        executable = self.general and self.general._executable
        self._growing = [result for _, result in executable.program.state] if executable else []

    def run(self, feeds: Mapping[str, Any], *options: Any) -> dict[str, Any]:
        """`options` are those of `Module._run`."""
        outputs = self._run(feeds, options)
        for name in self._growing:
            is_bound = options and options[0] and name in options[0]
            if isinstance(cache := outputs.get(name), np.ndarray) and cache.nbytes < _SMALLEST_GROWN and not is_bound:
                outputs[name] = cache.copy()
        return outputs

    def _run(self, feeds: Mapping[str, Any], options: tuple[Any, ...]) -> dict[str, Any]:
        try:
            module = self.general or self._pinned(self._shapes(feeds))
            return module._run(feeds, *options) if options else module.run(feeds)
        except InputError:
            if not self._refuses(shapes := self._shapes(feeds)):
                raise
        return self._pinned(shapes)._run(feeds, *options)

    def _shapes(self, feeds: Mapping[str, Any]) -> _Shapes:
        try:
            return tuple(tuple(np.shape(feeds[x.name])) for x in self._tensors)
        except ValueError as error:
            raise InputError(f"a feed cannot be read as an array: {error}") from None

    def _compile_general(self) -> Module | None:
        if not self._model.has_ranks:
            return None
        trial = {x.name: tuple(n if isinstance(n, int) else _TRIAL_SIZE for n in x.shape) for x in self._tensors}
        fixed = {x.name: trial[x.name] for x in self._tensors if list(trial[x.name]) == x.shape}
        try:
            return self._compile(self._model.source, fixed)
        except UnsupportedError as refusal:
            if len(fixed) == len(trial):
                raise
            try:
                with compiling():
                    open_source(self._model.source).load(trial, {})
            except Error as other:
                if other.args == refusal.args:  # so the sizes have no say in it
                    raise refusal from None
        return None

    def _refuses(self, shapes: _Shapes) -> bool:
        """Whether the general module cannot take these shapes. Some of its guards are stricter than the model."""
        executable = self.general._executable if self.general else None
        if executable is None or self._is_saved or len(self._tensors) < len(self._model.inputs):
            return False
        try:
            executable.sized(shapes)
        except InputError:
            return True
        return False

    def _compile_pinned(self, shapes: _Shapes) -> Module:
        return self._compile(self._model.source, {x.name: n for x, n in zip(self._tensors, shapes, strict=True)})
