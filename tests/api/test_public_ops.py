"""Programs built in Python with `einfuse.ops`."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfuse
from einfuse import ops


def integers(*shape):
    """Small whole numbers, whose sums and products are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def unfold(x, kernel_size, dilation, padding, stride):
    (kh, kw), (dh, dw), (ph, pw), (sh, sw) = (np.broadcast_to(p, 2) for p in (kernel_size, dilation, padding, stride))
    padded = np.pad(x, [(0, 0), (0, 0), (ph, ph), (pw, pw)])
    spans = (kh - 1) * dh + 1, (kw - 1) * dw + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))[:, :, ::sh, ::sw, ::dh, ::dw]
    return windows.transpose(0, 1, 4, 5, 2, 3).reshape(len(x), x.shape[1] * kh * kw, np.prod(windows.shape[2:4]))


@pytest.mark.parametrize("shapes", [None, {"x": (5, 7)}])
def test_operators_match_numpy(shapes):
    a, w, b = integers(5, 7), integers(7, 3), integers(3)

    def program(lib, x):
        y = lib.tanh((x @ w + b) / 16)
        return [
            1 - lib.maximum(y, 0) * 2 + lib.minimum(b, -y),
            lib.log(lib.exp(y).sum(-1, keepdims=True)) / x.shape[0],
            2 / lib.sqrt((x * x).max(0) + 1),
            w.T @ x.transpose(),
            x.reshape(-1, x.shape[0]).astype("int32") * 3,
            x.sum(),
        ]

    outputs = einfuse.compile(program(ops, ops.input("x", ["n", "k"])), shapes)(a)
    for got, want in zip(outputs, program(np, a), strict=True):
        assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def test_comparisons_are_elementwise():
    def program(x, y):
        return [x * (x == y), x != y, (x < y) | (0 >= x), ~(x > 1) & (x <= y), integers(4, 3) == x]  # noqa: SIM300

    a, b = integers(4, 3), integers(3)
    outputs = einfuse.compile(program(ops.input("x", ["n", 3]), ops.input("y", [3])))(a, b)
    for got, want in zip(outputs, program(a, b), strict=True):
        assert_array_equal(got, want, strict=True)


def test_sizes_are_equal_by_value_or_cannot_be_compared():
    x, y = ops.input("x", ["n", "k"]), ops.input("y", ["n", "k"])
    assert x.shape == y.shape and x.shape[0] + 1 != x.shape[0]
    with pytest.raises(einfuse.Error, match="not known until the call"):
        assert x.shape[0] == 3


def test_a_literal_beside_a_double_keeps_its_digits():
    x = ops.input("x", [1], "float64")
    texts = ["x[N] * 0.1", "-0.1 + x[N] * 0", "x[N].call(`min`, [0.1])", "(x[N] / 10 == 0.1).cast(`float64`)"]
    results = einfuse.compile([ops.einstein(f"y[N] = {text}", x=x) for text in texts])(np.ones(1))
    assert np.ravel(results).tolist() == [0.1, -0.1, 0.1, 1]


@pytest.mark.parametrize(("dtype", "most"), [("float32", 10), ("float64", 22)])
def test_logarithms_are_exact_at_powers_of_their_base(dtype, most):
    x, limits = ops.input("x", ["n"], dtype), np.finfo(dtype)
    module = einfuse.compile([ops.einstein(f"y[N] = x[N].call(`{name}`)", x=x) for name in ("log2", "log10")])
    twos, tens = np.arange(limits.minexp, limits.maxexp), np.arange(-most, most + 1)
    assert_array_equal(module(np.ldexp(1, twos, dtype=dtype))[0], twos)
    assert_array_equal(module(np.array([f"1e{n}" for n in tens]).astype(dtype))[1], tens)
    values = np.array([0, -1, np.inf, np.nan, 1.0001, *np.geomspace(1e-30, 1e30, 1000)], dtype)
    with np.errstate(all="ignore"):
        assert_allclose(module(values), [f(values.astype(float)) for f in (np.log2, np.log10)], rtol=3 * limits.eps)


def test_one_compile_serves_every_size():
    module = einfuse.compile(ops.softmax(ops.input("x", ["n", "k"])))
    for shape in [(0, 3), (1, 1), (67, 13)]:
        powers = np.exp(integers(*shape))
        assert_allclose(module(integers(*shape)), powers / powers.sum(-1, keepdims=True), rtol=1e-5)


def test_inputs_are_in_the_order_of_declaration_and_outputs_in_that_given():
    z, _, a = (ops.input(name, [2]) for name in ("z", "unused", "a"))
    module = einfuse.compile({"second": a - z, "first": z})
    assert_array_equal(module([1.0, 2.0], [5.0, 5.0]), [[4, 3], [1, 2]])
    assert list(module.run({"a": [0.0, 0.0], "z": [0.0, 0.0]})) == ["second", "first"]
    assert list(einfuse.compile((a, a)).run({"a": [0.0, 0.0]})) == ["output0", "output1"]


