"""Every scalar operator and cast, compiled, against NumPy; and the error of the inline functions."""

import itertools
import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from support import TARGETS, compile_scheduled, guarded

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.operators import OPERATORS
from einfuse._lower.maths import INLINE
from einfuse._ops import arithmetic
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Annotate, Split
from einfuse._tensor.ir import Input, Output, Program, compute

# The table of docs/numerics.md: the most error in units of the last place, in float32 and float64, and the ranges that
# are sampled.
ANGLES, UNIT = [(-4, 4), (-1e4, 1e4), (-2e7, 2e7)], [(-1, 1), (0.99, 1), (-0.01, 0.01)]
GROWING = [(-1, 1), (-20, 20), (-105, -85), (80, 90), (-750, 712)]
STATED_ERRORS = {
    "exp": (1.5, 1.5, GROWING),
    "expm1": (2.5, 2.5, GROWING),
    "log": (1.5, 1.5, [(0.5, 2), (0, 1e3)]),
    "log1p": (3, 3, [(-1, 1), (0, 1e3)]),
    "log2": (3, 3, [(0.5, 2), (0, 1e3)]),
    "log10": (3, 3, [(0.5, 2), (0, 1e3)]),
    "pow": (0.6, 1, [(0, 4), (0, 100), (-4, 4)]),
    "cbrt": (1.5, 1.5, [(-9, 9)]),
    "hypot": (1.5, 1.5, [(-9, 9)]),
    "sin": (2.5, 3, ANGLES),
    "cos": (2.5, 3, ANGLES),
    "tan": (4, 4, ANGLES),
    "asin": (3, 3, UNIT),
    "acos": (2, 2, UNIT),
    "atan": (2.5, 2.5, [(-2, 2), (-100, 100)]),
    "atan2": (3, 3, [(-2, 2), (-100, 100)]),
    "sinh": (3, 3, GROWING),
    "cosh": (2, 2, GROWING),
    "tanh": (7, 4, [(-1, 1), (-20, 20)]),
    "asinh": (4, 4, [(-1, 1), (-100, 100)]),
    "acosh": (4, 4, [(1, 1.1), (1, 100)]),
    "atanh": (4, 4, UNIT),
    "erf": (8, 2.5, [(-1, 1), (-7, 7)]),
}
COMPOSED = {
    "log2": (arithmetic.log2, np.log2),
    "log10": (arithmetic.log10, np.log10),
    "cbrt": (arithmetic.cube_root, np.cbrt),
    "hypot": (arithmetic.hypot, np.hypot),
    "atan2": (arithmetic.atan2, np.arctan2),
}
LIBRARY = set(INLINE) - {"rem", "mod"}
FORMS = [("cpu", 1), *((target, 16) for target in TARGETS)]


def evaluate(functions, arrays, target, width):
    """Each function of the arrays' elements, computed `width` at a time."""
    inputs = tuple(Input(f"x{place}", array.shape, DType.of(array.dtype)) for place, array in enumerate(arrays))
    stages = [
        compute(name, arrays[0].shape, lambda i, f=f: f(*(x[i] for x in inputs))) for name, f in functions.items()
    ]

    def schedule(kernel):
        for stage in kernel.stages if width > 1 else ():
            if stage.rank:
                yield from (Split(stage.name, "i0", width), Annotate(stage.name, "i0i", Kind.VECTOR))

    program = Program(inputs, tuple(Output(stage.name, stage.shape, stage) for stage in stages))
    run = compile_scheduled(program, schedule, target, threads=1, rewrite=False)
    return run({x.name: guarded(array, at_end=True) for x, array in zip(inputs, arrays, strict=True)})


def edge_values(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        low, high = dtype.lowest, dtype.highest
        values = {
            low,
            low + 1,
            high - 1,
            high,
            high // 2 + 1,
            0,
            1,
            2,
            3,
            7,
            100,
            dtype.bits - 1,
            dtype.bits,
            -1,
            -2,
            -7,
        }
        values |= {2049, 65519, 65520, 2**24 + 1, 2**53 + 1, 2**62 + 2**38 + 1}
        return np.array(sorted(value for value in values if low <= value <= high), dtype.numpy)
    limits = ml_dtypes.finfo(dtype.numpy)
    values = [
        0,
        1,
        0.5,
        1.5,
        2.5,
        2,
        3,
        0.1,
        0.999,
        1e-3,
        7,
        20,
        88.5,
        100,
        255,
        4e4,
        limits.max,
        limits.tiny,
        math.inf,
    ]
    values += [limits.smallest_subnormal, float(limits.tiny) * 0.75]
    values += [] if dtype is DType.FLOAT16 else [1e-20, 2**23 + 1, 3e9, 1e19, 1 + 2**-11 + 2**-40]
    return np.array([*values, *(-float(value) for value in values), math.nan], dtype.numpy)


def widened(x):
    return x.astype(np.longdouble if x.itemsize >= 8 else np.float64)


def allowed_error(name, dtype):
    """The judge of float64 is itself off by up to 1 where NumPy has no wider type."""
    if dtype.itemsize < 4:
        return 2
    is_judge_rough = dtype == np.float64 and np.finfo(np.longdouble).nmant < 60
    return STATED_ERRORS[name][dtype == np.float64] + is_judge_rough


def reference(name, *args):
    """NumPy's result. Functions that are not rounded exactly are taken in a wider type."""
    operator = OPERATORS[name]
    with np.errstate(all="ignore"):
        if name in LIBRARY:
            return np.asarray(operator.compute(*map(widened, args)))
        return np.asarray(operator.compute(*args), operator.result.numpy if operator.result else args[0].dtype)


def ulps(actual, exact):
    """The error in units of the last place."""
    limits = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        unit = np.ldexp(float(limits.eps) / 2, np.frexp(np.maximum(np.abs(exact), limits.tiny).astype(float))[1])
        error = np.where(np.isfinite(rounded), np.abs(actual - widened(exact)) / unit, np.inf)
    same = (actual == rounded) & (~np.isfinite(rounded) | (exact == rounded)) | np.isnan(actual) & np.isnan(exact)
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf))


