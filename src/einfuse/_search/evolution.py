"""The search for one kernel: which schedules to measure next, given those measured so far."""

import contextlib
import random
from collections.abc import Callable, Iterable, Sequence

from einfuse._base.errors import ScheduleError
from einfuse._schedule.steps import Step
from einfuse._search.candidates import Candidate
from einfuse._search.cost_model import CostModel
from einfuse._search.cpu_rules import CpuRules
from einfuse._search.features import CODE_SIZE, outline
from einfuse._search.gpu_rules import GpuRules
from einfuse._search.task import Task
from einfuse._target.gpu import Gpu

_PARENTS = 6
_EARLY_TRIALS = 24  # after which the share of fresh stock has fallen from a half to a quarter
_GENERATIONS = 2
_DRAWS_A_TRIAL = 4  # in each generation
_SHARE_BY_CHANCE = 0.1
_MOST_CODE = 11.3  # the logarithm of the instructions beyond which a build takes seconds
_SHARE_OF_LOOKALIKES = 0.15


class Evolution:
    """With `analytic`, the default schedule counts as measured, and its author is asked for others like it."""

    def __init__(self, task: Task, model: CostModel, rng: random.Random, analytic: bool = True) -> None:
        self.task, self.model, self.rng, self.analytic = task, model, rng, analytic
        self._rules = GpuRules(task, task.target) if isinstance(task.target, Gpu) else CpuRules(task)
        self.space = self._rules.space
        self.measured: list[tuple[float, Candidate]] = []
        self._tried: set[object] = set()
        self._avoided: set[tuple[float, ...]] = set()
        self._outlines: set[tuple[int, ...]] = set()
        self._seeds: list[Candidate] = []
        self._most_code = _MOST_CODE
        if analytic:
            default = self.space.candidate(self._rules.default())
            self._most_code = max(_MOST_CODE, default.features[CODE_SIZE] + 0.7)
            self.observe(default, 1)

    def seed(self, steps: Sequence[Step]) -> None:
        """Have these steps measured first, if they are legal and new."""
        self._seeds += self._made([lambda: steps])

    def avoid(self, described: Iterable[Sequence[float]]) -> None:
        """Leave out the schedules with these features, which an earlier search has tried."""
        self._avoided.update(map(tuple, described))

    def observe(self, candidate: Candidate, ratio: float, learn: bool = True) -> None:
        self._tried.add(candidate.identity)
        self._outlines.add(outline(candidate.features))
        self.measured = sorted([*self.measured, (ratio, candidate)], key=lambda pair: pair[0])[: 2 * _PARENTS]
        if learn:
            self.model.add(self.task.key, candidate.features, ratio)

    def propose(self, count: int) -> list[Candidate]:
        """Seeds; then fresh stock, less of it as time goes on; then offspring of the fastest."""
        parents = [candidate for ratio, candidate in self.measured[:_PARENTS] if ratio < float("inf")]
        chosen, self._seeds = self._seeds[:count], self._seeds[count:]
        fresh = count if not parents else -(-count * _EARLY_TRIALS // (2 * _EARLY_TRIALS + 2 * len(self._tried)))
        stock = self.sample(fresh * (1 if self.analytic else 3 * _DRAWS_A_TRIAL)) + self._variations(2 * fresh)
        stock += self._evolved(self._ranked(stock)[:_PARENTS], fresh * _DRAWS_A_TRIAL, 1)
        chosen += self._best(stock, fresh, chosen)
        offspring = self._evolved(parents, (count - len(chosen)) * _DRAWS_A_TRIAL, _GENERATIONS)
        return (chosen + self._best(offspring + stock, count - len(chosen), chosen))[:count]

    def descend(self, count: int) -> list[Candidate]:
        """The most promising neighbours of the fastest."""
        neighbours = self._evolved([candidate for _, candidate in self.measured[:1]], 2 * count * _DRAWS_A_TRIAL, 1)
        return self._best(neighbours, count, []) or self.propose(count)

    def sample(self, count: int) -> list[Candidate]:
        """Up to so many random completions of sketches."""
        return self._made([lambda: self._rules.draw(self.rng)] * count)

    def _variations(self, count: int) -> list[Candidate]:
        return self._made([lambda: self._rules.vary(self.rng)] * count) if self.analytic else []

    def _evolved(self, parents: Sequence[Candidate], draws: int, generations: int) -> list[Candidate]:
        def child() -> Sequence[Step] | None:
            return self._rules.mutate(parents[min(self.rng.randrange(len(parents)) for _ in range(2))], self.rng)

        found: list[Candidate] = []
        for _ in range(generations if parents else 0):
            found += self._made([child] * draws)
            parents = [*parents[:1], *self._ranked(found)[:_PARENTS]]
        return found

    def _made(self, makers: Iterable[Callable[[], Sequence[Step] | None]]) -> list[Candidate]:
        made = []
        for make in makers:
            with contextlib.suppress(ScheduleError):
                if (steps := make()) is not None:
                    made.append(self.space.candidate(steps))
        new = [x for x in made if x.identity not in self._tried and tuple(x.features) not in self._avoided]
        return [x for x in new if x.features[CODE_SIZE] <= self._most_code]

    def _ranked(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        distinct = list({candidate.identity: candidate for candidate in candidates}.values())
        if not distinct:
            return []
        return [
            distinct[place] for place in (-self.model.scores([x.features for x in distinct])).argsort(kind="stable")
        ]

    def _best(self, candidates: Sequence[Candidate], count: int, taken: Sequence[Candidate]) -> list[Candidate]:
        """The model favours what is like the fastest so far, which teaches nothing; most of those go last.

        A few are drawn from the better half by chance, so that it meets what it is wrong about.
        """
        known = {candidate.identity for candidate in taken}
        outlines = self._outlines | {outline(candidate.features) for candidate in taken}
        novel, alike = list[Candidate](), list[Candidate]()
        for candidate in self._ranked([candidate for candidate in candidates if candidate.identity not in known]):
            is_new = outline(candidate.features) not in outlines or self.rng.random() < _SHARE_OF_LOOKALIKES
            (novel if is_new else alike).append(candidate)
            outlines.add(outline(candidate.features))
        chance = _SHARE_BY_CHANCE if self.model.is_trained else 4 * _SHARE_BY_CHANCE
        picks = [
            novel.pop(self.rng.randrange(1 + len(novel) // 2) if self.rng.random() < chance else 0)
            for _ in range(min(count, len(novel)))
        ]
        return (picks + alike)[:count]
