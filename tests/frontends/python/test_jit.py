"""What `einfuse.jit` takes, when it traces and compiles again, and what it refuses."""

import dataclasses
import functools
import math
import numbers
import pickle
import runpy
import subprocess
import sys
import types
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pytest
from support.like_numpy import assert_same, check

import einfuse
from einfuse import ops
from einfuse._api import jit

X = np.arange(12, dtype=np.float32).reshape(3, 4)
GAIN = 2.0


@pytest.fixture
def compiles(monkeypatch):
    made, real = [], jit.compile_module
    monkeypatch.setattr(jit, "compile_module", lambda *args: made.append(args) or real(*args))
    return made


def test_a_size_that_has_varied_never_compiles_again(compiles):
    def function(x):
        out = np.zeros((len(x), 4))
        out[1:] = np.diff(x, axis=0) / math.sqrt(x.shape[0])
        return out + np.arange(x.shape[0])[:, None] / len(x), x.shape

    check(function, *((np.ones((n, 4)).cumsum(0),) for n in (5, 6, 7, 100, 5, 2, 1, 33)))
    assert len(compiles) == 2


def test_a_branch_on_a_size_or_a_number_is_followed(compiles):
    def function(x, rate):
        return (x * rate if len(x) > 3 else -x) if rate > 0 else x.sum(0)

    check(function, *((np.ones((n, 2), "f4"), rate) for n in (2, 5, 3, 9, 1) for rate in (0.5, -1.0, 3.0)))
    assert len(compiles) <= 6


def test_numbers_that_vary_become_inputs(compiles):
    check(lambda x, t, step: x * np.float32(step) + x * (t / 2), *((X, t / 7, t) for t in range(20)))
    assert len(compiles) == 2
    check(lambda x, t: np.signbit(x * t), (X, 0.0), (X, -0.0), (X, np.float64(1)), (X, 1), (X, True))


@functools.singledispatch
def kind_of(_):
    return "other"


kind_of.register(np.ndarray, lambda _: "array")
kind_of.register(float, lambda _: "float")


class Inspector:
    def answers(self, x):
        match x:
            case int():
                matched = 1
            case _:
                matched = 0
        tests = np.isscalar(x), hasattr(x, "shape"), isinstance(x, numbers.Real), isinstance(x, Iterable)
        return matched, *tests, type(x).__name__, kind_of(x)


def test_python_sees_what_tensors_and_sizes_stand_for():
    def function(x, rate, inspector):
        answers = [inspector.answers(value) for value in (x, x.sum(), rate, len(x))]
        return answers, rate != 0, x if rate != 0 else -x, x * (np.int64(2) * len(x)), str(x.shape)

    inspector = Inspector()
    check(function, *((X[:rows], rate, inspector) for rows, rate in [(3, 1.5), (2, 0.5), (1, 0.0)]))


def test_python_numbers_may_come_from_data():
    def function(x):
        count, scale = int((x > 4).sum()), max(x.std(), 1e-8)
        return float(x.max()) * x, count / x.size, x.argmax().item(), bool(x.any()) + True, x / scale, np.float16(x)

    check(function, (X,), (X[:2] - 9,))


class Filter:
    def __init__(self):
        self.table, self.calls, self.cache = None, [], {}

    def __call__(self, x):
        import numpy

        out = numpy.zeros(len(x))
        out[1:] = self.column(x)[:-1]
        return out

    @staticmethod
    def column(x):
        return np.asarray(x)[:, 0]

    @staticmethod
    @functools.cache
    def window(n, power):
        return (np.arange(n) / n) ** power

    @functools.cached_property
    def ones(self):
        return self.column(np.ones((1, 1)))

    def with_tables(self, x):
        if (n := len(x)) not in self.cache:
            self.cache[n] = np.arange(n) / n
        return x[:, 0] * self.cache[n]

    def keeping(self, x):
        self.calls.append(1)
        self.table = x + 1


def test_methods_are_traced_as_functions_are(compiles):
    before = dict(vars(Filter))
    check(Filter(), *((np.ones((n, 2)).cumsum(0),) for n in range(3, 8)))
    assert len(compiles) == 2 and dict(vars(Filter)) == before


def rectified(x):
    return np.maximum(np.asarray(x), 2)


class Unit:
    def __init__(self):
        self.activation, self.step = rectified, self.double

    def double(self, x):
        return np.asarray(x) * 2

    def __call__(self, x):
        return self.double(x), self.activation is rectified, self.step == self.double


def test_functions_still_compare_as_themselves():
    unit, kept, names = Unit(), rectified, {np.mean: "mean"}

    def function(x, given, pool=np.mean):
        (y,) = map(rectified, map(np.asarray, [x]))
        return unit(y), given is rectified, given is kept, pool is np.mean, names.get(np.mean)

    check(function, (X, rectified))


