"""Reads are proved, guarded, checked at run time or refused, and never accepted out of range."""

import itertools
import random

import numpy as np
import pytest

from einfuse._base.dtypes import DType
from einfuse._base.errors import InputError
from einfuse._expr import build
from einfuse._expr.index import Size, as_index, maximum
from einfuse._tensor.bounds import OutOfRangeError, check_reads
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Input, Scatter, compute, make_axes

N, M = Size("n"), Size("m")
n, m = N.index, M.index
HUGE = 10**9


def vector(extent, name="x"):
    return Input(name, [extent], DType.FLOAT32)


def guarded(shape, extent, subscript, condition=lambda *i: build.TRUE):
    return compute("y", shape, lambda i: build.when(condition(*i), vector(extent)[subscript(*i)], 0.0))


def either(a, b):
    return build.apply("or", a, b)


def both(*conditions):
    return build.all_of(conditions)


def holds(guards, sizes):
    return all(guard.nonneg.evaluate(sizes.__getitem__) >= 0 for guard in guards)


PROVED = {
    "plain": guarded([n], n, lambda i: i),
    "reversed": guarded([n], n, lambda i: n - 1 - i),
    "rolled": guarded([n], n, lambda i: (i + 3) % n),
    "flattened": guarded([n * m], m, lambda i: i % m),
    "padded": guarded([n, 3], n, lambda i, k: i + k - 1, lambda i, k: build.within(i + k - 1, n)),
    "concatenated": guarded([n + m], m, lambda i: i - n, lambda i: build.less(n - 1, i)),
    "divided": guarded([n * 4 + 128], n, lambda i: (i - 128) // 4, lambda i: build.nonneg(i - 128)),
    "transposed": guarded([n * 2, 3], n, lambda i, k: (i - k) // 2, lambda i, k: build.nonneg(i - k)),
    "transitive": guarded([n, n], m, lambda i, j: i, lambda i, j: both(build.less(i, j), build.less(j, m))),
    "either": guarded([HUGE], 9, lambda i: i, lambda i: either(build.equal(i, 8), build.less(i, 4))),
    "unequal": guarded([n + 1], n, lambda i: i - 1, lambda i: build.apply("not", build.equal(i, 0))),
    "odd": guarded([n * 2], n * 2 - 1, lambda i: i - 1, lambda i: build.equal(i % 2, 1)),
    "enumerated": guarded([9], 21, lambda i: i * i - i * 8 + 16),
    "empty": guarded([4, 0], 2, lambda i, j: i + 5),
}


@pytest.mark.parametrize("name", PROVED)
def test_valid_reads_need_no_checks(name):
    assert check_reads(PROVED[name]) == (PROVED[name], [])


def test_else_sides_of_a_long_chain_know_what_failed():
    def concat(i):
        body = vector(3)[i[0] - 3 * 99]
        for part in reversed(range(99)):
            body = build.when(build.less(i[0], 3 * part + 3), vector(3)[i[0] - 3 * part], body)
        return body

    stage = compute("y", [300], concat)
    assert check_reads(stage) == (stage, [])
    with pytest.raises(OutOfRangeError, match="index 3 at i0=300"):
        check_reads(compute("y", [301], concat))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (guarded([4], 4, lambda i: i + 1), r"index 4 at i0=3 .* \.when\(\[i0 \+ 1 < 4\], 0\.0\)"),
        (guarded([4], 4, lambda i: as_index(-1)), "index -1 in dimension 0"),
        (guarded([n], n, lambda i: i + 1), r"index n at i0=n - 1 .*\[i0 \+ 1 < x\.val\(0\)\]"),
        (guarded([HUGE], 10**6, lambda i: i, lambda i: build.less(i, 10**6 + 1)), "index 1000000 at i0=1000000"),
        (guarded([HUGE, HUGE], HUGE, lambda i, j: i + j, lambda i, j: build.less(i, j)), "out of range"),
        (guarded([n, 8, 3], 8, lambda b, i, k: i + k - 1, lambda b, i, k: build.nonneg(i + k - 1)), "i1=7, i2=2"),
        (guarded([9], 4, lambda i: i % 5), "index 4 at i0=4"),
        (guarded([9], 4, lambda i: i, lambda i: either(build.equal(i, 6), build.less(i, 4))), "i0=6"),
    ],
)
def test_a_stray_read_is_refused_with_a_witness(stage, message):
    with pytest.raises(OutOfRangeError, match=message):
        check_reads(stage)


