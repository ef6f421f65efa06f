"""Discrete Fourier transforms in O(n log n). A last axis of 2 holds complex numbers, and one of 1 real ones.

A length that is a number is split by Cooley and Tukey's rule into radices of about 32, each of which is a product with
a small table. Any other, and one with a large prime factor, becomes a convolution by Bluestein's algorithm.

Between the stages the parts come first and the transformed axis last.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.build import apply, index_value
from einfuse._expr.index import ONE, Index, IndexLike, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import concat
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.control import loop
from einfuse._ops.scalars import add, div, mul, number, sub
from einfuse._ops.views import narrow, reshape, transpose
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor

_Complex = tuple[Expr, Expr]
_RADIX = 32
_LONGEST_TABLE = 128  # up to here, one product beats two and their twiddle factors
_MOST_BITS = 48


def dft(g: Builder, x: Tensor, axis: int, length: Index, inverse: bool, onesided: bool) -> Tensor:
    """`x` is cut or zero-padded to `length`. With `onesided`, the signal is real and only half its spectrum is held.

    The inverse is divided by `length`.
    """
    axis = axis_of(axis, x.rank)
    if axis == x.rank - 1 or x.shape[-1].value not in (1, 2):
        raise ProgramError(f"the last axis of {list(x.shape)} must hold the 1 or 2 parts of a number")
    (length,) = g.resolve([length])
    g.require(length - 1, "the length must be positive, not {}", length)
    half, is_real, sign = length // 2 + 1, onesided and inverse, 1 if inverse else -1
    places = [x.rank - 1, *range(axis), *range(axis + 1, x.rank - 1), axis]
    moved = transpose(g, widen(g, x), places)
    terms = minimum(moved.shape[-1], half if is_real else length)

    def term(i: Shape) -> Expr:
        value = build.when(build.less(i[-1], terms), moved[i], 0)
        # The missing half is the conjugate of this one, so it only doubles the real part of the result.
        return build.select(build.equal(2 * i[-1] % length, 0), value, mul(value, 2)) if is_real else value

    z: Tensor = g.compute("signal", (*moved.shape[:-1], length), term)
    count = half if onesided and not inverse else length
    if length.value is None:
        z = _of_any_length(g, z, sign, count)
    elif max(_factors(length.value), default=1) > _LONGEST_TABLE:
        z = _of_awkward_length(g, z, sign, count.hi)
    else:
        z = _mixed_radix(g, z, sign, count.hi, 2 - is_real)

    def result(i: Shape) -> Expr:
        value = z[[i[place] for place in places]]
        return div(value, number(length, z.dtype)) if inverse else value

    return cast(g, g.compute("spectrum", (*replaced(x.shape[:-1], axis, count), 2 - is_real), result), x.dtype)


def stft(g: Builder, x: Tensor, step: Index, length: Index, window: Tensor | None, onesided: bool) -> Tensor:
    """The transform of each frame of `x`, which is [batch, samples, parts]."""
    check_rank(x, 3, 3)
    g.require(step - 1, "the step must be positive, not {}", step)
    g.require(x.shape[1] - length, "a frame of {} does not fit in a signal of {}", length, x.shape[1])
    if window is not None:
        g.equate_shapes(window.shape, [length], "the window and a frame")

    def frame(i: Shape) -> Expr:
        sample = x[i[0], i[1] * step + i[2], i[3]]
        return sample if window is None else mul(sample, window[i[2]])

    frames = g.compute("frames", [x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]], frame)
    return dft(g, frames, 2, length, inverse=False, onesided=onesided)


def _factors(n: int) -> list[int]:
    """The primes, in ascending order; those beyond any table are left as one."""
    found = []
    for prime in range(2, _LONGEST_TABLE + 1):
        while n % prime == 0:
            found.append(prime)
            n //= prime
    return found + [n] * (n > 1)


def _radices(n: int) -> list[int]:
    radices = [1] * (1 if n <= _LONGEST_TABLE else math.ceil(math.log2(n) / math.log2(_RADIX)))
    for prime in reversed(_factors(n)):
        radices[radices.index(min(radices))] *= prime
    return [radix for radix in radices if radix > 1] or [1]


def _roots(steps: Array, n: int) -> Array:
    """`exp(2 pi i steps / n)`, exact on the axes."""
    steps = steps % n
    return np.where(4 * steps % n, np.exp(2j * np.pi / n * steps), np.array([1, 1j, -1, -1j])[4 * steps // n])


def _constant(name: str, values: Array, dtype: DType) -> Tensor:
    return Constant(name, np.stack([values.real, values.imag]).astype(dtype.numpy))


def _at(z: Tensor, i: Sequence[IndexLike]) -> _Complex:
    return z[(0, *i)], build.const(0, z.dtype) if z.shape[0] is ONE else z[(1, *i)]


def _times(a: _Complex, b: _Complex) -> _Complex:
    return sub(mul(a[0], b[0]), mul(a[1], b[1])), add(mul(a[0], b[1]), mul(a[1], b[0]))


def _complex(g: Builder, name: str, shape: Sequence[IndexLike], body: Callable[[Shape], _Complex]) -> Tensor:
    return g.compute(name, (2, *shape), lambda i: build.select(build.less(i[0], 1), *body(i[1:])))


def _scaled(g: Builder, z: Tensor, factors: Tensor, length: IndexLike) -> Tensor:
    """The products with `factors`, which span the last axes. The very last is cut or zero-padded to `length`."""

    def body(i: Shape) -> _Complex:
        real, imaginary = _times(_at(z, i), _at(factors, i[z.rank - factors.rank :]))
        is_inside = build.less(i[-1], z.shape[-1])
        return build.when(is_inside, real, 0), build.when(is_inside, imaginary, 0)

    return _complex(g, "twiddled", (*z.shape[1:-1], length), body)


def _by_table(g: Builder, z: Tensor, axis: int, sign: int, count: int, parts: int) -> Tensor:
    """The first `count` results along one axis."""
    n = z.shape[axis].hi
    roots = _roots(sign * np.outer(np.arange(n), np.arange(count)), n)
    matrix = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]])
    table = Constant("roots", matrix[:parts, : z.shape[0].hi].astype(z.dtype.numpy))

    def term(i: Shape, k: Shape) -> Expr:
        return mul(z[(k[0], *replaced(i, axis, k[1])[1:])], table[i[0], k[0], k[1], i[axis]])

    return g.reduce("dft", (parts, *replaced(z.shape, axis, count)[1:]), [z.shape[0], n], Reducer.SUM, term)


def _mixed_radix(g: Builder, z: Tensor, sign: int, count: int, parts: int = 2) -> Tensor:
    n, first = z.shape[-1].hi, z.rank - 1
    *radices, _ = _radices(n)
    for radix in radices:
        z = _by_table(g, reshape(g, z, (*z.shape[:-1], radix, n // radix)), z.rank - 1, sign, radix, 2)
        twiddles = _roots(sign * np.outer(np.arange(radix), np.arange(n // radix)), n)
        n //= radix
        z = _scaled(g, z, _constant("twiddles", twiddles, z.dtype), n)
    z = _by_table(g, z, z.rank - 1, sign, -(-count // math.prod(radices)), parts)
    z = transpose(g, z, [*range(first), *reversed(range(first, z.rank))])
    return narrow(g, reshape(g, z, (*z.shape[:first], product(z.shape[first:]))), first, 0, count)


def _of_awkward_length(g: Builder, z: Tensor, sign: int, count: int) -> Tensor:
    n = z.shape[-1].hi
    size = min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = _roots(sign * np.arange(n) ** 2, 2 * n)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()) / size
    factors = _constant("chirp", chirp, z.dtype)
    spectrum = _mixed_radix(g, _scaled(g, z, factors, size), -1, size)
    filtered = _scaled(g, spectrum, _constant("response", response, z.dtype), size)
    return _scaled(g, _mixed_radix(g, filtered, 1, count), factors, count)


def _circle(g: Builder, count: Index, steps: Callable[[Expr], Expr], n: Index, dtype: DType) -> Tensor:
    """`exp(2 pi i steps(k) / n)` for each `k` below `count`, computed during the run."""

    def body(i: Shape) -> Expr:
        turns = div(build.cast(steps(index_value(i[1])), DType.FLOAT64), number(n, DType.FLOAT64))
        return build.cast(apply("cos", mul(sub(turns, div(number(i[0], DType.FLOAT64), 4)), 2 * math.pi)), dtype)

    return g.compute("roots", [2, count], body)


def _of_any_length(g: Builder, z: Tensor, sign: int, count: Index) -> Tensor:
    """The convolution's transforms are loops of radix 2 in Pease's form, where every trip has the same geometry.

    The forward one leaves its results in bit-reversed order, which is how the inverse takes them.
    """
    *batch, n = z.shape[1:]
    one = build.const(1, DType.INT64)

    def is_short(_: Shape, k: Shape) -> Expr:
        return build.cast(apply("lt", apply("shl", one, index_value(k[0])), index_value(n)), DType.INT64)

    bits = g.reduce("bits", [], [_MOST_BITS], Reducer.SUM, is_short)[()]
    half, trips = g.measure(apply("shl", one, bits)), g.measure(bits) + 1
    g.require(half - n, "a transform of {} elements is too long", n)
    chirp = _circle(g, n, lambda k: mul(apply("rem", mul(k, k), index_value(2 * n)), sign), 2 * n, z.dtype)
    roots = _circle(g, half, lambda k: apply("neg", k), 2 * half, z.dtype)

    def response(i: Shape) -> _Complex:
        distance = minimum(i[1], 2 * half - i[1])
        real, imaginary = (build.when(build.less(distance, n), part, 0) for part in _at(chirp, [distance]))
        return real, apply("neg", imaginary)

    def twiddles(level: Expr, sign: int) -> Tensor:
        def root(i: Shape) -> _Complex:
            place = apply("and", index_value(i[0]), apply("shl", apply("neg", one), level))
            real, imaginary = _at(roots, [build.lookup(place, half)])
            return real, mul(imaginary, -sign)

        return _complex(g, "twiddles", [half], root)

    def forward(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (old,), factors = states, twiddles(trip[()], -1)

        def butterfly(i: Shape) -> _Complex:
            a, b = (_at(old, [i[0], i[1] + side * half]) for side in (0, 1))
            turned = _times((sub(a[0], b[0]), sub(a[1], b[1])), _at(factors, i[1:2]))
            real, imaginary = (build.select(build.less(i[2], 1), add(a[n], b[n]), turned[n]) for n in (0, 1))
            return real, imaginary

        return [reshape(g, _complex(g, "butterfly", [old.shape[1], half, 2], butterfly), old.shape)]

    def backward(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (old,), factors = states, twiddles(sub(index_value(trips - 1), trip[()]), 1)

        def butterfly(i: Shape) -> _Complex:
            a, b = _at(old, [i[0], 2 * i[2]]), _times(_at(old, [i[0], 2 * i[2] + 1]), _at(factors, i[2:]))
            real, imaginary = (add(a[n], mul(b[n], number(1 - 2 * i[1], z.dtype))) for n in (0, 1))
            return real, imaginary

        return [reshape(g, _complex(g, "butterfly", [old.shape[1], 2, half], butterfly), old.shape)]

    rows = product(batch)
    signals = reshape(g, _scaled(g, z, chirp, 2 * half), [2, rows, 2 * half])
    (spectra,) = loop(g, trips, [concat(g, [signals, _complex(g, "response", [1, 2 * half], response)], 1)], forward)
    gains = g.compute("gains", [2, 2 * half], lambda i: div(spectra[i[0], rows, i[1]], number(2 * half, z.dtype)))
    (filtered,) = loop(g, trips, [_scaled(g, narrow(g, spectra, 1, 0, rows), gains, 2 * half)], backward)
    return _scaled(g, narrow(g, reshape(g, filtered, [2, *batch, 2 * half]), z.rank - 1, 0, count), chirp, count)
