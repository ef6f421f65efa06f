"""What later passes rely on in the stages that operators make."""

import math

import numpy as np
import pytest

from einfuse._base.dtypes import DType
from einfuse._expr.index import Size, as_index
from einfuse._expr.scalar import Op, Read
from einfuse._ops import scalars
from einfuse._ops.broadcast import elementwise
from einfuse._ops.builder import Builder
from einfuse._ops.contractions import matmul
from einfuse._ops.convolution import conv
from einfuse._ops.einsum import einsum
from einfuse._ops.patches import im2col
from einfuse._ops.transposed_convolution import conv_transpose
from einfuse._ops.views import reshape
from einfuse._ops.windows import Window
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Input, Stage, ancestors

N, M = Size("n").index, Size("m").index
STRIDED = Window(*map(as_index, (3, 2, 1, 1, 1)))


def feed(name, *shape, dtype=DType.FLOAT32):
    return Input(name, shape, dtype)


def reductions_in(tensor):
    return [stage for stage in ancestors([tensor]) if isinstance(stage, Stage) and stage.reducer]


@pytest.mark.parametrize(
    "make",
    [
        lambda g: matmul(g, feed("a", N, 2, 3), feed("b", M, 3, 4)),
        lambda g: einsum(g, "ij,jk,kl", [feed("a", N, 2), feed("b", 2, 3), feed("c", 3, M)]),
        lambda g: conv(g, feed("x", 1, 4, N), feed("w", 4, 1, 3), feed("b", 4), [STRIDED], groups=4),
        lambda g: conv_transpose(g, feed("x", 1, 4, N), feed("w", 4, 2, 3), None, [STRIDED]),
    ],
)
def test_a_contraction_is_a_product_of_two_reads(make):
    bodies = [stage.body for stage in reductions_in(make(Builder()))]
    assert {(type(body), body.name, *map(type, body.args)) for body in bodies} == {(Op, "mul", Read, Read)}


def test_a_transposed_convolution_multiplies_no_stuffed_zeros():
    y = conv_transpose(Builder(), feed("x", 1, 1, 100, 100), feed("w", 1, 1, 3, 3), None, [STRIDED] * 2)
    products = sum(math.prod(axis.extent.value for axis in stage.all_axes) for stage in reductions_in(y))
    assert products == 100 * 100 * 3 * 3


def test_reshape_divides_only_inside_runs():
    g, x = Builder(), feed("x", N, M, 12, 32, 5)
    y = reshape(g, x, [N, 1, M, -1, 5])
    assert str(y.body) == "x[i0, i2, (i3 // 32), (i3 % 32), i4]"
    assert not g.program([x], {"y": y}).guards


def test_im2col_with_a_symbolic_window():
    g, x, sizes = Builder(), feed("x", 1, 1, N), feed("sizes", M, Size("stride").index)
    y = im2col(g, x, [Window(M, sizes.shape[1], before=as_index(1))])
    feeds = {"x": np.arange(1, 7, dtype=np.float32).reshape(1, 1, 6), "sizes": np.empty((3, 2), np.float32)}
    assert interpret(g.program([x, sizes], {"y": y}), feeds)["y"].tolist() == [[[0, 2, 4], [1, 3, 5], [2, 4, 6]]]


def test_integer_powers_are_exact():
    g, inputs = Builder(), [feed(name, 5, dtype=DType.INT64) for name in "ab"]
    program = g.program(inputs, {"y": elementwise(g, "pow", scalars.power, *inputs)})
    feeds = {"a": np.array([3, -1, -1, 2, 0]), "b": np.array([39, 101, -2, -1, 0])}
    assert interpret(program, feeds)["y"].tolist() == [3**39, -1, 1, 0, 1]
