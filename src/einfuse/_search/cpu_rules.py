"""Where the search gets schedules for a CPU."""

import random
from collections.abc import Sequence
from dataclasses import replace

from einfuse._backends.cpu.schedule.choose import default_schedules
from einfuse._schedule.steps import Step
from einfuse._search.candidates import Candidate, Space
from einfuse._search.mutations import mutate
from einfuse._search.sketches import draw_sketch
from einfuse._search.task import Task


class CpuRules:
    def __init__(self, task: Task) -> None:
        self.task, self.space = task, Space(task)

    def default(self) -> Sequence[Step]:
        return default_schedules(self.task.kernel, self.task.cpu, self.task.threads)[0].steps

    def draw(self, rng: random.Random) -> Sequence[Step] | None:
        return draw_sketch(self.task, rng)

    def mutate(self, parent: Candidate, rng: random.Random) -> Sequence[Step] | None:
        return mutate(self.space, parent, rng)

    def vary(self, rng: random.Random) -> Sequence[Step]:
        """What the analytic model would choose for somewhat different hardware, or without its matrix units."""
        cpu, pick = self.task.cpu, rng.choice
        target = replace(
            cpu,
            l1_bytes=cpu.l1_bytes * pick([1, 2, 2, 4, 8]) // 2,
            l2_bytes=cpu.l2_bytes * pick([1, 2, 3, 4, 4, 6, 8, 16]) // 4,
            registers=cpu.registers * pick([6, 7, 8, 8, 8, 9, 10]) // 8,
            l2_rate=cpu.l2_rate * pick([1, 2, 2, 4]) // 2,
            units=cpu.units if rng.random() < 0.7 else tuple(unit for unit in cpu.units if unit.rows == 1),
        )
        return default_schedules(self.task.kernel, target, self.task.threads * pick([1, 1, 2, 4]))[0].steps