def test_a_constant_is_copied():
    array = np.ones(3, np.float32)
    y = ops.input("x", [3]) + ops.constant(array)
    array[:] = 7
    assert_array_equal(einfuse.compile(y)([0.0, 1.0, 2.0]), [1, 2, 3])


def test_statements_mix_with_operators():
    x = ops.input("x", ["n", "k"])
    y = ops.einstein("t[N] +=! x[N, K] * w[K]; y[N] = t[N] * t[N]", x=x + 1, w=integers(6)) - 1
    assert_array_equal(einfuse.compile(y)(integers(4, 6)), ((integers(4, 6) + 1) @ integers(6)) ** 2 - 1)


@pytest.mark.parametrize("shapes", [None, {"x": [5]}])
def test_a_statement_sees_a_named_size_even_when_it_is_pinned(shapes):
    y = ops.einstein("y[I, J] = x[I] where J in n:2", x=ops.input("x", ["n"]))
    assert einfuse.compile(y, shapes)(integers(5)).shape == (5, 5)


def test_a_statement_guards_its_reads():
    x = ops.input("x", ["n"])
    module = einfuse.compile(ops.einstein("y[I] = x[I + 2] where I in 3", x=x))
    assert_array_equal(module(integers(6)), integers(6)[2:5])
    with pytest.raises(einfuse.Error):
        module(integers(4))


def test_numpy_s_functions_are_the_vocabulary():
    x, a = ops.input("x", ["n", 4], "int8"), integers(5, 4).astype(np.int8)

    def program(lib, x):
        edited = x.copy()
        edited[1:, ::2] = 7
        found = [lib.where(x > 0, x, 0.5), lib.sort(x[1:-1], 0), lib.einsum("ij,kj", x, x), x.argmin(1), x.cumsum(0)]
        return [*found, x.sum(), x / 2, x.reshape((2, -1)), edited, np.concatenate([x[::-2], x[-3:]]) * np.float32(2)]

    for got, want in zip(einfuse.compile(program(ops, x))(a), program(np, a), strict=True):
        assert_array_equal(got, want, strict=True)


def test_outside_jit_an_augmented_assignment_makes_a_new_tensor():
    x = h = ops.input("x", [2])
    h += 1
    assert_array_equal(einfuse.compile(h + x)([1.0, 2.0]), [3, 5])


@pytest.mark.parametrize("shapes", [None, {"x": [7]}])
def test_a_statement_takes_sizes_and_numbers_and_derives_extents(shapes):
    x, a = ops.input("x", ["n"], "float64"), integers(7).astype(np.float64)
    y = ops.einstein(
        "y[I] = (x[I + gap] - x[I]) * -rate / m where I in n - gap", x=x, gap=2, rate=0.1, m=x.shape[0] + 1
    )
    z = ops.einstein("z[I, J] = x[I * 2 + J] where I in min(x.val(0) // 2, 9), J in 2", x=x)
    module = einfuse.compile([y, z], shapes)
    assert_array_equal(module(a)[0], (a[2:] - a[:-2]) * -0.1 / 8, strict=True)
    assert_array_equal(module(a)[1], a[:6].reshape(3, 2))
    if shapes is None:
        with pytest.raises(einfuse.Error, match=r"n - gap.*cannot be -1"):
            module(a[:1])


def test_bfloat16_of_pytorch_in_text_and_as_a_feed_or_an_operand():
    torch = pytest.importorskip("torch")
    a = torch.arange(6.0).bfloat16()
    text = '- einstein_v2("y[N] = (x[N + 2] * x[N]).cast(`bfloat16`) where N in n - 2", {"x": "bfloat16[n:4]"})'
    assert einfuse.compile(text)(a).tolist() == [0, 3, 8, 15]
    x = ops.input("x", [6], "bfloat16")
    y = einfuse.compile(ops.einstein("y[N] = x[N] + w[N]", x=x * a, w=a))(a)
    assert y.dtype.name == "bfloat16" and y.tolist() == [0, 2, 6, 12, 20, 30]