def assert_operator(name, actual, args, allowed=None):
    expected = reference(name, *args)
    if not DType.of(actual.dtype).is_float:
        wrong = actual != expected
    else:
        if allowed is None and name in LIBRARY:
            allowed = allowed_error(name, actual.dtype)
        wrong = ulps(actual, expected) > (allowed or 0)
        if name not in ("max", "min", "max_any"):  # which of two zeros is the larger is left open
            wrong |= (expected == 0) & (np.signbit(actual) != np.signbit(expected))
        if name == "max_any":
            wrong &= ~(np.isnan(expected) & ((actual == args[0]) | (actual == args[1])))
    cases = [([arg[at] for arg in args], actual[at], expected[at]) for at in np.flatnonzero(wrong)[:5]]
    assert not cases, f"{name}: operands, result and expected result: {cases}"


def operators_on(dtype, arity):
    found = [name for name, op in OPERATORS.items() if op.arity == arity and dtype.kind in op.kinds]
    found = [name for name in found if name != "decay"]  # it is `exp` only within a range
    found = [name for name in found if not name.endswith("bfloat16")]  # they may flush, and have their own tests
    return [name for name in found if dtype is DType.INT32 or not name.startswith(("dot_", "pack_", "unpack_"))]


def grid(dtype, arity):
    return [axis.ravel() for axis in np.meshgrid(*[edge_values(dtype)] * arity)]


@pytest.mark.parametrize(("target", "width"), FORMS)
@pytest.mark.parametrize("arity", [1, 2])
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_operators(dtype, arity, target, width):
    args = grid(dtype, arity)
    functions = {name: lambda *x, name=name: build.apply(name, *x) for name in operators_on(dtype, arity)}
    for name, actual in evaluate(functions, args, target, width).items():
        assert_operator(name, actual, args)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_operators_with_a_constant_operand(dtype):
    """These take other paths: simplifications, and instructions with no guard against a bad divisor or shift."""
    x = edge_values(dtype)
    if dtype.is_float:
        constants = np.array([0.0, -0.0, 1, -0.5, 0.5, 3, -2, math.inf, math.nan], dtype.numpy)
    else:
        constants = np.unique([x[0], x[-1], *x[np.isin(x, [-1, 0, 1, 7, dtype.bits])]])
    cases = dict(enumerate(itertools.product(operators_on(dtype, 2), constants, (1, -1))))
    functions = {
        f"y{number}": lambda a, name=name, c=c, order=order: build.apply(name, *(a, build.const(c, dtype))[::order])
        for number, (name, c, order) in cases.items()
    }
    for (name, c, order), actual in zip(cases.values(), evaluate(functions, [x], "cpu", 4).values(), strict=True):
        is_expanded = name == "pow" and order == 1  # into products or a root
        assert_operator(name, actual, (x, np.full_like(x, c))[::order], 2 if is_expanded else None)


@pytest.mark.parametrize(("target", "width"), FORMS)
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT32, DType.FLOAT64], ids=str)
def test_fma(dtype, target, width):
    values = np.array([0.0, -0.0, 1, -1.5, 3, math.inf, -math.inf, math.nan], dtype.numpy)
    args = [axis.ravel() for axis in np.meshgrid(values, values, values)]
    assert_operator("fma", evaluate({"y": lambda *x: build.apply("fma", *x)}, args, target, width)["y"], args)


