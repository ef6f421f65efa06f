"""The kernels that a `Schedule` holds: one for a program as it was written, or those that the compiler cuts it into."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from einfuse._base.errors import ScheduleError
from einfuse._base.origins import with_names
from einfuse._build.passes import rewrite
from einfuse._build.pipeline import fuse
from einfuse._build.settings import Settings
from einfuse._build.split import plain_programs
from einfuse._schedule import calls
from einfuse._schedule.keys import kernel_key, size_names
from einfuse._schedule.nest import Nest
from einfuse._schedule.steps import Step
from einfuse._tensor.ir import Program
from einfuse._tensor.kernel import Kernel


@dataclass
class Part:
    """A kernel and its steps so far. `names` has the author's for those that the kernel uses itself."""

    kernel: Kernel
    names: Mapping[str, str] = field(default_factory=dict)
    origins: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        self.nest, self.sizes = Nest.of(self.kernel), size_names(self.kernel)

    def has(self, stage: object) -> bool:
        return any(self.names.get(name, name) == stage for name in self.nest.by_name)

    def step_for(self, call: calls.Call) -> Step:
        own = {theirs: mine for mine, theirs in self.names.items()}
        return calls.decode([call[0], *_renamed(call[1:], own)], self.nest, self.sizes)

    def call_for(self, step: Step, names: Mapping[str, str] | None = None) -> calls.Call:
        method, *arguments = calls.encode(step, self.sizes)
        return [method, *_renamed(arguments, {**self.names, **(names or {})})]

    @contextlib.contextmanager
    def in_authors_names(self) -> Iterator[None]:
        try:
            yield
        except ScheduleError as error:
            raise ScheduleError(with_names(str(error), self.names)) from None


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, list | tuple):
        return [_renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def fused_parts(program: Program, settings: Settings) -> list[Part]:
    """One for each distinct kernel, named after its first use. Each stage has a name that no other has."""
    parts, taken = dict[str, Part](), set[str]()
    for piece in plain_programs(program, settings):
        for instance in fuse(rewrite(piece, settings), settings)[1]:
            if (key := kernel_key(instance.kernel)) not in parts:
                names = dict(instance.names)
                for stage in instance.kernel.stages:
                    others = {name for own, name in names.items() if own != stage.name}
                    names[stage.name] = fresh_name(names[stage.name], taken | others)
                    taken.add(names[stage.name])
                parts[key] = Part(instance.kernel, names, instance.origins)
    return list(parts.values())


def fresh_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name