def test_sizes_are_expressions():
    x, parts = ops.input("x", ["n"]), ops.input("parts", ["p", 0])
    (n,), (p, _) = x.shape, parts.shape
    assert (2 * n + 6) // 2 - n == 3
    module = einfuse.compile(x.reshape(p, n // p))
    assert_array_equal(module(integers(12), integers(3, 0)), integers(12).reshape(3, 4))
    with pytest.raises(einfuse.Error, match="holds 12 elements"):
        module(integers(12), integers(5, 0))
    with pytest.raises(einfuse.Error, match="divided only by a positive number"):
        einfuse.compile(x + n % p)(integers(12), integers(0, 0))


WINDOWS = [(1, 1, 0, 1), (3, 1, 1, 1), (3, 2, 2, 2), ((2, 3), (2, 1), (0, 3), (3, 2)), (2, 1, 0, 3)]


@pytest.mark.parametrize("window", WINDOWS)
def test_im2col_over_symbolic_images(window):
    module = einfuse.compile(ops.im2col(ops.input("x", ["n", "c", "h", "w"]), *window))
    for shape in [(1, 1, 5, 5), (2, 3, 7, 19), (0, 2, 6, 5)]:
        assert_array_equal(module(integers(*shape)), unfold(integers(*shape), *window), strict=True)


def test_im2col_without_a_batch():
    module = einfuse.compile(ops.im2col(ops.input("x", ["c", 6, 5]), 3, padding=1))
    assert_array_equal(module(integers(2, 6, 5)), unfold(integers(2, 6, 5)[None], 3, 1, 1, 1)[0])


def test_im2col_with_a_symbolic_window():
    x, window = ops.input("x", ["n", "c", "h", "w"]), ops.input("window", ["k", "d", "p", "s", 0])
    k, d, p, s, _ = window.shape
    columns, image = ops.im2col(x, (k, k + 1), d, p, s), integers(2, 3, 9, 11)
    module = einfuse.compile(columns)
    for k, d, p, s in [(1, 1, 0, 1), (3, 1, 1, 2), (2, 3, 2, 3)]:
        want, carrier = unfold(image, (k, k + 1), d, p, s), integers(k, d, p, s, 0)
        assert_array_equal(module(image, carrier), want)
    assert_array_equal(einfuse.compile(columns, {"window": carrier.shape})(image, carrier), want)
    with pytest.raises(einfuse.Error, match="stride must be positive"):
        module(image, integers(1, 1, 0, 0, 0))
    with pytest.raises(einfuse.Error, match="does not fit"):
        module(image, integers(10, 1, 0, 1, 0))


@pytest.mark.parametrize(("size", "share"), [(3, 1), (5, 1 / 3)])  # at 3, Winograd's transforms may be stored
@pytest.mark.parametrize("shapes", [None, {"x": (2, 16, 28, 28)}])
def test_im2col_into_a_matmul_stores_no_column_matrix(shapes, size, share):
    image, weights = integers(2, 16, 28, 28), integers(32, 16 * size * size)
    module = einfuse.compile(weights @ ops.im2col(ops.input("x", ["n", 16, "h", "w"]), size, padding=1), shapes)
    columns = unfold(image, size, 1, 1, 1)
    assert_allclose(module(image), weights @ columns, atol=0.01)  # Winograd's method is not exact
    workspace = module.workspace_bytes if shapes else module._executable.sized([image.shape]).arena_bytes
    assert workspace < columns.nbytes * share


X, IDS = ops.input("x", ["n", 4]), ops.input("ids", ["n"], "int8")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: X + integers(3), "cannot broadcast"),
        (lambda: X @ integers(5, 2), "cannot multiply"),
        (lambda: X + "1", "not str"),
        (lambda: IDS + 300, "out of bounds for int8"),
        (lambda: X.sum(2), "out of bounds"),
        (lambda: bool(X), "cannot branch"),
        (lambda: X.shape[0] // 0, "positive number"),
        (lambda: X.reshape(2.0, -1), "whole number"),
        (lambda: ops.input("y", [X.shape[0] + 1]), "a name or a number"),
        (lambda: ops.input("y", ["n + 1"]), "cannot name a size"),
        (lambda: ops.constant(["a"]), "not supported"),
        (lambda: ops.einstein("y[N] = z[N]", x=X), "undefined tensor z"),
        (lambda: ops.im2col(X, 3), "3 to 4 axes"),
        (lambda: ops.im2col(ops.input("y", [1, 8, 8]), 3, padding=-1), "negative"),
        (lambda: ops.im2col(ops.input("y", [1, 8, 8]), (3, 3, 3)), "one size or two"),
        (lambda: einfuse.compile([]), "no outputs"),
        (lambda: einfuse.compile({"y": 3}), "tensors of einfuse.ops"),
        (lambda: einfuse.compile(X + ops.input("x", [4])), "different inputs are named 'x'"),
        (lambda: einfuse.compile(X, {"y": [1, 4]}), "the inputs are: x"),
        (lambda: einfuse.compile(X, {"x": [1, 5]}), "cannot be"),
        (lambda: einfuse.compile([X, IDS], {"x": [1, 4], "ids": [2]}), "both 1 and 2"),
        (lambda: einfuse.compile(X.reshape(3, -1), {"x": [1, 4]}), "holds 4 elements"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(einfuse.Error, match=message):
        mistake()


def test_building_in_python_does_not_load_onnx():
    script = "import sys, einfuse; einfuse.compile(-einfuse.ops.input('x', [1])); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
