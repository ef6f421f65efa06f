"""NumPy's functions on tensors. Each module registers its own with `dispatch.implements`.

A function takes NumPy's arguments under NumPy's names. One that it does not declare is refused.
"""

from einfuse._frontends.python.vocabulary import (
    creation,
    editing,
    fourier,
    indexing,
    joins,
    numerical,
    products,
    reductions,
    shapes,
    sorting,
    special,
    ufuncs,
)

__all__ = ["creation", "fourier", "indexing", "joins", "numerical", "products", "reductions", "shapes", "sorting"]
__all__ += ["editing", "special", "ufuncs"]
