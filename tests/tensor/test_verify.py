"""The verifier, which every test runs after each pass, finds what a faulty front end or pass would leave."""

import pytest

from einfuse._base.dtypes import DType
from einfuse._base.errors import CompilerError
from einfuse._build import passes, split
from einfuse._build.settings import Settings
from einfuse._expr import build
from einfuse._expr.guard import Guard
from einfuse._expr.index import Axis, Size
from einfuse._ops.builder import Builder
from einfuse._ops.control import loop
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


def rewrite_pieces(program):
    settings = Settings(AVX2, 1)
    return [passes.rewrite(piece, settings) for piece in split.plain_programs(program, settings)]


def third_of_x_in_a_loop(g):
    count = g.measure(Y[0, 0])
    (total,) = loop(
        g, count, [X], lambda _, states: [g.compute("z", [N], lambda i: build.apply("add", states[0][i], X[2]))]
    )
    return g.program([X, Y], {"total": total})


def test_a_piece_after_a_step_of_the_host_rests_on_earlier_guards_through_sizes_that_it_lacks():
    g = Builder()
    g.require(M - 3, "")
    g.require(N - M, "")
    assert len(rewrite_pieces(third_of_x_in_a_loop(g))) == 2


def test_the_body_of_a_loop_is_verified():
    g = Builder()
    g.require(M - 1, "")
    with pytest.raises(CompilerError, match=r"after import: .* out of range"):
        rewrite_pieces(third_of_x_in_a_loop(g))
