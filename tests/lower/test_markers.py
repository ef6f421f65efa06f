"""`wanted` and `skippable` let a CPU leave work out, and change no result that is specified."""

import random

import numpy as np
import pytest
from support import EFFORT, compile_scheduled
from support.random_schedules import RandomSchedules

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply
from einfuse._expr.index import Size
from einfuse._schedule.steps import ComputeAt, Reorder, Split
from einfuse._tensor.ir import Input, Output, Program, Reducer, compute, reduce

RNG = np.random.default_rng(0)


def program_of(y, *inputs):
    return Program(inputs, (Output("y", y.shape, y),))


def whole_numbers(*shape):
    return RNG.integers(-3, 4, shape).astype(np.float32)


def redone_rows(rows):
    """A product, for the groups of four rows that are flagged. Reading `places` fails the run if it is out of range."""
    x, w = Input("x", [rows, 9], DType.FLOAT32), Input("w", [9, 21], DType.FLOAT32)
    flags, places = Input("flags", [10], DType.BOOL), Input("places", [rows], DType.INT64)

    def term(i, k):
        element = x[build.lookup(places[i[0]], x.shape[0]), k[0]]
        return build.wanted(flags[i[0] // 4 % 10], apply("mul", element, w[k[0], i[1]]))

    direct = reduce("direct", [rows, 21], [9], Reducer.SUM, term)
    y = compute("y", direct.shape, lambda i: build.select(flags[i[0] // 4 % 10], direct[i], -1))
    return program_of(y, x, w, flags, places)


def check_rows(run, unwanted_place):
    x, w, flags = whole_numbers(37, 9), whole_numbers(9, 21), np.arange(10) % 4 == 1
    chosen = flags[np.arange(37) // 4]
    y = run({"x": x, "w": w, "flags": flags, "places": np.where(chosen, np.arange(37), unwanted_place)})["y"]
    np.testing.assert_array_equal(y, np.where(chosen[:, None], x @ w, -1))


def test_a_tile_that_is_not_wanted_is_not_computed():
    def schedule(kernel):
        for stage in kernel.stages:
            if stage.reducer:
                yield from (Split(stage.name, "i0", 2), Split(stage.name, "i1", 8))

    check_rows(compile_scheduled(redone_rows(37), schedule, rewrite=False), unwanted_place=1000)


@pytest.mark.parametrize("seed", range(12 * EFFORT))
def test_wanted_under_any_schedule(seed):
    program = redone_rows(Size("n").index if seed % 2 else 37)
    check_rows(compile_scheduled(program, RandomSchedules(random.Random(seed)), rewrite=False), unwanted_place=0)


def banded(length, is_masked):
    """Each row sums the blocks of 4 that meet the 6 elements up to its own."""
    x = Input("x", [length, length], DType.FLOAT32)
    doubled = compute("doubled", x.shape, lambda i: apply("add", x[i], x[i]))

    def term(i, k):
        first = k[0] // 4 * 4
        meets = apply("and", build.nonneg(i[0] - first), build.less(i[0] - 6, first + 3))
        return build.skippable(meets, build.select(meets, doubled[i + k], 0) if is_masked else doubled[i + k])

    return program_of(reduce("y", [length], [length], Reducer.SUM, term), x)


def check_band(run, length):
    x, (row, column) = whole_numbers(length, length), np.indices((length, length))
    meets = (column // 4 * 4 <= row) & (row - 6 < column // 4 * 4 + 3)
    np.testing.assert_array_equal(run({"x": x})["y"], (2 * x * meets).sum(1))


def test_skippable_terms_are_left_out_with_their_producer():
    def schedule(kernel):
        *producers, last = (stage.name for stage in kernel.stages)
        steps = [Split(last, "k0", 8), Reorder(last, ("i0", "k0o", "k0i"))]
        return steps + [ComputeAt(name, last, "i0") for name in producers]

    run = compile_scheduled(banded(Size("n").index, is_masked=False), schedule, rewrite=False)
    for length in (0, 1, 7, 50):
        check_band(run, length)


@pytest.mark.parametrize("seed", range(24 * EFFORT))
def test_skippable_under_any_schedule(seed):
    program = banded(Size("n").index if seed % 2 else 37, is_masked=True)
    check_band(compile_scheduled(program, RandomSchedules(random.Random(seed)), rewrite=False), 37)