@pytest.mark.parametrize(
    ("stage", "valid"),
    [
        (guarded([n], m, lambda i: i), lambda n, m: n <= m),
        (guarded([n, m], 2, lambda i, j: i), lambda n, m: n <= 2 or m == 0),
        (guarded([n], m, lambda i: i // 2 + 1), lambda n, m: n == 0 or (n - 1) // 2 + 1 < m),
        (guarded([n], m, lambda i: i - 2, lambda i: build.nonneg(i - 2)), lambda n, m: n - 2 <= m),
        (guarded([n], m, lambda i: i, lambda i: build.less(i, 3)), lambda n, m: min(n, 3) <= m),
        (guarded([n], m, lambda i: i % m), lambda n, m: n == 0 or m > 0),
    ],
)
def test_guards_admit_exactly_the_valid_sizes(stage, valid):
    checked, guards = check_reads(stage)
    assert checked is stage
    for a, b in itertools.product(range(7), repeat=2):
        assert holds(guards, {N: a, M: b}) == valid(a, b), (a, b)


def test_a_read_guarded_by_data_is_checked_when_it_runs():
    x = vector(3)
    stage, guards = check_reads(compute("y", [3], lambda i: build.when(build.apply("lt", 0, x[i]), x[i[0] - 1], 0.0)))
    assert not guards
    assert evaluate(stage, {x: np.float32([-1, 2, 3])}, {}).tolist() == [0, -1, 2]
    with pytest.raises(InputError, match="index -1"):
        evaluate(stage, {x: np.float32([1, 2, 3])}, {})


def test_a_guard_turns_a_truncating_division_into_a_plain_one():
    stage = guarded([9], 3, lambda i: maximum(i - 3, 0) // 2 - maximum(3 - i, 0) // 2, lambda i: build.nonneg(i - 3))
    (read,) = check_reads(stage)[0].reads
    assert read.indices == ((stage.axes[0].index - 3) // 2,)


def test_the_position_of_a_scatter_is_checked():
    (axis,) = make_axes([4])
    with pytest.raises(OutOfRangeError, match="index 6 at N=3"):
        check_reads(Scatter("x", vector(6), [axis], [axis.index * 2], vector(4, "u")[axis.index]), {axis: "N"})


def random_index(rng):
    """A function of two axes and a size that works on indices and on numbers."""
    a, b, c, d = rng.randint(-1, 2), rng.randint(-1, 1), rng.choice([0, 0, 0, 1, -1]), rng.randint(-2, 4)
    k = rng.randint(2, 4)
    shape = rng.choice([lambda v, j: v] * 3 + [lambda v, j: v // k, lambda v, j: v % k - j, lambda v, j: v * j])
    return lambda i, j, size: shape(i * a + j * b + size * c + d, j)


def random_condition(rng, depth):
    """Two functions of the same arguments: one builds the condition, the other decides it."""
    if depth == 0:
        index = random_index(rng)
        return lambda *at: build.nonneg(index(*at)), lambda *at: index(*at) >= 0
    (a, f), (b, g) = random_condition(rng, depth - 1), random_condition(rng, rng.randrange(depth))
    return rng.choice(
        [
            (lambda *at: both(a(*at), b(*at)), lambda *at: f(*at) and g(*at)),
            (lambda *at: either(a(*at), b(*at)), lambda *at: f(*at) or g(*at)),
            (lambda *at: build.apply("not", a(*at)), lambda *at: not f(*at)),
        ]
    )


def judge(rng, symbolic):
    """Check one random read against brute force, and say what became of it."""
    subscript, (condition, is_live) = random_index(rng), random_condition(rng, rng.randint(0, 2))
    sizes = [(a, b) for a in range(6) for b in (0, 1, 4, 9)] if symbolic else [(rng.randint(1, 6), rng.randint(1, 9))]
    rows, extent = (n, m) if symbolic else map(as_index, sizes[0])
    valid = {
        (a, b): all(0 <= subscript(i, j, a) < b for i in range(a) for j in range(3) if is_live(i, j, a))
        for a, b in sizes
    }
    stage = guarded([rows, 3], extent, lambda *i: subscript(*i, rows), lambda *i: condition(*i, rows))
    try:
        checked, guards = check_reads(stage)
    except OutOfRangeError:
        for a, b in sizes:
            assert not valid[a, b] or not any(is_live(i, j, a) for i in range(a) for j in range(3)), stage
        return "refused"
    looks_up = any(read.indices[0].lookups for read in checked.reads)
    assert symbolic or not (looks_up or guards), stage
    for a, b in sizes:
        admitted = holds(guards, {N: a, M: b})
        assert admitted == valid[a, b] or (looks_up and admitted), (stage, a, b)
    return "checked" if looks_up else "guarded" if guards else "proved"


@pytest.mark.parametrize("symbolic", [False, True])
def test_random_reads_agree_with_brute_force(symbolic):
    rng = random.Random(0)
    outcomes = {judge(rng, symbolic) for _ in range(250)}
    assert outcomes == {"refused", "proved", *(("checked", "guarded") if symbolic else ())}
