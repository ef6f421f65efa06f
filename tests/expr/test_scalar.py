"""The constructors of scalar expressions simplify without changing values, as judged by plain Python."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import Axis, Size, as_index
from einfuse._expr.scalar import IndexValue, NonNeg
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Stage, compute

SIZE = Size("n")
ROW, COLUMN = Axis("i", SIZE.index), Axis("j", as_index(5))
DATA = Constant("x", np.array([-128, -3, 0, 2, 2**31 - 1], np.int64))
LEAVES = {
    "i": build.index_value(ROW.index),
    "j": build.index_value(COLUMN.index),
    "n": build.index_value(SIZE.index),
    "x": DATA[COLUMN.index],
}
NUMBERS = [-7, -1, 0, 1, 1, 2, 3, 4, 100, 2**31, 2**62, -(2**63), 2**63 - 1]
INTEGERS = [DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.UINT32, DType.UINT64]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


UNARY = {"neg": operator.neg, "abs": abs}
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "div": truncated,
    "rem": lambda a, b: a - truncated(a, b) * b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
}
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
LOGIC = {"and": operator.and_, "or": operator.or_, "not": operator.not_}


def wrap(number, dtype):
    return (number - dtype.lowest) % 2**dtype.bits + dtype.lowest


def random_integer(rng, depth):
    """An int64 expression, and the function from a point to its value."""
    if depth == 0:
        leaf = rng.choice([*"iijjnx", rng.choice(NUMBERS), rng.choice(NUMBERS), rng.randint(-3, 5)])
        return LEAVES.get(leaf) or build.const(leaf, DType.INT64), lambda point: point.get(leaf, leaf)
    name = rng.choice([*UNARY, *BINARY, "cast", "choice"])
    (a, f), (b, g) = random_integer(rng, depth - 1), random_integer(rng, rng.randrange(depth))
    if name == "cast":
        first, second = rng.choices(INTEGERS, k=2)
        narrowed = build.cast(build.cast(build.cast(a, first), second), DType.INT64)
        return narrowed, lambda point: wrap(wrap(wrap(f(point), first), second), DType.INT64)
    if name == "choice":
        condition, holds = random_condition(rng, depth - 1)
        return rng.choice([build.select, build.when])(condition, a, b), lambda p: f(p) if holds(p) else g(p)
    if name in UNARY:
        return build.apply(name, a), lambda point: wrap(UNARY[name](f(point)), DType.INT64)
    return build.apply(name, a, b), lambda point: wrap(BINARY[name](f(point), g(point)), DType.INT64)


def random_condition(rng, depth):
    name = rng.choice([*COMPARISONS, *(LOGIC if depth else ())])
    operand = random_condition if name in LOGIC else random_integer
    parts = [operand(rng, max(depth - 1, 0)) for _ in range(1 if name == "not" else 2)]
    meaning = (COMPARISONS | LOGIC)[name]
    return build.apply(name, *(expr for expr, _ in parts)), lambda point: meaning(*(f(point) for _, f in parts))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", [random_integer, random_condition])
def test_random_integer_expressions_keep_their_values(make, seed):
    rng = random.Random(seed)
    for _ in range(120):
        expr, meaning = make(rng, rng.randint(1, 4))
        for n in (1, 4):
            points = [[{"i": i, "j": j, "n": n, "x": int(DATA.array[j])} for j in range(5)] for i in range(n)]
            got = evaluate(Stage("y", [ROW, COLUMN], expr), {}, {SIZE: n})
            assert got.tolist() == [list(map(meaning, row)) for row in points], expr


def test_arithmetic_on_indices_stays_an_index():
    i, n = LEAVES["i"], LEAVES["n"]
    flat = build.apply("add", build.apply("mul", i, 5), LEAVES["j"])
    assert build.apply("div", flat, 5) is i
    assert build.apply("lt", i, n) is build.TRUE
    assert isinstance(build.apply("lt", i, 3), NonNeg)
    assert isinstance(build.apply("mod", flat, n), IndexValue)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 1e-3, math.inf, -math.inf, math.nan]


def assert_same_floats(got, want, rtol=0.0):
    np.testing.assert_allclose(got, want, rtol=rtol)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_rules_keep_nan_infinities_and_the_sign_of_zero(dtype):
    x = Constant("x", np.array(SPECIAL, dtype))
    meanings = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.float_power}
    for name, number, order in itertools.product(meanings, [0.0, -0.0, 1, -1, 0.5, -0.5, 2, 3, -3, 4], [1, -1]):
        axis = Axis("i", x.shape[0])
        stage = Stage("y", [axis], build.apply(name, *(x[axis.index], number)[::order]))
        with np.errstate(all="ignore"):
            # An array of exponents keeps NumPy from taking its own short cut to a square root.
            want = meanings[name](*(x.array, np.full_like(x.array, number))[::order]).astype(dtype)
        assert_same_floats(evaluate(stage, {}, {}), want, 4 * np.finfo(dtype).eps if name == "pow" else 0)


@pytest.mark.parametrize("source", list(DType))
def test_chains_of_casts_keep_their_values(source):
    numbers = [0, 0.5, 1, 1.0004883, 100.7, 127] if source.is_float else [0, 1, -1, 127, 2049, 2**24 + 1, -(2**40) - 1]
    x = Constant("x", np.array(numbers).astype(source.numpy))
    for middle, last in itertools.product(DType, repeat=2):
        if middle.is_float and last.is_integer and source.is_integer:
            continue  # out of range, and so unspecified
        stage = compute("y", x.shape, lambda i, a=middle, b=last: build.cast(build.cast(x[i], a), b))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(evaluate(stage, {}, {}), x.array.astype(middle.numpy).astype(last.numpy))


def test_constants_are_told_apart_by_their_bits():
    assert build.const(0.0, DType.FLOAT32) is not build.const(-0.0, DType.FLOAT32)
    assert build.const(math.nan, DType.FLOAT32) is build.const(math.nan, DType.FLOAT32)
    assert build.const(1, DType.INT8) is not build.TRUE


def test_types_are_checked():
    with pytest.raises(ProgramError, match="one type"):
        build.apply("add", LEAVES["x"], build.const(1, DType.INT32))
    with pytest.raises(ProgramError, match="not defined"):
        build.apply("exp", LEAVES["x"])
    with pytest.raises(ProgramError, match="must be bool"):
        build.select(LEAVES["x"], LEAVES["i"], 0)
