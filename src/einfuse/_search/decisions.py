"""Searches the decisions about the graph: the algorithm for a sum, and which stages share a kernel.

One build takes another option at every decision of a topic. Its kernels differ from the default's in separate places,
and a race of the two models says at which of those it is faster.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from einfuse._build.tuning import Question
from einfuse._search.builds import Graph
from einfuse._search.race import Times

_WORTHWHILE = 0.95


@dataclass
class Change:
    """Decisions that turn the instances `before`, of the default graph, into `after`."""

    origins: set[str]
    before: set[int] = field(default_factory=set)
    after: set[int] = field(default_factory=set)
    decisions: dict[str, int] = field(default_factory=dict)
    saving: float = 0


def alternatives(questions: Sequence[Question]) -> Iterator[dict[str, int | None]]:
    """The second-best option of every decision of one topic, then of the next topic; then the third-best."""
    for rank in range(max((len(question.options) for question in questions), default=1) - 1):
        for topic in dict.fromkeys(question.topic for question in questions):
            others = {x.key: [n for n in x.options if n != x.default] for x in questions if x.topic == topic}
            if chosen := {key: options[rank] for key, options in others.items() if rank < len(options)}:
                yield {**chosen}


def changes_between(default: Graph, other: Graph, decisions: dict[str, int | None]) -> list[Change]:
    """Places that share a source node, or a decision, are one change."""
    old, new = ([(x.origins, x.kernel.text) for x in graph.instances] for graph in (default, other))
    same = set(old) & set(new)
    places = [Change(set(entry[0]), before={number}) for number, entry in enumerate(old) if entry not in same]
    places += [Change(set(entry[0]), after={number}) for number, entry in enumerate(new) if entry not in same]
    places = _joined(places)
    for question in default.questions:
        for place in places if (value := decisions.get(question.key)) is not None else ():
            if value is not None and all(not place.origins.isdisjoint(origins) for origins in question.origins):
                place.decisions[question.key] = value
    return [change for change in _joined(places) if change.decisions]


def _joined(changes: Sequence[Change]) -> list[Change]:
    joined: list[Change] = []
    for change in changes:
        for other in [x for x in joined if x.origins & change.origins or x.decisions.keys() & change.decisions.keys()]:
            joined.remove(other)
            change.origins |= other.origins
            change.before |= other.before
            change.after |= other.after
            change.decisions |= other.decisions
        joined.append(change)
    return joined


def gainful(changes: Sequence[Change], default: Times, other: Times) -> Iterator[Change]:
    """Those that are clearly faster at every size."""
    for change in changes if other.is_right else ():
        before, after = default.spent_in(change.before), other.spent_in(change.after)
        if np.all(after < _WORTHWHILE * before):
            change.saving = float(np.sum(before - after))
            yield change


def best_decisions(changes: Sequence[Change]) -> dict[str, int | None]:
    """Of changes that overlap, the one that saves most."""
    decisions, taken = dict[str, int | None](), set[int]()
    for change in sorted(changes, key=lambda change: -change.saving):
        if taken.isdisjoint(change.before) and decisions.keys().isdisjoint(change.decisions):
            decisions |= change.decisions
            taken |= change.before
    return decisions
