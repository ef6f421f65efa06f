"""Ufuncs of complex numbers, in terms of their real and imaginary parts."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from einfuse._frontends.python.dispatch import Value, xp
from einfuse._frontends.python.known import known_value
from einfuse._frontends.python.operands import from_parts, is_complex, parts_of
from einfuse._frontends.python.tensor import Tensor

_LARGEST_EXPANDED_POWER = 100


def multilinear(function: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    """A product of real operands, on any: a term for each choice of parts, times `i` for each imaginary one."""
    if not any(map(is_complex, operands)):
        return function(*operands)
    terms: tuple[list[Tensor], list[Tensor]] = [], []
    for choice in itertools.product(*(enumerate(parts_of(x)) for x in operands)):
        turns, term = sum(place for place, _ in choice), function(*(part for _, part in choice))
        terms[turns % 2].append(-term if turns % 4 >= 2 else term)
    return from_parts(*(functools.reduce(operator.add, side) for side in terms))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Smith's method, which does not overflow on the way."""
    (p, q), (c, d) = parts_of(a), parts_of(b)
    is_wide = abs(c) >= abs(d)
    large, small = xp.where(is_wide, c, d), xp.where(is_wide, d, c)
    ratio = xp.where(small == 0, 0, small / large)
    scale = xp.where(large == 0, 0, large + small * ratio)
    real = xp.where(is_wide, p + q * ratio, p * ratio + q)
    return from_parts(real / scale, xp.where(is_wide, q - p * ratio, q * ratio - p) / scale)


def _exp(z: Tensor) -> Tensor:
    x, y = parts_of(z)
    size = xp.exp(x)
    return from_parts(size * xp.cos(y), xp.where(y == 0, y, size * xp.sin(y)))


def _log(z: Tensor) -> Tensor:
    return from_parts(xp.log(abs(z)), xp.angle(z))


def _sqrt(z: Tensor) -> Tensor:
    x, y = parts_of(z)
    large = xp.sqrt(abs(x) / 2 + abs(z) / 2)
    small = xp.where(large == 0, 0, abs(y) / (2 * large))
    return from_parts(xp.where(x < 0, small, large), xp.copysign(xp.where(x < 0, large, small), y))


def _tanh(z: Tensor) -> Tensor:
    x, y = parts_of(z)
    t, u = xp.tanh(x), xp.tan(y)
    return _divide(from_parts(t, u), from_parts(xp.ones_like(t), t * u))


def _power(base: Tensor, exponent: Tensor) -> Value:
    known = None if exponent.ndim else known_value(exponent._parts)
    if known is None or known.imag or not known.real.item().is_integer() or abs(known) > _LARGEST_EXPANDED_POWER:
        return xp.where(base == 0, xp.where(exponent == 0, 1, 0 * base), _exp(exponent * _log(base)))
    count = int(known.real)
    result = base if count else xp.ones_like(base)
    for bit in f"{abs(count):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return 1 / result if count < 0 else result


def _on_each_part(name: str) -> Callable[..., Tensor]:
    return lambda *operands: from_parts(*map(getattr(xp, name), *map(parts_of, operands)))


def _of_both_parts(name: str, join: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: join(*map(getattr(xp, name), *map(parts_of, operands)))


def _from_both(function: Callable[[Value, Value], tuple[Value, Value]]) -> Callable[[Tensor], Tensor]:
    return lambda z: from_parts(*function(*parts_of(z)))


COMPLEX: dict[str, Callable[..., Value]] = {
    **{name: _on_each_part(name) for name in ("add", "subtract", "negative", "positive", "rint")},
    **{name: _of_both_parts(name, operator.or_) for name in ("not_equal", "isnan", "isinf")},
    **{name: _of_both_parts(name, operator.and_) for name in ("equal", "isfinite")},
    "multiply": lambda a, b: multilinear(operator.mul, [a, b]),
    "square": lambda z: z * z,
    "divide": _divide,
    "reciprocal": lambda z: 1 / z,
    "conjugate": _from_both(lambda x, y: (x, -y)),
    "absolute": lambda z: xp.hypot(*parts_of(z)),
    "sign": lambda z: xp.where(z == 0, 0, z / abs(z)),
    "exp": _exp,
    "log": _log,
    "log2": lambda z: _log(z) / math.log(2),
    "log10": lambda z: _log(z) / math.log(10),
    "sqrt": _sqrt,
    "power": _power,
    "sin": _from_both(lambda x, y: (xp.sin(x) * xp.cosh(y), xp.cos(x) * xp.sinh(y))),
    "cos": _from_both(lambda x, y: (xp.cos(x) * xp.cosh(y), -xp.sin(x) * xp.sinh(y))),
    "tan": lambda z: -1j * _tanh(1j * z),
    "tanh": _tanh,
    "sinh": _from_both(lambda x, y: (xp.sinh(x) * xp.cos(y), xp.cosh(x) * xp.sin(y))),
    "cosh": _from_both(lambda x, y: (xp.cosh(x) * xp.cos(y), xp.sinh(x) * xp.sin(y))),
}
