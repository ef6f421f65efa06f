"""The compiler's own schedule, in the author's names: to read, to print as Python, and to edit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfuse
from einfuse import Schedule, ops

X = np.random.default_rng(0).standard_normal((40, 48), np.float32) / 8


def layers(x, w):
    hidden = np.tanh(x @ w.T)
    k0 = hidden - hidden.mean(1, keepdims=True)
    totals = np.zeros_like(x[0])
    np.add.at(totals, k0.argmax(1), 1)
    return np.sort(k0.ravel())[::7], totals


def rebuilt(text, program):
    exec(text, scope := {"einfuse": einfuse, "program": program})
    return scope["schedule"]


def test_explain_shows_variables_and_lines():
    text = einfuse.jit(layers).explain(X, X)
    assert f"hidden (test_default_schedule.py:{layers.__code__.co_firstlineno + 1}): hidden = np.tanh(x @ w.T)" in text
    assert "hidden_matmul[" in text and "x[" in text and "vectorize hidden" in text
    assert "s0" not in text and "p0" not in text
    statement = "y[N] +=! x[N, K] * x[N, K]"
    for program in (
        ops.einstein(statement, x=ops.input("x", [8, 8])),
        f'- einstein_v2("{statement}", {{"x": "float32[8, 8]"}})',
    ):
        text = einfuse.compile(program).kernels[0].explanation
        assert statement in text and "y += ..." in text


def test_the_default_is_what_compile_uses_and_survives_python_and_a_record():
    program = einfuse.jit(layers).trace(X, X)
    schedule = Schedule.default(program, threads=1)
    assert "# hidden (test_default_schedule.py" in schedule.to_python()
    for again in (rebuilt(schedule.to_python(), program), Schedule.from_record(program, schedule.to_record())):
        assert str(again) == str(schedule) and again.to_python() == schedule.to_python()
    module, usual = einfuse.compile(again), einfuse.compile(program, threads=1)
    assert module.records.misses == 0
    assert [x.schedule.count(" in ") for x in module.kernels] == [x.schedule.count(" in ") for x in usual.kernels]
    for got, want, exact in zip(module(X, X), usual(X, X), layers(X, X), strict=True):
        assert (got == want).all()
        assert_allclose(got, exact, atol=1e-4)


@pytest.mark.parametrize("shapes", [None, {"x": (40, 48)}])
def test_an_edit_reaches_the_code(shapes):
    program = '- einstein_v2("y[N] +=! x[N, K] * x[N, K]", {"x": "float32[n:8, 48]"})'
    text = Schedule.default(program, shapes).to_python()
    schedule = rebuilt(text.split("\n")[0] + "\nschedule.split('y', 'k0', 7).annotate('y', 'k0i', 'unroll')", program)
    module = einfuse.compile(schedule)
    assert "unroll y.k0i in 7" in module.kernels[0].explanation
    assert_allclose(module(X), (X * X).sum(1), rtol=1e-5)
    with pytest.raises(einfuse.Error, match=r"no stage 'z'.*'y'"):
        schedule.split("z", "i0", 2)
    with pytest.raises(einfuse.Error, match="when it is made"):
        einfuse.compile(schedule, threads=77)
    with pytest.raises(einfuse.Error, match=r"y\.k0o"):
        einfuse.compile(schedule.annotate("y", "k0o", "parallel"))
