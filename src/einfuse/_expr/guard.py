"""Facts about sizes that could not be proved, and so are checked at each call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from einfuse._expr.index import Index, Var


@dataclass(frozen=True)
class Guard:
    """Holds if `nonneg >= 0`. `message` says what is wrong otherwise; each `{}` in it takes one of `shown`."""

    nonneg: Index
    message: str
    shown: tuple[Index, ...] = ()

    def complaint(self, value_of: Callable[[Var], int]) -> str:
        return self.filled(index.evaluate(value_of) for index in self.shown)

    def filled(self, values: Iterable[object]) -> str:
        first, *pieces = self.message.rsplit("{}", len(self.shown))
        return first + "".join(f"{value}{piece}" for value, piece in zip(values, pieces, strict=True))
