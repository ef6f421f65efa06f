"""Builds a whole model under one tuning after another, as a compile would, but compiling each kernel only once."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from einfuse._base.dtypes import Array
from einfuse._build import pipeline, split
from einfuse._build.kernels import Compiled, Steps, compile_kernel
from einfuse._build.link import link_program
from einfuse._build.passes import rewrite
from einfuse._build.settings import Settings
from einfuse._build.tuning import Question, Tuning
from einfuse._fuse.extract import Instance
from einfuse._host.ir import HostProgram
from einfuse._rewrite.precision import TOPIC
from einfuse._runtime.plan import Plan
from einfuse._search.machine import LocalMachine
from einfuse._tensor.ir import Program

Built = tuple[HostProgram, Array]


@dataclass
class Graph:
    """A model as one set of decisions fuses it. `pieces` has each plain program, and its kernels."""

    pieces: list[tuple[Program, list[Instance]]] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    precisions: list[Question] = field(default_factory=list)  # asked apart, since they change the outputs

    @property
    def instances(self) -> list[Instance]:
        return [instance for _, instances in self.pieces for instance in instances]


class Builder:
    def __init__(self, program: Program, settings: Settings, machine: LocalMachine) -> None:
        self.program, self.settings, self.machine = program, settings, machine
        self.link_seconds, self.precisions = 0.0, dict[str, int]()
        self._compiled: dict[tuple[str, Steps], list[Compiled]] = {}

    def fuse(self, decisions: dict[str, int | None]) -> Graph:
        graph, asked = Graph(), list[Question]()
        settings = replace(self.settings, tuning=Tuning({}, {**self.precisions, **decisions}, asked))
        for piece in split.plain_programs(self.program, settings):
            graph.pieces.append(pipeline.fuse(rewrite(piece, settings), settings))
        for question in asked:
            (graph.precisions if question.topic.startswith(TOPIC) else graph.questions).append(question)
        return graph

    def link(self, graph: Graph, tuning: Tuning | None = None) -> Built:
        """The one origin of each call is the number of its instance in the graph."""
        target, threads = self.settings.target, self.settings.threads
        kernels = list(dict.fromkeys(instance.kernel for instance in graph.instances))
        recorded, _ = (tuning or Tuning()).recorded(kernels, target)
        keys = {kernel: (kernel.text, recorded.get(kernel)) for kernel in kernels}
        new = {key: kernel for kernel, key in keys.items() if key not in self._compiled}
        jobs = [functools.partial(compile_kernel, kernel, target, threads, steps) for (_, steps), kernel in new.items()]
        self._compiled |= zip(new, self.machine.map(jobs), strict=True)
        compiled = {kernel: self._compiled[key] for kernel, key in keys.items()}
        pieces, numbers = iter(graph.pieces), map(str, range(len(graph.instances)))

        def link_next(*_: object) -> tuple[Plan, Array]:
            program, instances = next(pieces)
            numbered: Sequence[Instance] = [replace(instance, origins=(next(numbers),)) for instance in instances]
            return link_program(program, numbered, compiled, target, threads)

        start = time.monotonic()
        built = split.build(self.program, self.settings, link_next)
        self.link_seconds = time.monotonic() - start
        return built
