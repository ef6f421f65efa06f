"""What the native driver does around the kernels: memory for results, loops that grow, and ending early."""

import ctypes
import signal
import threading

import numpy as np
import pytest
from support import assert_same, onnx_model, onnx_runtime

import einfuse
from einfuse._expr.index import Size, maximum, minimum
from einfuse._host.ir import MakeRoom

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ENDLESS = """(float[n] x, int64 trips) => (float[n] y) { y = Loop(trips, , x) <body = step (int64 i, bool c, float[n] s)
    => (bool d, float[n] t) { d = Identity(c) t = %s }> }"""


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_state_that_is_appended_to_grows_in_place(axis):
    """Each new piece is the last one's negation, so the state is read as well."""
    model = onnx_model(
        f"""(float[?,?] x, int64 trips) => (float[?,?] y, float[?] sums) <int64[1] last = {{-1}}> {{
        y, sums = Loop(trips, , x) <body = step (int64 i, bool c, float[?,?] s) => (bool d, float[?,?] t, float u) {{
            d = Identity(c) end = Gather<axis={axis}>(s, last) new = Neg(end) t = Concat<axis={axis}>(s, new)
            u = ReduceSum<keepdims=0>(t) }}> }}"""
    )
    module, judge = einfuse.compile(model), onnx_runtime(model)
    assert any(isinstance(step, MakeRoom) for step in module._executable.program.steps)
    for trips in (0, 1, 300, 2):
        outputs = module.run(feeds := {"x": X, "trips": np.array(trips)})
        assert outputs["y"].flags.c_contiguous
        assert_same(outputs, judge(feeds) if trips else {"y": X, "sums": np.float32([])})


def test_results_that_only_pass_through_are_the_callers_own():
    model = onnx_model(
        """(float[n] a, float[n] b, int64 trips) => (float[n] x, float[n] y, float[n] z, int64[?] counts) {
        x, y, counts = Loop(trips, , a, b) <body = swap (int64 i, bool c, float[n] s, float[n] t)
            => (bool d, float[n] u, float[n] v, int64 j) {
                d = Identity(c) u = Identity(t) v = Identity(s) j = Identity(i) }>
        z = Identity(x) }"""
    )
    a, b = np.zeros(50_000, np.float32), np.ones(50_000, np.float32)
    x, y, z, counts = einfuse.compile(model)(a, b, 3)
    assert (x.mean(), y.mean(), z.mean(), counts.tolist()) == (1, 0, 1, [0, 1, 2])
    assert not any(np.shares_memory(*pair) for pair in [(x, b), (y, a), (x, z)])


def test_slices_of_different_shapes_are_refused():
    model = onnx_model(
        """(int64 trips) => (int64[?,?] y) <int64 zero = {0}, int64 one = {1}> { y = Loop(trips, "")
        <body = step (int64 i, bool c) => (bool d, int64[?] r) { d = Identity(c) r = Range(zero, i, one) }> }"""
    )
    with pytest.raises(einfuse.Error, match=r"one shape, but has \[\[0\], \[1\]\]"):
        einfuse.compile(model)(5)


def test_results_go_into_the_callers_arrays():
    text = "(float[n,n] x) => (float[n,n] y, int64[2,?] places) { y = Transpose(x) places = NonZero(x) }"
    module, x = einfuse.compile(onnx_model(text)), np.float32([[0, 1], [0, 2]])
    into = {"y": np.empty((2, 2), np.float32), "places": np.empty((2, 2), np.int64)}
    outputs = module._run({"x": x}, into)
    assert all(outputs[name] is into[name] for name in into)
    assert_same(into, {"y": x.T, "places": np.array(np.nonzero(x))})
    assert_same(module._run({"x": (own := x.copy())}, {"y": own}), into)
    for wrong in (np.empty((3, 2), np.float32), np.empty((2, 2)), np.empty((2, 4), np.float32)[:, ::2]):
        with pytest.raises(einfuse.Error, match="output 'y'"):
            module._run({"x": x}, {"y": wrong})


@pytest.mark.parametrize(("body", "length"), [("Identity(s)", 1), ("Neg(s)", 1), ("Neg(s)", 200_000)])
def test_a_run_can_be_cancelled_and_the_module_still_works(body, length):
    module, x = einfuse.compile(onnx_model(ENDLESS % body), threads=2), np.ones(length, np.float32)
    cancel = ctypes.c_int64()
    threading.Timer(0.02, setattr, [cancel, "value", 1]).start()
    with pytest.raises(einfuse.Error, match="cancelled"):
        module._run({"x": x, "trips": 2**46}, cancel=cancel)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
            module(x, 2**46)
    finally:
        signal.signal(signal.SIGINT, before)
    np.testing.assert_array_equal(module(x, 4), x)


def test_a_signal_whose_handler_returns_does_not_end_the_run():
    module, cancel, heard = einfuse.compile(onnx_model(ENDLESS % "Neg(s)")), ctypes.c_int64(), []

    def handle(*_):
        heard.append(module([1], 1).item())
        cancel.value = len(heard) == 2
        if not cancel.value:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()

    before = signal.signal(signal.SIGINT, handle)
    try:
        threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(einfuse.Error, match="cancelled"):
            module._run({"x": [1], "trips": 2**46}, cancel=cancel)
    finally:
        signal.signal(signal.SIGINT, before)
    assert heard == [-1, -1]


@pytest.mark.parametrize("seed", range(6))
def test_arithmetic_on_sizes_is_exact_or_refused(seed):
    """Each value is the extent of an empty result, and Python's integers are the judge."""
    from einfuse._base.dtypes import DType
    from einfuse._host.executable import Executable
    from einfuse._runtime.plan import Plan, Port
    from einfuse._target.host import host_target

    rng, sizes = np.random.default_rng(seed), (Size("a"), Size("b"))
    values = [size.index for size in sizes]
    operations = [minimum, maximum, lambda x, y: x * y, lambda x, y: x - 3 * y, lambda x, y: x // y, lambda x, y: x % y]
    for _ in range(14):
        x, y = (values[k] + int(rng.integers(-9, 9)) for k in rng.integers(len(values), size=2))
        values.append(operations[rng.integers(len(operations))](x, y))
    zero = values[0] * 0
    feeds = tuple(Port(size.name, DType.BOOL, (zero, size.index)) for size in sizes)
    results = tuple(Port("", DType.BOOL, (zero, value % 1009)) for value in values)
    executable = Executable(Plan(host_target(), 1, feeds, results, (), (), (), (), (), sizes), np.empty(0, np.uint8))
    for numbers in [(0, 0), (1, 7), (12, 5), (2**20, 3), (2**47, 2**46)]:
        known = dict(zip(sizes, numbers, strict=True))
        try:
            found = executable.run([np.empty((0, number), bool) for number in numbers])
        except einfuse.Error as error:
            assert "too large" in str(error) and numbers[0] > 12
        else:
            assert [x.shape[1] for x in found] == [port.shape[1].evaluate(known.__getitem__) for port in results]
