"""Every CPU target's code, at every length of tail and for every element type."""

import numpy as np
import pytest
from support import EFFORT, assert_same
from support.random_programs import RandomProgram
from support.targets import EVERY_TARGET, compile_for

from einfuse._base.dtypes import DType
from einfuse._expr.build import apply, cast
from einfuse._expr.index import Size
from einfuse._target.host import lacking
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Input, Output, Program, Reducer, compute, reduce

NUMBERS = [dtype for dtype in DType if dtype is not DType.BOOL]
pytestmark = pytest.mark.parametrize("target", EVERY_TARGET)


def check(run, inputs, stages, sizes=None):
    rng = np.random.default_rng(0)
    feeds = {
        x.name: rng.integers(0, 3, [n.evaluate((sizes or {}).get) for n in x.shape]).astype(x.dtype.numpy)
        for x in inputs
    }
    assert_same(run(feeds), interpret(program_of(inputs, stages), feeds), sizes)


def program_of(inputs, stages):
    return Program(tuple(inputs), tuple(Output(stage.name, stage.shape, stage) for stage in stages))


def product(name, a, b):
    shape, depth = [a.shape[0], b.shape[1]], [a.shape[1]]
    return reduce(name, shape, depth, Reducer.SUM, lambda i, k: apply("mul", a[i[0], k[0]], b[k[0], i[1]]))


def test_a_narrowing_store_with_every_tail(target):
    """A store that is too wide spoils the next row, or what follows the result."""
    inputs, stages = [], []
    for tail in range(1, target.lanes + 1):
        x = Input(f"x{tail}", [3, target.lanes + tail], DType.INT64 if tail % 2 else DType.INT32)
        bias = Input(f"bias{tail}", x.shape[1:], x.dtype)
        inputs += [x, bias]
        for dtype in DType if tail <= 2 * EFFORT else list(DType)[tail % 3 :: 3]:

            def body(i, x=x, bias=bias, dtype=dtype):
                return cast(apply("add", x[i], bias[i[1]]), dtype)

            stages.append(compute(f"{dtype}_{tail}", x.shape, body))
    check(compile_for(target, program_of(inputs, stages)), inputs, stages)


def test_pinned_products_with_a_short_last_tile(target):
    """A tail of one lane was miscompiled for bfloat16 on AVX-512."""
    inputs, stages = [], []
    for place, dtype in enumerate(NUMBERS):
        widths = [49, 129] if dtype is DType.BFLOAT16 else [(49, 17, 81)[place % 3]]
        for columns in {*widths, *range(50 + place, 130)[:: -(-80 // EFFORT)][1:]}:
            a, b = Input(f"a{dtype}{columns}", [13, 5], dtype), Input(f"b{dtype}{columns}", [5, columns], dtype)
            inputs += [a, b]
            stages.append(product(f"{dtype}_{columns}", a, b))
    check(compile_for(target, program_of(inputs, stages)), inputs, stages)


def test_symbolic_products_and_maxima_at_every_size(target):
    rows, depth, columns = sizes = Size("rows"), Size("depth"), Size("columns")
    inputs, stages = [], []
    for dtype in NUMBERS if EFFORT > 1 else [{4: DType.FLOAT64, 8: DType.INT16, 16: DType.BFLOAT16}[target.lanes]]:
        a, b = (
            Input(f"a{dtype}", [rows.index, depth.index], dtype),
            Input(f"b{dtype}", [depth.index, columns.index], dtype),
        )
        inputs += [a, b]
        stages.append(product(str(dtype), a, b))
        stages.append(reduce(f"top{dtype}", b.shape[:1], b.shape[1:], Reducer.MAX, lambda i, k, b=b: b[i + k]))
    run = compile_for(target, program_of(inputs, stages))
    for count in range(1, 131, 3 if EFFORT == 1 else 1)[: 9 * EFFORT] if lacking(target) else range(1, 131):
        check(run, inputs, stages, dict(zip(sizes, (1 + count * 5 % 17, 1 + count % 7, count), strict=True)))


def test_random_programs(target):
    for seed in range(4 * EFFORT):
        case = RandomProgram(5_000_000 + 1000 * target.lanes + 100 * target.registers + seed, most_stages=6)
        run = compile_for(target, case.program)
        for feeds in list(case.trials())[:4]:
            assert_same(run(feeds), interpret(case.program, feeds), case.program)
