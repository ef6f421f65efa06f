"""The index algebra, judged by plain Python integers."""

import gc
import itertools
import math
import operator
import pickle
import random
import weakref

import pytest

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import (
    ZERO,
    Axis,
    Index,
    Size,
    as_index,
    ceil_div,
    is_nonneg,
    is_within,
    maximum,
    minimum,
    recombine,
)
from einfuse._tensor.ir import Input

n, m = Size("n").index, Size("m").index
EXTENTS = {"a": 1, "b": 4, "c": 7, "i": "n", "j": "m", "f": ("*", "n", "m"), "t": ("min", 3, ("-", "n", 1))}
RING = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
ON_NUMBERS, ON_INDICES = RING | {"min": min, "max": max}, RING | {"min": minimum, "max": maximum}
DIVISORS = [1, 2, 2, 3, 4, 4, 6, 8, 12, "n", "m", ("*", "n", "m"), ("*", 2, "m"), ("+", "n", 1), ("+", "b", 1)]


def random_tree(rng, names, depth):
    """A number, a name, or `(operator, left, right)`."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([*names, *names, "n", "m", rng.randint(-5, 9)])
    left, kind = (
        random_tree(rng, names, depth - 1),
        rng.choice(["+", "-", "*", "//", "%", "min", "max", "flat", "split"]),
    )
    divisor = rng.choice(DIVISORS)
    if kind == "flat":
        return ("+", ("*", left, divisor), rng.choice(names))
    if kind == "split":
        return ("+", ("*", ("//", left, divisor), rng.choice([divisor, 4])), ("%", left, divisor))
    if kind in ("//", "%"):
        return (kind, left, divisor)
    return (kind, left, random_tree(rng, names, 0 if kind == "*" else depth - 1))


def to_index(tree) -> Index:
    if isinstance(tree, tuple):
        return ON_INDICES[tree[0]](to_index(tree[1]), to_index(tree[2]))
    if isinstance(tree, int):
        return as_index(tree)
    return (Axis(tree, to_index(EXTENTS[tree])) if tree in EXTENTS else Size(tree)).index


def to_number(tree, point) -> int:
    if isinstance(tree, tuple):
        return ON_NUMBERS[tree[0]](to_number(tree[1], point), to_number(tree[2], point))
    return point.get(tree, tree)


def points(rng, names):
    for sizes in itertools.product([0, 1, 2, 5], [0, 1, 3, 4]):
        point = dict(zip("nm", sizes, strict=True))
        extents = {name: to_number(EXTENTS[name], point) for name in [*names, "b"]}
        if min(extents.values()) > 0:
            for pick in (lambda e: 0, lambda e: e - 1, rng.randrange, lambda e: rng.choice([0, e - 1])):
                yield point | {name: pick(extent) for name, extent in extents.items()}


def at(index, point):
    return index.evaluate(lambda var: point[var.name])


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        names = rng.sample(sorted(EXTENTS), 2)
        tree = random_tree(rng, names, rng.randint(1, 4))
        index = to_index(tree)
        merged, values = recombine(index), []
        for point in points(rng, names):
            assert index.lo <= at(index, point) <= index.hi, (tree, point)
            try:
                values.append(to_number(tree, point))
            except ZeroDivisionError:
                continue
            assert at(index, point) == at(merged, point) == values[-1], (tree, index, point)
        # The tightest claims that are false.
        assert not is_nonneg(index - min(values) - 1), (tree, index)
        assert not is_nonneg(max(values) - 1 - index), (tree, index)


@pytest.mark.parametrize("seed", range(2))
def test_a_proved_order_holds_everywhere(seed):
    rng, proved = random.Random(seed), 0
    for _ in range(400):
        names = rng.sample(sorted(EXTENTS), 2)
        gap = ("-", random_tree(rng, names, rng.randint(0, 2)), random_tree(rng, names, rng.randint(1, 2)))
        if is_nonneg(index := to_index(gap)):
            proved += index.lo < 0
            for point in points(rng, names):
                try:
                    assert to_number(gap, point) >= 0, (gap, point)
                except ZeroDivisionError:
                    assert 0 in (point["n"], point["m"])
    assert proved >= 3


def test_substitution_keeps_values():
    rng = random.Random(0)
    replacement = ("+", ("*", "i", "m"), "j")
    for _ in range(150):
        tree = random_tree(rng, ["f", "c"], 3)
        index = to_index(tree).substitute({to_index("f").atom: to_index(replacement)})
        for point in points(rng, ["i", "j", "c"]):
            assert at(index, point) == to_number(tree, point | {"f": to_number(replacement, point)}), (tree, point)


def test_splitting_and_flattening_cancel():
    i, j, f, b, c = map(to_index, "ijfbc")
    assert (i * m + j) // m is i
    assert (i * m + j) % m is j
    assert recombine(f // m * m + f % m) is f
    assert recombine(f // 12 * 12 + f // 4 % 3 * 4 + f % 4) is f
    assert recombine(f // 12 * 12 + f % 12 // 4 * 4 + f % 4) is f
    assert (c * 4 + b) // 8 is c // 2
    assert f // 2 // 3 is f // 6
    assert f % 12 % 4 is f % 4
    assert n * m * 384 // (n * m * 32) is as_index(12)
    assert f // (n * m) is ZERO


def test_common_accesses_are_proved_in_range():
    i, j, f, b = map(to_index, "ijfb")
    tile = Axis("tile", ceil_div(n, 4)).index
    window = Axis("window", (n - 4) // 2 + 1).index
    assert is_within(i * m + j, n * m)
    assert is_within(f // m, n)
    assert is_within(f % m, m)
    assert is_within(n - 1 - i, n)
    assert is_within(tile * 4, n)
    assert is_within(tile * 4 + Axis("tail", minimum(4, n - tile * 4)).index, n)
    assert is_within(window * 2 + b, n)
    assert is_within(i // 4, ceil_div(n, 4))
    assert not is_within(tile * 4 + b, n)
    assert not is_within(j, n)


def test_an_empty_divisor_does_not_trap():
    assert at(as_index(7) // n + as_index(7) % n, {"n": 0}) == 7


def test_form_does_not_depend_on_order():
    parts = [to_index("i"), m * 3, to_index("f") // m, minimum(n, m), as_index(2)]
    assert len({sum(order, ZERO) for order in itertools.permutations(parts)}) == 1
    assert len({math.prod(order) for order in itertools.permutations(parts)}) == 1


def test_pickling_gives_the_interned_node():
    for index in (n, to_index("f") // m * 3 + maximum(n, 2)):
        assert pickle.loads(pickle.dumps(index)) is index


def test_a_lookup_does_not_keep_its_tensor_alive():
    tensor = Input("positions", [1], DType.INT64)
    assert build.lookup(tensor[0], n).lookups
    watcher = weakref.ref(tensor)
    del tensor
    for _ in range(3):
        gc.collect()
    assert watcher() is None