def test_no_tensor_stays_behind():
    holder = Filter()
    for function in (holder.with_tables, lambda x: holder(x) * holder.window(len(x), 2) * holder.ones):
        check(function, (X,), (X[:2],), (X[:1],))
    with pytest.raises(einfuse.Error, match="stores a tensor"):
        einfuse.jit(holder.keeping)(X)
    assert holder.table is None and not holder.calls and [type(n) for n in holder.cache] == [int] * 3
    assert {type(x) for x in (holder.ones, holder.window(2, 2), *holder.cache.values())} == {np.ndarray}


@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    scale: float = 1.0

    def apply(self, x):
        return x @ self.weights * self.scale


class Model:
    offset = 1.0

    def __init__(self):
        self.layers = [Layer(np.random.default_rng(0).integers(1, 2, (4, 2)).astype(np.float32))]

    @einfuse.jit
    def run(self, x):
        return self.layers[0].apply(x) + self.offset


def test_whatever_the_function_can_see_is_watched(monkeypatch, compiles):
    table, number, settings, model = np.ones(4, np.float32), 1, {"bias": [0.5]}, Model()

    def helper(x):
        return x * GAIN

    def function(x):
        return helper(x) * np.abs(table) + number + settings["bias"][0] + model.run(x).sum()

    compiled = check(function, (X,))
    for change in (
        lambda: table.__setitem__(2, -5),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: settings["bias"].insert(0, 7.0),
        lambda: model.layers[0].weights.fill(2),
        lambda: setattr(model.layers[0], "scale", 0.25),
        lambda: monkeypatch.setattr(Model, "offset", 9.0),
        lambda: setattr(model, "offset", -1.0),
    ):
        change()
        assert_same(model.run(X), Model.run.__wrapped__(model, X))
        assert_same(compiled(X), function(X))
    number = 2
    compiled(X)
    compiles.clear()
    for number in range(3, 9):
        table += number
        assert_same(compiled(X), function(X))
    assert not compiles


class Gain:
    def __init__(self):
        self.value = GAIN

    @classmethod
    def fresh(cls):
        return cls()


class Inherited(Gain):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda _: Gain(),
        lambda _: Inherited(),
        lambda old: old.fresh(),
        lambda old: type(old)(),
        lambda old: old.__class__(),
    ],
)
def test_what_a_constructor_reads_is_watched(monkeypatch, make):
    old = Inherited()
    compiled = check(lambda x: x * make(old).value, (X,))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_same(compiled(X), X * 3)


def test_attributes_that_are_named_in_text_are_watched():
    def matching(x):
        match holder:
            case Inspector(gain=gain):
                return x * gain
        return x

    holder = Inspector()
    for function in (matching, lambda x: x * hasattr(holder, "gain")):
        vars(holder).clear()
        compiled = check(function, (X,))
        holder.gain = 3
        assert_same(compiled(X), function(X))


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    table, model = np.ones(4, np.float32), Model()
    compiled = check(lambda x: np.tanh(x * table * math.pi).sum() + model.run(x), (X,))
    monkeypatch.setattr(compiled._tracer, "trace", None)
    compiled(X)


def test_random_numbers_and_effects_are_fresh_at_each_call():
    rng, twin, calls = np.random.default_rng(0), np.random.default_rng(0), []
    noisy, counting = einfuse.jit(lambda x: x + rng.random(4)), einfuse.jit(lambda x: calls.append(0) or x * len(calls))
    legacy = einfuse.jit(lambda x: x + np.random.rand())
    for count in (1, 2, 3):
        assert_same(noisy(X), X + twin.random(4))
        assert_same(counting(X), X * count)
    assert legacy(X)[0, 0] != legacy(X)[0, 0]


def test_arguments_and_results_may_be_nested():
    def function(pair, layer, *, mode="sum", extra=None):
        y = layer.apply(pair[0] + pair[1]["b"])
        return {"y": [y, getattr(y, mode)()], "layer": Layer(y.T, 2), "mode": mode, "eye": np.eye(2)}

    arguments = ((X, {"b": X[::-1]}), Layer(X.T))
    compiled = check(function, arguments)
    assert_same(compiled(*arguments, mode="max"), function(*arguments, mode="max"))
    check(lambda x, z: (x + 1, z * 1j), (np.array(2.0), np.array(1j)), (X.astype(">f4"), (X * 1j).T), (X[:0], X[:0]))


def test_tensors_of_pytorch_go_in_and_come_out():
    torch = pytest.importorskip("torch")
    function = einfuse.jit(lambda x: np.maximum(x.T, 3) * 2)
    for x in (torch.from_numpy(X), torch.from_numpy(X).bfloat16().T):
        assert torch.equal(function(x), x.T.clamp(min=3) * 2) and function(x).dtype == x.dtype
    with pytest.raises(einfuse.Error, match="gradient"):
        function(torch.ones(2, 2, requires_grad=True))


