"""`einfuse.InferenceSession`: ONNX Runtime's interface to a compiled model."""

from __future__ import annotations

import copy
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from einfuse._api.compile import settings_for, users_module
from einfuse._api.load import load
from einfuse._api.onnxruntime.binding import IOBinding, OrtValue
from einfuse._api.onnxruntime.compiled import Compiled
from einfuse._api.onnxruntime.options import PROVIDER, SessionOptions
from einfuse._base.errors import InputError
from einfuse._host.saved.file import is_saved

if TYPE_CHECKING:
    from einfuse._frontends.onnx.interface import ModelMetadata, NodeArg

_Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
_ProviderOptions = Sequence[Mapping[str, Any]] | None
_SETTINGS = ("target", "precision", "records")


def _settings(providers: _Providers, options: _ProviderOptions) -> dict[str, Any]:
    """What the options of the CPU's provider say to `compile`. As in ONNX Runtime, any other gives a warning."""
    settings: dict[str, Any] = {}
    providers = [providers] if isinstance(providers, str) else providers or [PROVIDER]
    if options and (isinstance(options, Mapping) or len(options) != len(providers)):
        raise InputError("provider_options must be a list with one dict for each provider")
    for place, provider in enumerate(providers):
        name, given = (provider, options[place] if options else {}) if isinstance(provider, str) else provider
        if name == PROVIDER:
            settings |= {key: value for key, value in (given or {}).items() if key in _SETTINGS}
        else:
            warnings.warn(f"the provider {name!r} is not available; einfuse runs this model on the CPU", stacklevel=3)
    return settings


class InferenceSession:
    """Compiles an ONNX model, or loads a saved module, from a path or bytes. Any number of threads may run it."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: _Providers = None,
        provider_options: _ProviderOptions = None,
        **ignored: Any,
    ) -> None:
        from einfuse._frontends.onnx.interface import Interface

        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise InputError(f"a session takes a path or the bytes of a model, not {type(path_or_bytes).__name__}")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        stored = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._sess_options = options = sess_options or SessionOptions()
        if not hasattr(options, "intra_op_num_threads"):
            raise InputError(f"the second argument must be SessionOptions, not a {type(options).__name__}")
        self._saved = load(stored) if is_saved(stored) else None
        if self._saved:
            self._model = Interface.of_ports((saved := self._saved._compiled().program).feeds, saved.results)
        else:
            self._model = Interface.read(stored, getattr(options, "_initializers", {}))
            if options.optimized_model_filepath:
                self._model.write(Path(options.optimized_model_filepath))
        for value in self._model.inputs:
            value.shape[:] = [getattr(options, "_sizes", {}).get(extent, extent) for extent in value.shape]
        self._required = dict.fromkeys(x.name for x in self._model.inputs if not x.type.startswith("optional")).keys()
        self._open(_settings(providers, provider_options))

    def _open(self, settings: dict[str, Any]) -> None:
        if self._saved and settings:
            raise InputError(f"a saved module is already compiled, so it takes no {', '.join(settings)}")
        threads = max(self._sess_options.intra_op_num_threads, 0) or None
        target, records, precision = map(settings.get, ("target", "records", "precision"), ("cpu", None, "highest"))
        chosen = replace(settings_for(target, threads, records=records, precision=precision), finds_state=True)
        self._compiled = Compiled(self._model, functools.partial(users_module, chosen, records), self._saved)
        self._settings = settings

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs that are named, or else all of them in the model's order."""
        if type(input_feed) is not dict or input_feed.keys() != self._required:
            self._check_names(input_feed)
        if run_options is None:
            outputs = self._compiled.run(input_feed)
        else:
            outputs = self._compiled.run(input_feed, None, getattr(run_options, "_cancel", None))
        if not output_names:
            return [*outputs.values()]
        try:
            return [outputs[name] for name in output_names]
        except KeyError as name:
            raise InputError(f"the model has no output {name}; its outputs are {list(outputs)}") from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`. The error's text is empty if there was none."""
        self._check_names(input_feed)

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                outputs, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # the caller is waiting, whatever it was
                outputs, failure = [], str(error) or type(error).__name__
            callback(outputs, user_data, failure)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, OrtValue], run_options: Any = None
    ) -> list[OrtValue]:
        feeds = {name: value._value for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feeds, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        self._check_names(iobinding._inputs)
        known = [x.name for x in self._model.outputs]
        if not iobinding._outputs or not iobinding._outputs.keys() <= set(known):
            raise InputError(f"the model's outputs are {known}, but those bound are {list(iobinding._outputs)}")
        into = {name: array for name, array in iobinding._outputs.items() if array is not None}
        iobinding._results = self._compiled.run(iobinding._inputs, into, getattr(run_options, "_cancel", None))

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        from einfuse._frontends.onnx.interface import inferred

        executable = self._compiled.general and self._compiled.general._executable
        results = {result.name: result for result in executable.program.results} if executable else {}
        return [inferred(x, results[x.name]) if x.name in results else copy.deepcopy(x) for x in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._model.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {key: str(value) for key, value in self._settings.items()}}

    def set_providers(self, providers: _Providers = None, provider_options: _ProviderOptions = None) -> None:
        if (settings := _settings(providers, provider_options)) != self._settings:
            self._open(settings)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No file is written; `einfuse bench --profile` times each kernel."""
        return ""

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        allowed = {x.name for x in (*self._model.inputs, *self._model.overridable)}
        if not isinstance(feeds, Mapping) or not self._required <= feeds.keys() <= allowed:
            given = list(feeds) if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise InputError(
                f"the model's inputs are {[x.name for x in self._model.inputs]}, but the feeds are {given}"
            )
