"""Arithmetic on sizes whose range is not known to fit in a word. What overflows becomes `OVERFLOW`, and stays so."""

from einfuse._runtime.native.language import native

OVERFLOW = 2**63 - 1
_SAFE_FACTOR = 2**31


@native
def plus(a: int, b: int) -> int:
    if max(a, b) == OVERFLOW or (a >= OVERFLOW - b if b > 0 else a <= -OVERFLOW - b):
        return OVERFLOW
    return a + b


@native
def times(a: int, b: int) -> int:
    """An empty axis empties a tensor, however long the others are."""
    if max(abs(a), abs(b)) < _SAFE_FACTOR or not a or not b:
        return a * b
    return OVERFLOW if abs(a) > (OVERFLOW - 1) // abs(b) else a * b


@native
def divide(a: int, b: int) -> int:
    """Floors. A divisor below 1 counts as 1."""
    if max(a, b) == OVERFLOW:
        return OVERFLOW
    return a // max(b, 1) if a >= 0 else ~(~a // max(b, 1))


@native
def modulo(a: int, b: int) -> int:
    return OVERFLOW if max(a, b) == OVERFLOW else a - divide(a, b) * max(b, 1)


@native
def least(a: int, b: int) -> int:
    return OVERFLOW if max(a, b) == OVERFLOW else min(a, b)
