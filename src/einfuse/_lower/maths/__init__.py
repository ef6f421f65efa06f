"""Every float32 and float64 function as inline polynomials, since LLVM's own are a scalar call for each lane.

Arguments that are rare and hard go to the C library, by `Rarely`. Nothing here needs `fma` to be fused, since some
targets lack the instruction. docs/numerics.md states the errors.
"""

from collections.abc import Callable

from einfuse._expr.scalar import Expr
from einfuse._lower.maths import exponentials, powers, trigonometry

INLINE: dict[str, Callable[..., Expr]] = {
    **{name: getattr(exponentials, name) for name in ("exp", "decay", "expm1", "log", "log1p", "erf")},
    **{name: getattr(exponentials, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    "pow": powers.power,
    "rem": powers.remainder,
    "mod": powers.modulo,
}
