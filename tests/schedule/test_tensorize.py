"""Tensorized schedules other than the default: those of the search, and the ones that are refused."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import EFFORT, compile_scheduled
from support.targets import legalised

from einfuse import ops
from einfuse._api.sources import open_source
from einfuse._backends.registry import backend_for
from einfuse._base.errors import ScheduleError
from einfuse._schedule.keys import sizes_in
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Annotate, Reorder, Split, Tensorize
from einfuse._search.cost_model import CostModel
from einfuse._search.evolution import Evolution
from einfuse._search.task import Task, is_tunable
from einfuse._target.cpu import NAMED

AMX, MMLA = legalised(NAMED["sapphirerapids"]), legalised(NAMED["neoverse-v2"])


def product(rows, depth, columns, dtype=ml_dtypes.bfloat16):
    """A program, its feeds and its exact result. Rows are symbolic if they are odd."""
    rng, total = np.random.default_rng(0), "int32" if dtype is np.int8 else "float32"
    a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((rows, depth), (depth, columns)))
    fed = ops.input("a", ["n" if rows % 2 else rows, depth], a.dtype.name)
    y = ops.einstein(f"y[I, J] +=! a[I, K].cast(`{total}`) * b[K, J].cast(`{total}`)", a=fed, b=b)
    return open_source({"y": y}).load({}, {}), {"a": a}, a.astype(float) @ b.astype(float)


@pytest.mark.parametrize("target", [AMX, MMLA], ids=["amx", "mmla"])
def test_the_search_tensorizes_and_is_right(target):
    tensorized = 0
    for seed in range(2 * EFFORT):
        rng = random.Random(seed)
        shape = rng.randint(20, 90), rng.randint(100, 400), rng.randint(20, 90)
        program, feeds, wanted = product(*shape, rng.choice([ml_dtypes.bfloat16, np.int8]))
        chosen = []

        def schedule(kernel, rng=rng, chosen=chosen, seed=seed):
            if not is_tunable(kernel):
                return []
            task = Task(kernel, target, 2, (dict.fromkeys(sizes_in(kernel), 50),))
            evolution = Evolution(task, CostModel(), rng, analytic=seed % 2 == 0)
            for generation in range(2):
                for candidate in evolution.propose(2):
                    evolution.observe(candidate, 0.5 / (1 + generation), learn=False)
            chosen += candidate.steps
            return candidate.steps

        np.testing.assert_array_equal(compile_scheduled(program, schedule, target)(feeds)["y"], wanted, f"seed {seed}")
        tensorized += any(isinstance(step, Tensorize) for step in chosen)
    assert tensorized >= EFFORT


def by_hand(target, words, rows, columns, marks=(Kind.UNROLL, Kind.VECTOR), reduction_outside=False):
    program, feeds, wanted = product(38, 150, 45)

    def schedule(kernel):
        (name,) = [stage.name for stage in kernel.stages if stage.reducer] or [None]
        if name is None:
            return backend_for(target).schedules(kernel, 2)[0].steps
        outer = ("k0o", "i0o", "i1o") if reduction_outside else ("i0o", "i1o", "k0o")
        return [
            *(Split(name, loop, (length,)) for loop, length in (("i0", rows), ("i1", columns), ("k0", words))),
            Reorder(name, (*outer, "k0i", "i0i", "i1i")),
            *(Annotate(name, loop, mark) for loop, mark in zip(("i0i", "i1i"), marks, strict=True)),
            Tensorize(name, "k0i"),
        ]

    np.testing.assert_array_equal(compile_scheduled(program, schedule, target)(feeds)["y"], wanted)


@pytest.mark.parametrize("reduction_outside", [False, True])
@pytest.mark.parametrize(
    ("target", "tile"),
    [(AMX, (16, 32, 32)), (AMX, (5, 19, 21)), (AMX, (16, 3, 16)), (MMLA, (2, 5, 6)), (MMLA, (2, 4, 8))],
)
def test_any_tile_within_the_unit_is_right(target, tile, reduction_outside):
    by_hand(target, *tile, reduction_outside=reduction_outside)


@pytest.mark.parametrize(
    ("target", "arguments", "reason"),
    [
        (AMX, (17, 16, 16), "at most 16 times"),
        (AMX, (16, 33, 16), "at most 32 rows and columns"),
        (AMX, (16, 16, 16, (Kind.SERIAL, Kind.VECTOR)), "rows must be unrolled"),
        (replace(AMX, units=NAMED["znver4"].units), (16, 16, 16), "has no matrix unit"),
    ],
)
def test_refusals(target, arguments, reason):
    with pytest.raises(ScheduleError, match=reason):
        by_hand(target, *arguments)
