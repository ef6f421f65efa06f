"""Every refusal is an `Error`. The subclass says whose fault it is."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """einfuse cannot compile or run what it was given; the message says where and why."""


class ProgramError(Error):
    """The program or model is malformed."""


class InputError(Error):
    """The arguments or feeds do not suit the program."""


class MayBroadcast(InputError):
    """Two extents that share a size differ, and one is 1."""


class UnsupportedError(Error):
    """The program is valid, but needs something that einfuse lacks."""


class ScheduleError(Error):
    """A schedule step is illegal where it was applied."""


class Cancelled(Error):
    """The caller asked for the run to end."""


class CompilerError(Error):
    """einfuse broke one of its own invariants."""


class NeedsValues(UnsupportedError):
    """The values of the inputs `names` decide shapes or axes. `inputs` has each input's name, type and shape."""

    def __init__(self, message: str, names: Iterable[str] = (), inputs: Iterable[tuple[str, Any, Any]] = ()) -> None:
        super().__init__(message)
        self.names, self.inputs = tuple(names), tuple(inputs)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Puts its name before the message of any refusal."""
    try:
        yield
    except Error as error:
        error.args = (f"{culprit}: {error}",)
        raise