def test_statements_and_ops_tensors_mix_with_traced_functions():
    @einfuse.jit
    def slope(x, step):
        return np.abs(ops.einstein("y[I] = (x[I + 1] - x[I]) / h where I in n - 1", x=x.ravel(), n=x.size, h=step))

    for rows, step in [(3, 0.5), (2, 0.25), (1, 2.0)]:
        assert_same(slope(X[:rows], step), np.full(4 * rows - 1, 1 / step, np.float32))
    assert_same(einfuse.compile(slope(ops.input("x", ["m", 4]), 0.5) + 1)(X), slope(X, 0.5) + 1)
    assert_same(einfuse.compile(slope.trace(X, 0.5))(X), slope(X, 0.5))


SHARED, KEPT = np.zeros((3, 4), np.float32), types.SimpleNamespace()


def swallowing(x):
    try:
        return x if x.sum() > 0 else -x
    except Exception:
        return x * 0


def writing_through_a_doubtful_view(x):
    y = x.T * 2
    y.reshape(-1)[0] = 1
    return y


def storing(x):
    KEPT.state = x + 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0, 0] > 0 else -x, "cannot branch"),
        (swallowing, "cannot branch"),
        (lambda x: sorted(x[0]), "cannot branch"),
        (lambda x: x if float(x.sum()) > 0 else -x, "cannot branch"),
        (lambda x: int(x.sum()) ** 9, "outgrow 64 bits"),
        (lambda x: int(x.sum() / 0), "no integer"),
        (lambda x: f"{x.sum():.2f}", "cannot become text"),
        (lambda x: math.sin(x[0, 0]), "Python number"),
        (lambda x: range(len(x[x > 0])), "comes from the data"),
        (lambda x: np.linalg.svd(x), "numpy.linalg.svd cannot be compiled"),
        (lambda x: np.nextafter(x, 1), "nextafter cannot be compiled"),
        (lambda x: np.pad(x, 1, "mean"), "mode 'mean'"),
        (lambda x: np.sort(x, order="a"), "with these arguments"),
        (lambda x: x.tobytes(), "tobytes"),
        (lambda x: np.sort(x * 1j), "complex"),
        (lambda x: x.__iadd__(1), "the caller would see"),
        (lambda x: x[1:].T.fill(0), "the caller would see"),
        (lambda x: np.exp(x, out=x), "the caller would see"),
        (lambda x: np.asarray(x).sort(), "the caller would see"),
        (lambda x: np.add(x, 1, out=SHARED), "the caller would see"),
        (lambda x: SHARED.__setitem__(0, x[0]), "the caller would see"),
        (lambda x: np.broadcast_to(x * 2, (2, 3, 4)).fill(0), "read-only"),
        (writing_through_a_doubtful_view, "a view or a copy"),
        (storing, "stores a tensor"),
        (lambda x: x.astype(int).__imul__(0.5), "cannot be stored as int64"),
        (lambda x: x[3], "out of range"),
        (lambda x: x[x[0].astype(int)], "out of range"),
        (lambda x: x[np.ones(2, bool)], "mask"),
        (lambda x: x + x.T, "cannot broadcast"),
        (lambda x: x[:0].max(), "no elements"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(function, message):
    x = X.copy()
    with pytest.raises(einfuse.Error, match=message) as caught:
        einfuse.jit(function)(x)
    lines = range(function.__code__.co_firstlineno, function.__code__.co_firstlineno + 3)
    assert any(f"test_jit.py:{line}" in str(caught.value) for line in lines)
    assert (x == X).all() and not SHARED.any()


def test_bad_arguments_are_refused():
    for argument, message in [(np.ma.array(X), "rules of its own"), (np.array(["a"]), "argument 'x'")]:
        with pytest.raises(einfuse.Error, match=message):
            einfuse.jit(lambda x: x + 1)(argument)
    with pytest.raises(einfuse.Error, match="changes a list"):
        einfuse.jit(lambda xs: xs.append(xs[0] + 1))([X])
    with pytest.raises(einfuse.Error, match="no option 'thread'"):
        einfuse.jit(thread=1)
    assert_same(pickle.loads(pickle.dumps(einfuse.jit(np.cumsum, threads=1)))(X), X.cumsum())


def test_a_second_process_compiles_nothing(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy as np, einfuse\n"
        "total = einfuse.jit(lambda x, k: x[x > 1].sum() * k)(np.arange(4), int(sys.argv[1]))\n"
        "print(total, 'einfuse._build.passes' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, script, factor], text=True).split() for factor in "223"]
    assert runs == [["10", "True"], ["10", "False"], ["15", "True"]]


CASES = Path(__file__).parents[4] / "shared" / "cases" / "numpy_functions.py"


@pytest.mark.skipif(not CASES.exists(), reason="needs the shared cases")
def test_the_shared_functions():
    for function, arguments in runpy.run_path(str(CASES))["CASES"].values():
        check(function, arguments)
