"""Each of NumPy's functions, judged by NumPy: with the sizes of a first call, and then with symbolic ones."""
# ruff: noqa: E501

import contextlib
import functools
import itertools
import warnings

import numpy as np
import pytest
from support.like_numpy import assert_same, check

import einfuse
from einfuse._frontends.python.functions import recording_of
from einfuse._frontends.python.vocabulary.elements import COMPOSED, DIRECT
from einfuse._tensor.interpreter import interpret


def operands(rows, columns):
    """x and y are float32, d float64, i int16, k indices, z complex, b a mask, v a row and h has NaN."""
    rng = np.random.default_rng(rows)
    x, y, d = rng.standard_normal((3, rows, columns))
    k, h = rng.integers(0, 4, columns), np.where(d > 0.8, np.nan, x)
    return x.astype("f4"), y.astype("f4"), d, (x * 3).astype("i2"), k, x + 1j * d, y > 0, d[0].astype("f4"), h


EXPRESSIONS = """
x + d, i * 2, i * 2.5, i / i.size, x * np.float64(2), b + b, b * 2, i // 2, 7 % (i | 1), -i, ~b, divmod(i, 3), x @ y.T
x**2, b**2, abs(x)**0.5, i**3, 2**k, i ** k, 2.0**x, i < 10**30, i > -40000, k.astype("u8") > i, x == y, x[0] != 0
x[1], x[-1, 2], x[1:, ::-1], x[::2, 1:-1:2], x[..., None, 0], x[-9:9], x[3:1], x[:-9:-2], x[1:][::-1][1:], x[0, 0, ...]
x[k], x[:, k], x[k, k], x[[0, -1]], x[k[:, None], k], x[1, k], x[None][0, :, k], x[k, None, k], x[1:, np.arange(3)]
x[b], x[b].sum() + x[2], x[b[:, 0]], x[:, b[0]].sum(1), np.nonzero(b), np.argwhere(b), x[b].mean(), x[b] * y[b], np.flatnonzero(i)
x.sum(), i.sum(0), b.sum(1), x.prod(1, keepdims=True), x.max((0, 1)), i.min(-1), b.all(0), x.any(), np.ptp(x, 0)
x.mean(0), i.mean(), x.var(1, ddof=1), i.std(0), z.var(), x.astype("f2").mean(1), x.sum(where=b), x.max(0, initial=0)
np.average(x, 1, abs(v)), np.count_nonzero(i, 0), x.argmax(), i.argmin(1), h.argmax(0, keepdims=True), i.sum(dtype="i1")
np.nansum(h, 0), np.nanmean(h, 1), np.nanmax(h, 0), np.nanstd(h), np.nancumsum(h), np.nan_to_num(h), np.fmin.reduce(h)
np.add.reduce(i), np.maximum.accumulate(h, 1), np.multiply.outer(v, k), np.logaddexp.reduce(x, 1), b.cumsum(), x.cumprod(0)
np.linalg.norm(x), np.linalg.norm(z, axis=1), np.linalg.norm(x, 1, 0), np.linalg.norm(v, np.inf), np.linalg.norm(v, 3)
x.reshape(-1), x.reshape((1, -1), order="F"), x.T.ravel(), x.flatten(), x[None].squeeze(), np.expand_dims(x, (0, -1))
np.moveaxis(x[None], 0, -1), x.swapaxes(0, 1), x.mT, np.flip(x), np.rot90(x, 3), np.broadcast_to(v, x.shape), x.view("i4")
np.lib.stride_tricks.sliding_window_view(x, (2, 3)), x.diagonal(1), np.diag(v, -1), x.trace(), np.atleast_3d(v)
np.concatenate([x, i]), np.concatenate([x, v], None), np.stack([x, y], -1), np.hstack([x, y]), np.vstack([x, v])
np.column_stack([v, k]), np.dstack([x, y]), np.append(v, 1), np.array([v[0], 2]), np.split(x, [1, 3], 1), np.array_split(v, 3)
np.pad(x, 1), np.pad(i, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4))), np.pad(x, (2, 1), "edge"), np.pad(v, 9, "reflect")
np.pad(x, 2, "wrap"), np.pad(v, 12, "symmetric"), np.tile(v, (2, 2)), x.repeat(2, 0), np.roll(x, (1, -9), (0, 1)), np.roll(x, k[0])
np.where(b, x, 0), np.where(i, 1, 2.0), np.select([b, x > 0], [x, i], 5), x.clip(-1, v), np.clip(i, None, 10**6), d.round(2)
x.take(k), np.take(x, k + 9, 1, mode="wrap"), np.take_along_axis(x, x.argsort(0), 0), np.take(np.arange(4.0), k), np.arange(4)[k]
np.dot(x, v), np.dot(2, i), v.dot(v), np.inner(x, y), np.outer(v, k), np.tensordot(x, y), np.vdot(z, z), b @ b.T, np.kron(x[:2], v)
np.einsum("ij,kj,k->i", x, d, y[:, 0]), np.einsum(x, [0, 1], z, [2, 1]), np.einsum("ii", x[:3, :3]), np.vecdot(z, x), z @ z.T
np.cross(x[:, :3], v[:3]), np.convolve(v, v[:2], "same"), np.correlate(v[:2], v, "same"), np.convolve(v[:3], v), np.cov(x), np.corrcoef(d), np.linalg.det(d @ d.T)
np.sort(x), np.sort(h, 0), i.argsort(kind="stable"), np.sort(x, None)[:3], i.ravel().argsort(kind="stable")[::-1][:4], np.sort(v)[-2:]
np.median(x, 1), np.median(i), np.median(h, 0), np.quantile(x, 0.3, 0), np.percentile(d, [10, 100], (0, 1), keepdims=True)
np.searchsorted(np.sort(v), x), np.digitize(x, [1, 0, -1]), np.interp(d, [-1, 0, 2], [3, 1, 2]), np.isin(i, k), np.histogram(d, 3)
np.unique(i, return_counts=True), np.bincount(k), np.bincount(k, v, 9), np.histogram(x, [-1, 0, 0.5])
np.diff(x, 2), np.diff(b, axis=0, prepend=True), np.gradient(x, 0.5), np.trapezoid(x), np.polyval([1, 2, 3], x), np.sinc(x), np.isclose(x, x + y / 1e5)
np.zeros_like(i), np.ones(x.shape), np.full_like(x, v[0]), np.arange(len(x), 0, -2), np.linspace(0, 1, len(v)), np.eye(len(x), k=1), np.hanning(len(v))
np.tril(x), np.triu(i, 1), np.meshgrid(v, k[:2]), np.indices(x.shape), np.asarray(x, "f8"), x.shape, x / np.sqrt(len(x)), x * len(v) ** -0.5
z * z.conj(), z / (x + 1j), 2 / z, z * x, abs(z), np.exp(1j * x), np.sqrt(z), np.log(z), z**3, z**0.5, np.angle(z), z.real, z.imag, z.sum(0), z == z, np.sin(z), z[1:, k]
np.unravel_index(x.argmax(), x.shape), np.ravel_multi_index((k, k), (4, 5)), x.flat[1::2], x[np.ix_(k, k)], np.resize(v, (3, 3)), np.choose(b, [1, x])
np.delete(x, -1, 0), np.delete(v, [0, 2]), np.insert(x, 1, 5, 1), np.block([[x, y], [v, v]]), np.r_[0, v], np.c_[v, k], np.ogrid[: len(x), -1:1:3j], np.mgrid[: len(x), :2]
np.nanmedian(h, 0), np.nanpercentile(h, [10, 50], 1), np.quantile(i, 0.4, method="higher"), np.nanargmax(h), np.lexsort((v, k)), np.piecewise(v, [v < 0], [abs, 1])
np.gradient(d, np.arange(len(x)) ** 2, axis=0, edge_order=2), np.unwrap(d * 5), np.tan(z), np.vander(v, 3), np.linalg.norm(x, 1), np.modf(d), np.array_equal(x, y)
np.histogram(i, 7, density=True), np.histogram2d(x[0], x[1], (2, 3)), np.linalg.matrix_power(d[:3, :3], 5), np.ediff1d(k, 9), x.astype("f8", order="C")
np.fft.fft(x), np.fft.ifft(z, 4, 0, "ortho"), np.fft.rfft(d, norm="forward"), np.fft.irfft(z), np.fft.fftshift(x), np.fft.fftfreq(len(v), 0.5)
np.fft.fft2(z[:4, :4]), np.fft.irfft2(np.fft.rfft2(x[:4, :5]), (4, 5)), np.fft.ifftshift(v), np.fft.rfftfreq(len(x))
""".strip().splitlines()


