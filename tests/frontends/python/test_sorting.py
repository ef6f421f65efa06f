"""Long sorts, which go through the bitonic network, against NumPy."""

import numpy as np
import pytest

import einfuse
from einfuse import ops


def sample(dtype, shape):
    """With ties, both ends of the type, and for floats both zeros and NaN."""
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "f":
        pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, np.nextafter(dtype.type(1), dtype.type(2))]
        spread = rng.standard_normal(shape).astype(dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool, spread = [low, high, 0, 1], rng.integers(low, high, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array(pool, dtype), shape), spread)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "int64", "uint64"])
def test_one_module_sorts_rows_of_every_length(dtype):
    x = ops.input("x", ["m", "n"], dtype)
    module = einfuse.compile([np.sort(x), np.argsort(x)])
    for shape in [(2, 0), (0, 5), (1, 1), (3, 17), (2, 256), (1, 257), (2, 4096), (1, 9001)]:
        values, places = module(data := sample(dtype, shape))
        np.testing.assert_array_equal(values, np.sort(data))
        np.testing.assert_array_equal(places, np.argsort(data, kind="stable"))


@pytest.mark.parametrize(("shape", "axis"), [((37, 600), 1), ((3, 300, 11), 1), ((2000, 64), 1), ((700, 3), None)])
def test_many_rows_are_sorted_side_by_side_and_a_stable_sort_keeps_its_zeros_in_order(shape, axis):
    def both(x):
        return np.sort(x, axis), np.sort(x, axis, kind="stable")

    (values, stable), expected = einfuse.jit(both)(data := sample("float32", shape)), both(data)[1]
    np.testing.assert_array_equal(values, expected)
    assert stable.tobytes() == expected.tobytes()


def test_the_least_of_many_wide_keys_break_their_ties_by_place():
    data = np.random.default_rng(0).integers(0, 50, 40_000) << 31
    np.testing.assert_array_equal(
        einfuse.jit(lambda x: np.argsort(x)[:1000])(data), np.argsort(data, kind="stable")[:1000]
    )
