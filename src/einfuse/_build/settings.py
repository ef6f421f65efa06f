"""What a build is for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from einfuse._base.precision import Precision
from einfuse._build.tuning import Tuning
from einfuse._target.gpu import AnyTarget

Progress = Callable[[str, int, int], None]  # what is being done, how much of it is, and how much there is


@dataclass(frozen=True)
class Settings:
    target: AnyTarget
    threads: int
    progress: Progress | None = None
    tuning: Tuning = field(default_factory=Tuning)
    state: Mapping[str, str] = field(default_factory=dict)  # for some inputs, the output that appends to each
    precision: Precision = Precision.HIGHEST
    takes_all_cores: bool = False  # `threads` was left to the default
    others: tuple["Settings", ...] = ()  # those of the further targets of the same module
    finds_state: bool = False  # every output that appends to an input is taken as `state`

    def report(self, activity: str, done: int = 0, total: int = 1) -> None:
        if self.progress is not None:
            self.progress(activity, done, total)
