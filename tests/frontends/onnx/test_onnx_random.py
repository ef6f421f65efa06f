"""The random operators: their distributions, and when their numbers repeat."""

import math
import random

import numpy as np
import pytest
from support import onnx_model

import einfuse
from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._ops.random import threefry

COUNT = 100_000


def distance(samples, distribution):
    """Kolmogorov's statistic, scaled so that it passes 2.2 once in 8,000 times."""
    ranks = (np.arange(samples.size) + 0.5) / samples.size
    return np.abs(distribution(np.sort(samples, None).astype(float)) - ranks).max() * math.sqrt(samples.size)


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [(0, 0, (0x6B200159, 0x99BA4EFE)), (0x03707344_13198A2E, 0x85A308D3_243F6A88, (0xC4923A9C, 0x483DF7A0))],
)
def test_the_generator_gives_its_authors_answers(key, counter, words):
    assert tuple(word.value for word in threefry(*(build.const(x, DType.UINT64) for x in (key, counter)))) == words


@pytest.mark.parametrize("dtype", [1, 11])
def test_uniform_and_normal_numbers(dtype):
    text = f"""(float[n,m] x) => (float[] u, float[] g) {{
        u = RandomUniform<shape=[{COUNT}], low=-1.0, high=3.0, dtype={dtype}, seed=1.0>()
        g = RandomNormalLike<mean=2.0, scale=0.5, dtype={dtype}, seed=2.0>(x) }}"""
    module, x = einfuse.compile(onnx_model(text)), np.empty((COUNT // 50, 50), np.float32)
    (u, g), (later, _) = module(x), module(x)
    assert distance(u, lambda u: (u + 1) / 4) < 2.2
    assert distance(g, np.vectorize(lambda g: (1 + math.erf((g - 2) * math.sqrt(2))) / 2)) < 2.2
    correlations = np.corrcoef([u, later, np.roll(u, 1), g.ravel(), np.roll(g, 1, 0).ravel()]) - np.eye(5)
    assert np.abs(correlations).max() < 4.5 / math.sqrt(COUNT)


def test_bernoulli_and_multinomial():
    text = f"""(float[n,4] p) => (float[] b, int32[] m) {{ b = Bernoulli<seed=3.0>(p)
        m = Multinomial<sample_size={COUNT}, seed=4.0>(logits) }}"""
    chances = np.array([0.25, 0, 0.7, 0.05], np.float32)
    with np.errstate(divide="ignore"):
        module = einfuse.compile(onnx_model(text, logits=np.log([chances, chances[::-1]]) + 200))
    b, m = module(np.tile(chances, (COUNT, 1)))
    for counts in (b.sum(0), np.bincount(m[0]), np.bincount(m[1])[::-1]):
        assert (np.abs(counts - COUNT * chances) <= 4.5 * np.sqrt(COUNT * chances * (1 - chances))).all()


def test_numbers_are_new_for_each_node_trip_and_run_unless_seeded_alike():
    model = onnx_model(
        """() => (float[] a, float[] b, float[] seeded, float[] trips) <int64 three = {3}> {
        a = RandomNormal<shape=[4]>() b = RandomNormal<shape=[4]>() seeded = RandomNormal<shape=[4], seed=5.0>()
        trips = Loop<body = f (int64 i, bool c) => (bool d, float[4] r) {
            d = Identity(c) r = RandomNormal<shape=[4]>() }>(three, "") }"""
    )
    first, second = einfuse.compile(model), einfuse.compile(model, threads=1)
    runs = [np.vstack(module()) for module in (first, first, second, second)]
    np.testing.assert_array_equal([runs[0][2], runs[1][2]], [runs[2][2], runs[3][2]])
    assert len(np.unique(np.vstack(runs), axis=0)) == 4 * 6 - 2
    random.seed(1)
    a = first()[0]
    random.seed(1)
    np.testing.assert_array_equal(first()[0], a)