@pytest.mark.parametrize("text", EXPRESSIONS, ids=lambda text: text[:24])
def test_functions(text):
    function = eval(f"lambda x, y, d, i, k, z, b, v, h: ({text})")
    with warnings.catch_warnings(action="ignore"):
        check(function, operands(4, 5), operands(6, 7), operands(5, 8))


WRITES = """
u[1:-1, ::2] = 3; u[0] += v; u[:, -1] = u[:, 0]; u[::-1, 1] = x[:, 2]; u[1, 1] = 9; u[1:] = u[:-1]
w = u[1:]; w *= 2; t = w.T[::2]; t[0] = -1; u += 1; u = np.concatenate([u, w])
w = u.reshape(-1); w[::3] = 0; u[0] = 1; u = u.sum() + w
u[b] = 0; u[x > 1] *= 2; u[b[:, 0]] = v; u[k[:1], 1:] = 7.9; u[[0, 1], [1, 2]] += 1
np.add.at(u, k, 1); np.maximum.at(u, (k, k), v); np.add(x, y, out=u, where=b); np.multiply(u, d, out=u)
s = u[0, 0]; t = s; t += 1; u[0] = 5; u = u * s
u = np.zeros(x.shape); u[1:] = x[:-1]; u[0, :2] = [1, 2]; u += y
u = np.empty((2, 3), int); u[:] = i[:2, :3] * 1.5; a = np.arange(3.0); a += v[:3]; u = u + a
u = z.copy(); u.real = 1; u.imag[0] *= 2; u[1] = x[0]
u.sort(0); np.fill_diagonal(u, 0); np.copyto(u, y, where=b); np.put_along_axis(u, x.argmax(1)[:, None], 8, 1); np.clip(u, 0, 1, out=u)
w = np.asarray(u); w[0] = 0; c = np.array(u); c[1] = 0; p, q = np.split(u, [2]); q -= 1; u.astype("f4")[0] = 4
u.flat[::3] += 1; np.put(u, [0, 5], 7); np.putmask(u, b, y); u[np.diag_indices(3)] = np.nan; np.nan_to_num(u, copy=False)
[u.__setitem__(t, u[t - 1] * 0.5 + x[t]) for t in range(1, len(x))]
""".strip().splitlines()


