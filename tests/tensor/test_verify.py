"""The verifier, which every test runs after each pass, finds what a faulty front end or pass would leave."""

import pytest

from einfuse._base.dtypes import DType
from einfuse._base.errors import CompilerError
from einfuse._build import passes
from einfuse._build.settings import Settings
from einfuse._expr import build
from einfuse._expr.guard import Guard
from einfuse._expr.index import Axis, Size
from einfuse._target.cpu import AVX2
from einfuse._tensor.ir import Input, Output, Program, compute
from einfuse._tensor.verify import Level, Verifier

N, M = Size("n").index, Size("m").index
X, Y = Input("x", [N], DType.FLOAT32), Input("y", [M, 4], DType.FLOAT32)


def program_of(shape, body, *facts):
    stage = compute("z", shape, body)
    return Program((X, Y), (Output("z", stage.shape, stage),), tuple(Guard(fact, "") for fact in facts))


def fault(program, level=Level.WRITTEN):
    return Verifier(program).fault_in(program, level)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (program_of([N], lambda i: X[i[0] + 1]), "out of range"),
        (program_of([N], lambda i: build.when(build.less(i[0], N), X[i[0] - 1], 0)), "out of range"),
        (program_of([N], lambda i: Y[i[0], 0]), "out of range"),
        (program_of([N, M], lambda i: X[i[0] * M + i[1]], N * M - 2), "out of range"),
        (program_of([N], lambda i: X[Axis("stray", N).index]), "is not an axis"),
        (program_of([N], Input("other", [N], DType.FLOAT32).__getitem__), "no input"),
    ],
)
def test_faults_are_found(program, words):
    assert words in fault(program)


def test_conditions_and_guards_prove_reads():
    assert not fault(program_of([N], lambda i: build.when(build.less(0, i[0]), X[i[0] - 1], 0)))
    assert not fault(program_of([N], lambda i: Y[i[0], 0], M - N))
    assert not fault(program_of([M, 4], lambda i: X[i[0] * 4 + i[1]], N - 4 * M))


def test_a_level_is_held_to_its_form():
    program = program_of([1, N], lambda i: X[i[1]])
    assert not fault(program)
    assert "normal form" in fault(program, Level.NORMAL)


def test_the_pass_at_fault_is_named(monkeypatch):
    shift = passes.Pass("a shift", Level.WRITTEN, Level.WRITTEN, lambda *_: program_of([N], lambda i: X[i[0] + 1]))
    monkeypatch.setattr(passes, "PASSES", [shift])
    with pytest.raises(CompilerError, match=r"after a shift: .* out of range"):
        passes.rewrite(program_of([N], X.__getitem__), Settings(AVX2, 1))
