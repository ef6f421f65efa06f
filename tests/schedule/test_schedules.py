"""Any legal schedule computes what the interpreter does, and an illegal one is refused with the reason."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from support import EFFORT, TARGETS, assert_same, compile_scheduled, guarded_runs
from support.random_programs import RandomProgram
from support.random_schedules import RandomSchedules

from einfuse._base.dtypes import DType
from einfuse._base.errors import ScheduleError
from einfuse._expr import build
from einfuse._expr.index import ZERO, Size, as_index
from einfuse._frontends.einstein import parse
from einfuse._schedule.nest import Kind, Site
from einfuse._schedule.regions import Span, regions_inside
from einfuse._schedule.steps import (
    Annotate,
    CacheRead,
    CacheWrite,
    ComputeAt,
    ComputeRoot,
    ComputeWith,
    FollowFusedSplit,
    FollowSplit,
    Fuse,
    Inline,
    Pack,
    Pragma,
    Prefetch,
    Reorder,
    Rfactor,
    Split,
    StorageAlign,
    replay,
)
from einfuse._target.cpu import AVX2
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Reducer, compute, flatten, indices_of, reduce, row_major_strides
from einfuse._tensor.kernel import Kernel, Param, Store, handle

BATCH = 120
EVERY_STEP = {
    *("even split", "uneven split", "nested split", "split by a size", "reorder", "parallel", "prefetch"),
    *("unroll", "unroll a reduction", "vectorize", "vectorize a reduction"),
    *("compute_at", "compute_with", "inline", "pack", "pack in panels", "rfactor"),
    *("rfactor interleaved", "cache_read", "cache_write", "compute_root", "pragma", "storage_align"),
    *("fuse", "split a fusion", "merge axes", "cut fused tiles", "split in three", "follow", "follow fused"),
}
PARALLEL, UNROLL, VECTOR = Kind.PARALLEL, Kind.UNROLL, Kind.VECTOR


def check_random_schedule(seed):
    case, rng = RandomProgram(seed), random.Random(seed)
    schedules = RandomSchedules(rng)
    run = compile_scheduled(case.program, schedules, rng.choice(TARGETS), rng.choice([1, 2, 3]), rng.random() < 0.4)
    for feeds in case.trials():
        context = "\n".join([*schedules.log, f"seed {seed}, shapes {[feed.shape for feed in feeds.values()]}"])
        expected = interpret(case.program, feeds)
        for actual in guarded_runs(run, feeds):
            assert_same(actual, expected, context)
    return schedules.used


@pytest.mark.parametrize("first", range(0, 3 * BATCH * EFFORT, BATCH))
def test_random_programs_under_random_schedules(first):
    used = sum(map(check_random_schedule, range(first, first + BATCH)), Counter())
    assert set(used) == EVERY_STEP


def test_one_compile_of_matmul_and_softmax_serves_sizes_0_1_and_67():
    program = parse(
        """- einstein_v2("s[M, N] +=! a[M, K] * b[K, N]; top[M] >=! s[M, N]; e[M, N] = (s[M, N] - top[M]).call(`exp`); \
        total[M] +=! e[M, N]; y[M, N] = e[M, N] / total[M]",
        input_dict={"a": "float32[m:8, k:8]", "b": "float32[k:8, n:8]"}, extra_outputs=["total"])"""
    )
    nests = []

    def schedule(kernel):
        *producers, last = (stage.name for stage in kernel.stages)
        steps = [Split(last, "i0", 5), Annotate(last, "i0o", PARALLEL)]
        for name in producers:
            steps.append(
                ComputeWith(name, last, "i0o", (0,)) if name in kernel.stores else ComputeAt(name, last, "i0o")
            )
        for stage in kernel.stages:
            inner = stage.all_axes[-1].name
            steps += [Split(stage.name, inner, 16), Annotate(stage.name, inner + "i", VECTOR)]
        nests.append(replay(kernel, steps, AVX2))
        return steps

    run, rng = compile_scheduled(program, schedule, rewrite=False), np.random.default_rng(0)
    (nest,) = nests
    assert nest.blocks[0].stage.reducer is Reducer.SUM and nest.blocks[0].is_in_scratch
    assert sum(block.site is None for block in nest.blocks) == 1
    for m, k, n in itertools.product((0, 1, 67), repeat=3):
        a, b = rng.integers(-2, 3, (m, k)).astype(np.float32), rng.integers(-2, 3, (k, n)).astype(np.float32) / 4
        scores = a.astype(np.float64) @ b
        e = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
        for actual in guarded_runs(run, {"a": a, "b": b}):
            np.testing.assert_allclose(actual["total"], e.sum(1).astype(np.float32), rtol=2e-6, strict=True)
            np.testing.assert_allclose(actual["y"], np.float32(e / e.sum(1, keepdims=True)), rtol=2e-6, strict=True)


def test_an_empty_region_needs_nothing_outside_the_stages_that_it_reads():
    """The later tiles of `y` lie wholly in the padding, so they need no `t`, and `t` needs no `u` beyond the end."""
    x = Param("x", as_index(5), DType.FLOAT32, owned=False)
    u = compute("u", [5], lambda i: x[i])
    t = reduce("t", [3], [3], Reducer.SUM, lambda i, k: handle(u)[i[0] + k[0]])
    y = compute("y", [40], lambda i: build.when(build.less(i[0], 3), handle(t)[i], 0))
    nest = replay(kernel_of([x], [u, t, y], y), [ComputeAt("t", "y", "i0"), ComputeAt("u", "y", "i0")], AVX2)
    at = y.axes[0].index
    span = regions_inside(nest, Site("y", "i0"), (Span.exactly(at, as_index(1)),))["u"][0]
    for value in range(40):
        start, extent = (index.evaluate({y.axes[0]: value}.get) for index in (span.start, span.extent))
        assert (start, extent) == (value, 3) if value < 3 else 0 <= start <= start + extent <= 5


def kernel_of(params, stages, *results):
    stores = {
        stage.name: Store(
            Param(f"{stage.name}_out", stage.size, stage.dtype, owned=False),
            flatten(indices_of(stage.axes), row_major_strides(stage.shape)),
        )
        for stage in results
    }
    return Kernel((*params, *(store.param for store in stores.values())), tuple(stages), stores)


def chain_kernel():
    """`a` feeds the sum `b`, and the results `c` and `d`; `d` reads `c` one row further on. `e` stands alone."""
    x = Param("x", as_index(1 << 20), DType.FLOAT32, owned=False)
    a = compute("a", [64, 200], lambda i: x[i[0] * 200 + i[1]])
    b = reduce("b", [64], [200], Reducer.SUM, lambda i, k: handle(a)[i[0], k[0]])
    c = compute("c", [64, 200], lambda i: build.apply("sub", handle(a)[i], handle(b)[i[0]]))
    d = compute("d", [64, 200], lambda i: build.when(build.less(i[0], 63), handle(c)[i[0] + 1, i[1]], handle(a)[i]))
    e = compute("e", [64, Size("n").index], lambda i: x[i[0]])
    return kernel_of([x], [a, b, c, d, e], c, d, e)


def scatter_kernel():
    out, places = (
        Param("out", as_index(8), DType.INT64, owned=False),
        Param("at", as_index(9), DType.INT64, owned=False),
    )
    copy = compute("copy", [8], lambda i: places[i])
    add = compute("add", [3, 3], lambda i: build.apply("add", out[build.lookup(places[i[0] + i[1]], out.size)], 1))
    stores = {"copy": Store(out, copy.axes[0].index), "add": Store(out, add.reads[1].indices[0], add.axes)}
    return Kernel((out, places), (copy, add), stores)


FUSED_TILES = [Split("c", "i0", 4), Fuse("c", ("i0i", "i1")), Split("c", "i0i_i1", 7)]
CHAIN_REFUSALS = [
    ("there is no stage", [Split("z", "i0", 2)]),
    ("has no loop", [Split("a", "k0", 2)]),
    ("has no loop", [ComputeAt("b", "c", "k0")]),
    ("must be a positive size", [Split("a", "i0", 0)]),
    ("must be a positive size", [Split("a", "i0", Size("n").index)]),
    ("must be a positive size", [Split("a", "i0", chain_kernel().stages[0].axes[1].index + 1)]),
    ("already marked", [Annotate("a", "i0", UNROLL), Split("a", "i0", 2)]),
    ("must name each loop", [Reorder("a", ("i0",))]),
    ("must name each loop", [Reorder("a", ("i0", "i0", "i1"))]),
    ("an outer tile before its inner", [Split("a", "i0", 2), Reorder("a", ("i0i", "i0o", "i1"))]),
    ("is a reduction loop", [Reorder("b", ("k0", "i0")), Annotate("b", "k0", PARALLEL)]),
    ("only the outermost loops", [Annotate("a", "i1", PARALLEL)]),
    ("only the outermost loops", [ComputeAt("b", "c", "i0"), Annotate("b", "i0", PARALLEL)]),
    ("split it by a number", [Annotate("e", "i1", UNROLL)]),
    ("split it by a number", [Annotate("e", "i1", VECTOR)]),
    ("not the innermost loop", [Annotate("a", "i0", VECTOR)]),
    ("is longer than", [Annotate("a", "i1", VECTOR)]),
    ("more than 4096 points", [Annotate("a", "i0", UNROLL), Annotate("a", "i1", UNROLL)]),
    ("inside a later stage", [ComputeAt("b", "a", "i0")]),
    ("inside a later stage", [ComputeAt("b", "b", "i0")]),
    ("inside the vectorized loop", [Split("c", "i1", 8), Annotate("c", "i1i", VECTOR), ComputeAt("b", "c", "i1i")]),
    ("is a result, so all of it", [ComputeAt("c", "d", "i0")]),
    ("outside the loop that computes it", [ComputeAt("a", "c", "i0")]),
    ("would run before", [ComputeWith("c", "e", "i0", (0, None))]),
    ("only share loops with a root", [ComputeWith("d", "e", "i0", (0, None)), ComputeWith("c", "d", "i0", (0, 1))]),
    (
        "only all its parallel ones",
        [Annotate("e", "i0", PARALLEL), Annotate("e", "i1", PARALLEL), ComputeWith("d", "e", "i0", (0, None))],
    ),
    ("must follow a different axis", [ComputeWith("d", "e", "i0", (0, 0))]),
    ("must follow a different axis", [ComputeWith("d", "e", "i0", (0,))]),
    ("no output axis 1 of extent 200", [ComputeWith("d", "e", "i0", (0, 1))]),
    ("has no axis for some loop", [ComputeWith("d", "e", "i1", (0, None))]),
    ("cannot share the unrolled loops", [Annotate("e", "i0", UNROLL), ComputeWith("d", "e", "i0", (0, None))]),
    ("is read beyond the tile", [ComputeWith("c", "d", "i0", (0, 1))]),
    ("cannot be inlined", [Inline("b")]),
    ("cannot be inlined", [Inline("c")]),
    ("which this step replaces", [Pack("a", 0, "p", (0, 1)), ComputeAt("p", "a", "i0"), Inline("a")]),
    ("which this step replaces", [ComputeAt("a", "b", "i0"), Rfactor("b", 1, 8, "r")]),
    ("is taken", [Pack("b", 0, "a", (0, 1))]),
    ("has no read number 1", [Pack("b", 1, "p", (0, 1))]),
    ("must list axes of b", [Pack("b", 0, "p", (0, 1, 2))]),
    ("must name each axis", [Pack("b", 0, "p", (0,))]),
    ("must name each axis", [Pack("b", 0, "p", (0, 1, 1))]),
    ("is guarded by a condition", [Pack("d", 0, "p", (0, 1))]),
    ("a panel needs", [Pack("b", 0, "p", (0, 1), 0)]),
    ("a panel needs", [Pack("b", 0, "p", (0, 1), 8, 2)]),
    ("needs a reduction axis", [Rfactor("a", 1, 8, "r")]),
    ("needs a reduction axis", [Rfactor("b", 0, 8, "r")]),
    ("a positive length", [Rfactor("b", 1, 0, "r")]),
    ("is taken", [Rfactor("b", 1, 8, "c")]),
    ("already prefetches", [Prefetch("b", "i0", "a", ZERO), Rfactor("b", 1, 8, "r")]),
    ("does not read", [Prefetch("b", "i0", "x", ZERO)]),
    ("not an index over the axes", [Prefetch("a", "i0", "x", chain_kernel().stages[1].reduce_axes[0].index)]),
    ("which is not in memory", [Prefetch("c", "i0", "b", ZERO), ComputeAt("b", "c", "i1")]),
    ("which is not in memory", [Prefetch("c", "i0", "a", ZERO), Inline("a")]),
    ("a position from 0 to 1", [Rfactor("b", 1, 8, "r", 2)]),
    ("was never split", [FollowSplit("a", "i0", ("c", "i0"), 1)]),
    ("no such level", [Split("c", "i0", 4), FollowSplit("a", "i0", ("c", "i0"), 2)]),
    ("no such level", [Split("c", "i0", 4), FollowFusedSplit("a", "i0", (("c", "i0"),), 1)]),
    ("neighbouring loops", [Fuse("a", ("i1", "i0"))]),
    ("all reduce or none", [Fuse("b", ("i0", "k0"))]),
    ("must be unmarked", [Annotate("a", "i0", PARALLEL), Fuse("a", ("i0", "i1"))]),
    ("computed between the loops", [ComputeAt("b", "c", "i0"), Fuse("c", ("i0", "i1"))]),
    ("has no loop 'i0'", [Fuse("a", ("i0", "i1")), Split("a", "i0", 2)]),
    ("is not a box", [*FUSED_TILES, ComputeAt("b", "c", "i0i_i1o")]),
    ("must stay as they are", [*FUSED_TILES, Reorder("c", ("i0o", "i0i_i1i", "i0i_i1o"))]),
    ("only the last unrolled", [*FUSED_TILES, Annotate("c", "i0i_i1o", UNROLL)]),
    ("the only pragma", [Pragma("a", "i0", "debug_skip_region", 1)]),
    ("needs an output axis", [StorageAlign("b", 1, 8, 0)]),
    ("offset < factor", [StorageAlign("a", 0, 8, 8)]),
    ("whose layout is fixed", [StorageAlign("c", 0, 8, 1)]),
    ("there is no stage", [ComputeRoot("x")]),
    ("some of the stages that read", [CacheRead("a", ("e",), "copy")]),
    ("'local' or 'shared'", [CacheRead("a", ("b",), "copy", "global")]),
    ("is taken", [CacheWrite("b", "x")]),
    ("not an identifier", [CacheWrite("b", "two words")]),
    ("must be the first step", [Split("b", "k0", 2), CacheWrite("b", "copy")]),
    ("which a CPU does not have", [Annotate("a", "i0", Kind.BLOCK_X)]),
]
SCATTER_REFUSALS = [
    ("would go stale", [CacheRead("out", ("add",), "c")]),
    ("cannot be put off", [CacheWrite("add", "c")]),
    ("must stay serial", [Annotate("add", "i0", PARALLEL)]),
    ("must stay serial", [Annotate("add", "i1", VECTOR)]),
    ("must keep their order", [Reorder("add", ("i1", "i0"))]),
    ("cannot share loops", [ComputeWith("copy", "add", "i0", (None,))]),
    ("would go stale", [Pack("add", 1, "p", (0, 1))]),
]


@pytest.mark.parametrize(
    ("make", "reason", "steps"),
    [(chain_kernel, *case) for case in CHAIN_REFUSALS] + [(scatter_kernel, *case) for case in SCATTER_REFUSALS],
)
def test_refusal(make, reason, steps):
    kernel = make()
    with pytest.raises(ScheduleError, match=reason):
        replay(kernel, steps, AVX2)