@pytest.mark.parametrize(("target", "width"), FORMS)
@pytest.mark.parametrize("source", DType, ids=str)
def test_casts(source, target, width):
    x = edge_values(source)
    results = evaluate({str(to): lambda a, to=to: build.cast(a, to) for to in DType}, [x], target, width)
    for to in DType:
        defined = np.ones(x.shape, bool)
        if source.is_float and to.is_integer:
            defined = np.array([math.isfinite(a) and to.lowest <= int(a) <= to.highest for a in x.tolist()])
        with np.errstate(all="ignore"):
            actual, expected = results[str(to)][defined], x[defined].astype(to.numpy)
        if to is DType.BFLOAT16:  # NumPy's tests need not know its NaN
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_array_equal(actual, expected, f"to {to}", strict=True)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("target", TARGETS)
def test_a_rounded_quotient_by_a_constant_is_exact_at_every_tie(target):
    divisors = np.float32([*np.random.default_rng(0).uniform(1e-3, 3, 12), 0.1, 1 / 255, 2 - 2**-23, 3e-18, 7e17])
    ties = (np.arange(-600, 600, dtype=np.float32) / 2 * divisors[:, None]).view(np.int32)
    x = np.concatenate(
        [(ties[..., None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).ravel(), edge_values(DType.FLOAT32)]
    )
    functions = {
        f"y{n}": lambda a, d=d: build.apply("round", build.apply("div", a, float(d))) for n, d in enumerate(divisors)
    }
    for divisor, actual in zip(divisors, evaluate(functions, [x], target, 16).values(), strict=True):
        with np.errstate(all="ignore"):
            expected = np.rint(x / divisor)
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("target", TARGETS)
def test_every_half_survives_a_round_trip_and_every_tie_goes_to_even(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    singles = evaluate({"y": lambda a: build.cast(a, DType.FLOAT32)}, [halves], target, 16)["y"]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(singles, halves.astype(np.float32))
        ties = singles[:-1] / 2 + singles[1:] / 2
        x = np.concatenate([singles, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)])
        expected = x.astype(np.float16)
    actual = evaluate({"y": lambda a: build.cast(a, DType.FLOAT16)}, [x], target, 16)["y"]
    np.testing.assert_array_equal(actual, expected)


def measured_errors(dtype, target, count):
    """For each function, over uniform samples of the stated ranges, and over random bit patterns."""
    rng, errors = np.random.default_rng(0), {}
    for name, (*_, ranges) in STATED_ERRORS.items():
        patterns = np.frombuffer(rng.bytes(count * dtype.bytes), dtype.numpy)
        samples = [rng.uniform(low, high, count) for low, high in ranges]
        args = [np.concatenate([*samples, patterns[np.isfinite(patterns)]], dtype=dtype.numpy)]
        if name == "pow":
            exponents = rng.uniform(-1, 1, args[0].size) * rng.choice([2, 30, 300], args[0].size)
            args.append(np.where(rng.random(args[0].size) < 0.3, exponents.round(), exponents).astype(dtype.numpy))
        elif name in ("hypot", "atan2"):
            args.append(np.roll(args[0], 1))
        function, judge = COMPOSED.get(name) or (partial(build.apply, name), partial(reference, name))
        with np.errstate(all="ignore"):
            exact = judge(*map(widened, args) if name in COMPOSED else args)
        errors[name] = float(ulps(evaluate({"y": function}, args, target, 16)["y"], exact).max())
    return errors


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64], ids=str)
def test_functions_keep_their_stated_errors(dtype, target):
    errors = measured_errors(dtype, target, 10_000)
    assert {name: error for name, error in errors.items() if error > allowed_error(name, dtype.numpy)} == {}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_and_exact_powers_are_exact(dtype, target):
    rng = np.random.default_rng(0)
    b = (rng.standard_normal(30_000) * 10.0 ** rng.integers(-3, 3, 30_000)).astype(dtype)
    a = (b * rng.integers(1, 2 ** rng.integers(1, 27, b.size)) * rng.choice([1, -1, 1.37], b.size)).astype(dtype)
    for name, actual in evaluate({x: partial(build.apply, x) for x in ("rem", "mod")}, [a, b], target, 16).items():
        assert_operator(name, actual, [a, b])
    cases = [(x, y, x**y) for x in range(-40, 41) for y in range(1, 54) if abs(x**y) < 2 / float(np.finfo(dtype).eps)]
    cases += [(x * x, 0.5, x) for x in range(4000)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(evaluate({"y": partial(build.apply, "pow")}, [x, y], target, 16)["y"], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_angles_beside_a_multiple_of_pi_keep_their_digits(target):
    x = np.random.default_rng(0).integers(1, 5_000_000, 50_000) * (np.pi / 2)
    functions = {name: partial(build.apply, name) for name in ("sin", "cos", "tan")}
    for name, actual in evaluate(functions, [x], target, 16).items():
        assert_operator(name, actual, [x])


if __name__ == "__main__":
    kinds = itertools.product((DType.FLOAT32, DType.FLOAT64), ("cpu:x86-64-v3", "cpu:x86-64-v2"))
    columns = [measured_errors(dtype, target, 300_000) for dtype, target in kinds]
    for name in STATED_ERRORS:
        print(f"| `{name}` |", *(f"{column[name]:.2f} |" for column in columns))