@pytest.mark.parametrize("text", WRITES, ids=lambda text: text[:24])
def test_writes_and_views(text):
    scope = {"np": np, "__name__": "authors"}
    exec(f"def function(x, y, d, i, k, z, b, v, h): u = x.copy(); {text}; return u", scope)
    check(scope["function"], operands(4, 5), operands(6, 7))


def test_values_on_the_edges_of_bins():
    check(lambda x: np.histogram(x, 6)[0], *((np.arange(-n, 9, dtype="f4"),) for n in range(1, 30)))


def test_functions_of_scipy():
    special = pytest.importorskip("scipy.special")
    x = operands(4, 5)[0]
    check(
        lambda x: (
            special.softmax(x, 1),
            special.log_softmax(x),
            special.logsumexp(x, 0),
            special.xlogy(x > 0, abs(x)),
        ),
        (x,),
    )


UFUNCS = [getattr(np, name) for name in DIRECT | COMPOSED if hasattr(np, name)]
FLOATS = [0.0, -0.0, 0.5, -0.75, 1, -1, 2, -3, 7.25, 100, 1e-3, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtypes", ["f4 f4", "f8 i4", "f2 f2", "i1 u1", "i8 u8", "? ?"])
def test_every_ufunc_at_its_special_values(dtypes):
    def samples(dtype):
        return np.array(FLOATS, dtype) if dtype[0] == "f" else np.array([0, 1, 2, 7, 63, 127, -1, -128]).astype(dtype)

    pairs = [x.ravel() for x in np.meshgrid(*map(samples, dtypes.split()))]
    cases = {}
    for ufunc in UFUNCS:
        with np.errstate(all="ignore"), contextlib.suppress(TypeError):
            cases[ufunc] = ufunc(*pairs[: ufunc.nin])
    if dtypes[0] != "f":
        del cases[np.reciprocal]  # that of 0 is unspecified
    for got, (ufunc, want) in zip(
        einfuse.jit(lambda *x: [f(*x[: f.nin]) for f in tuple(cases)])(*pairs), cases.items(), strict=True
    ):
        tolerance = 8 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
        compare = (
            functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance / 64)
            if tolerance
            else np.testing.assert_array_equal
        )
        compare(got, want, err_msg=ufunc.__name__, strict=True)


def test_types_are_numpy_s():
    """No code is needed to see a type."""
    kinds = [np.ones(2, name) for name in ["?", "i1", "u1", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]]
    for a, b in itertools.product(kinds, [*kinds, True, 2, 2.0, 2j, np.float32(2), np.int64(2)]):
        for function in (np.add, np.divide, np.equal, np.dot, lambda a, b: np.where([True, False], a, b)):
            assert function(einfuse.ops.constant(a), b).dtype == function(a, b).dtype, (function, a, b)


def test_every_slice():
    x, ends = np.arange(5), [None, -7, -5, -2, 0, 1, 5, 7]
    slices = [slice(*bounds) for bounds in itertools.product(ends, ends, [1, 3, -1, -2])]
    symbolic = einfuse.ops.input("x", ["n"], "int64")
    program = recording_of([symbolic[part] for part in slices]).program({})
    for n in (0, 1, 5):
        assert_same(list(interpret(program, {"x": x[:n]}).values()), [x[:n][part] for part in slices])
