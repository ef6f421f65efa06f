"""A module whose feeds or results are not all plain tensors."""

import copy
import ctypes
from collections.abc import Callable, Mapping
from typing import Any, Self

from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._frontends.boundary import Texts, boundary_of


class BoundaryModule(Module):
    """Converts on the way in and out. Everything else is the inner module's."""

    def __init__(self, inner: Module) -> None:
        self._inner, self._inputs = inner, boundary_of(tuple(feed.name for feed in inner._feeds))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __copy__(self) -> Self:
        return type(self)(copy.copy(self._inner))

    def __reduce__(self) -> tuple[Any, ...]:
        return with_boundary, (self._inner,)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._converting(self._inner.run, feeds)

    def _run(
        self, feeds: Mapping[str, Any], into: Mapping[str, Array] | None = None, cancel: ctypes.c_int64 | None = None
    ) -> dict[str, Any]:
        return self._converting(lambda ports: self._inner._run(ports, into, cancel), feeds)

    def _converting(
        self, run: Callable[[Mapping[str, Any]], dict[str, Array]], feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        texts: Texts = {}
        results = run(
            self._inputs.encode(feeds, texts) if self._inputs.special and isinstance(feeds, Mapping) else feeds
        )
        return boundary_of(tuple(results)).decode(results, texts)

    def __call__(self, *values: Any) -> Any:
        if len(values) != len(names := self._inputs.values):
            raise InputError(f"the module takes {len(names)} inputs ({', '.join(names)}), but got {len(values)}")
        results = tuple(self.run(dict(zip(names, values, strict=True))).values())
        return results[0] if len(results) == 1 else results


def with_boundary(module: Module) -> Module:
    """The results of one that is compiled at the call are not known yet."""
    program = module._executable and module._executable.program
    if program and not boundary_of(tuple(port.name for port in (*program.feeds, *program.results))).special:
        return module
    return module if isinstance(module, BoundaryModule) else BoundaryModule(module)
