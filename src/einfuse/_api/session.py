"""`einfuse.InferenceSession`: ONNX Runtime's interface to a compiled model."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from einfuse._api.compile import compile
from einfuse._api.module import Module
from einfuse._api.session_options import PROVIDER, SessionOptions
from einfuse._api.sources import open_source
from einfuse._base.dtypes import Array
from einfuse._base.errors import Error, InputError, UnsupportedError
from einfuse._expr.memo import compiling

if TYPE_CHECKING:
    from einfuse._frontends.onnx.interface import ModelMetadata, NodeArg

_Shapes = tuple[tuple[int, ...], ...]
_MOST_SHAPES = 16
_TRIAL_SIZE = 64


class InferenceSession:
    """Compiles an ONNX model, given as a path or as bytes. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        from einfuse._frontends.onnx.interface import Interface

        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise InputError(f"a session takes a path or the bytes of a model, not {type(path_or_bytes).__name__}")
        self.set_providers(providers)
        self._options = sess_options or SessionOptions()
        self._model = Interface(path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute())
        self._compile = functools.partial(compile, threads=self._options.intra_op_num_threads or None)
        sizes = getattr(self._options, "_sizes", {})
        for value in self._model.inputs:
            value.shape[:] = [sizes.get(extent, extent) for extent in value.shape]
        self._names = dict.fromkeys(value.name for value in self._model.inputs).keys()
        self._pinned = functools.lru_cache(_MOST_SHAPES)(self._compile_pinned)
        self._general = self._compile_general()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The outputs that are named, or else all of them in the model's order."""
        if not isinstance(input_feed, Mapping) or (
            input_feed.keys() != self._names and not self._overrides(input_feed)
        ):
            given = list(input_feed) if isinstance(input_feed, Mapping) else f"a {type(input_feed).__name__}"
            raise InputError(f"the model's inputs are {list(self._names)}, but the feeds are {given}")
        try:
            outputs = (self._general or self._pinned(self._shapes(input_feed))).run(input_feed)
        except InputError:
            if not self._refuses(shapes := self._shapes(input_feed)):
                raise
            outputs = self._pinned(shapes).run(input_feed)
        try:
            return [outputs[name] for name in output_names or outputs]
        except KeyError as name:
            raise InputError(f"the model has no output {name}; its outputs are {list(outputs)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        from einfuse._frontends.onnx.interface import inferred

        if self._general is None or self._general._executable is None:
            return copy.deepcopy(self._model.outputs)
        results = {result.name: result for result in self._general._executable.plan.results}
        return [inferred(declared, results[declared.name]) for declared in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: initializers are packed as constants."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: object = None) -> None:
        """As in ONNX Runtime, asking for one that is not available gives a warning, and the CPU."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(
                    f"the provider {name!r} is not available; einfuse runs this model on the CPU", stacklevel=2
                )

    def _overrides(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the feeds are the model's inputs, and some that have defaults."""
        return self._names <= feeds.keys() <= self._names | self._model.overridable

    def _shapes(self, feeds: Mapping[str, Any]) -> _Shapes:
        try:
            return tuple(tuple(np.shape(feeds[name])) for name in self._names)
        except ValueError as error:
            raise InputError(f"a feed cannot be read as an array: {error}") from None

    def _compile_general(self) -> Module | None:
        """One module for all shapes; None if the model can be compiled only for given ones."""
        inputs, source = self._model.inputs, self._model.source
        if not self._model.has_ranks:
            return None
        trial = {x.name: tuple(n if isinstance(n, int) else _TRIAL_SIZE for n in x.shape) for x in inputs}
        fixed = {x.name: trial[x.name] for x in inputs if list(trial[x.name]) == x.shape}
        try:
            return self._compile(source, fixed)
        except UnsupportedError as refusal:
            if len(fixed) == len(inputs):
                raise
            try:
                with compiling():
                    open_source(source).load(trial, {})
            except Error as other:
                if other.args == refusal.args:  # so the sizes have no say in it
                    raise refusal from None
        return None

    def _refuses(self, shapes: _Shapes) -> bool:
        """Whether the general module cannot take these shapes. Some of its guards are stricter than the model."""
        if self._general is None:
            return False
        if self._general._executable is None:
            return self._disagree(shapes)
        try:
            self._general._executable.sized(shapes)
        except InputError:
            return True
        return False

    def _disagree(self, shapes: _Shapes) -> bool:
        """Whether extents of one name differ, which ONNX forbids but ONNX Runtime allows."""
        pairs = (
            pair
            for x, shape in zip(self._model.inputs, shapes, strict=True)
            for pair in zip(x.shape, shape, strict=False)
        )
        named = {(name, extent) for name, extent in pairs if isinstance(name, str)}
        return len(dict(named)) < len(named)

    def _compile_pinned(self, shapes: _Shapes) -> Module:
        if self._disagree(shapes):
            self._general = self._compile(self._model.with_unrelated_sizes())
            return self._general
        return self._compile(self._model.source, dict(zip(self._names, shapes, strict=True)))
