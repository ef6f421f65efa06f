"""Picks each contraction's precision for the most speed within an error budget.

Contractions are narrowed in order of the time that they save, many at once while that holds and fewer when it does not.
The choice is then checked on samples that had no part in it, and cut back until it holds on those too.
"""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.precision import Precision, error_between
from einfuse._build.tuning import Question
from einfuse._host.executable import executable_for
from einfuse._search.builds import Builder, Built, Graph
from einfuse._search.machine import Machines
from einfuse._search.race import Feeds, Times, race

Choice = dict[str, int]  # by the key of each question

# Of the tolerance, on the samples that choose and on those that check: fresh inputs have errors of their own.
_SHARE_WHEN_CHOOSING, _SHARE_WHEN_CHECKING = 0.6, 0.8
_FEWEST_CHOOSING, _FEWEST_CHECKING = 2, 4
_SECONDS_A_RACE = 0.3


@dataclass(frozen=True)
class Spent:
    """`error` is that on the `samples` that checked the choice. `speedup` is over the highest precision."""

    choice: Choice
    error: float
    samples: int
    speedup: float


def spend(
    tolerance: float,
    given: Sequence[Feeds],
    builder: Builder,
    questions: Sequence[Question],
    machines: Machines,
    deadline: float,
    say: Callable[[str], None],
) -> Spent:
    """No choice is tried after the `deadline`, by `time.monotonic`, but the first and those that the check needs."""
    choosing, checking = _shifted(given[::2], _FEWEST_CHOOSING, 0), _shifted(given[1::2], _FEWEST_CHECKING, 1, given)
    exact = dict.fromkeys((question.key for question in questions), int(Precision.HIGHEST))

    @functools.lru_cache(2)  # a build holds all the weights
    def build(choice: frozenset[tuple[str, int]]) -> tuple[Graph, Built]:
        graph = builder.fuse({**exact, **dict(choice)})
        return graph, builder.link(graph)

    def outputs(built: Built, samples: Sequence[Feeds]) -> list[list[Array]]:
        return machines.alone(functools.partial(_outputs, built, samples))

    def error(choice: Choice, samples: Sequence[Feeds], wanted: Sequence[Sequence[Array]]) -> float:
        return max(map(error_between, outputs(build(frozenset(choice.items()))[1], samples), wanted))

    def raced(choice: Choice) -> tuple[Graph, list[Times]]:
        graph, built = build(frozenset(choice.items()))
        return graph, machines.alone(functools.partial(race, [highest, built], choosing[:1], _SECONDS_A_RACE))

    plain, highest = build(frozenset())
    wanted, history, is_first = outputs(highest, choosing), [Choice()], True
    for level in (Precision.HIGH, Precision.MEDIUM):
        say(f"trying {level} precision")
        if not (keys := {x.key: int(level) for x in questions if level in x.options}):
            continue
        graph, (before, after) = raced(keys)
        saved = {
            key: _spent_on(key, questions, plain, before) - _spent_on(key, questions, graph, after) for key in keys
        }
        waiting = [sorted((key for key in keys if saved[key] > 0), key=lambda key: -saved[key])]
        while waiting and (is_first or time.monotonic() < deadline):
            group, is_first = waiting.pop(0), False
            choice = history[-1] | dict.fromkeys(group, int(level))
            if error(choice, choosing, wanted) <= _SHARE_WHEN_CHOOSING * tolerance:
                history.append(choice)
            elif len(group) > 1:
                waiting += [group[: len(group) // 2], group[len(group) // 2 :]]
    say("checking the precisions on other samples")
    wanted = outputs(highest, checking)
    for choice in filter(None, reversed(history)):
        if (found := error(choice, checking, wanted)) <= _SHARE_WHEN_CHECKING * tolerance:
            before, after = raced(choice)[1]
            if (speedup := before.ratio_to(after)) > 1:
                return Spent(exact | choice, found, len(checking), speedup)
    return Spent(exact, 0, len(checking), 1)


def _outputs(built: Built, samples: Sequence[Feeds]) -> list[list[Array]]:
    model = executable_for(*built)
    return [model.run(feeds) for feeds in samples]


def _spent_on(key: str, questions: Sequence[Question], graph: Graph, times: Times) -> float:
    """In the kernels that came from the same nodes as the contractions of this key."""
    nodes = {node for question in questions if question.key == key for origins in question.origins for node in origins}
    own = [number for number, instance in enumerate(graph.instances) if not nodes.isdisjoint(instance.origins)]
    return float(times.spent_in(own).sum())


def _shifted(samples: Sequence[Feeds], fewest: int, seed: int, models: Sequence[Feeds] = ()) -> list[Feeds]:
    """Too few samples are made up with copies that are rolled along every axis, which keeps their statistics."""
    rng, made, models = np.random.default_rng(seed), list(samples), models or samples

    def rolled(feed: Array) -> Array:
        shifts = [int(rng.integers(max(extent, 1))) for extent in feed.shape]
        return np.roll(feed, shifts, tuple(range(feed.ndim))) if feed.ndim else feed

    while len(made) < fewest:
        made.append(list(map(rolled, models[len(made) % len(models)])))
    return made
