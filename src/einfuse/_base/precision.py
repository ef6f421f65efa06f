"""How much accuracy a user lets the contractions of a float32 program trade for speed."""

import enum

from einfuse._base.errors import InputError


class Precision(enum.IntEnum):
    """Each permits what those before it do. Tuning records store the values."""

    HIGHEST = 0
    HIGH = 1  # three products of bfloat16 parts
    MEDIUM = 2  # operands rounded to bfloat16

    def __str__(self) -> str:
        return self.name.lower()

    @staticmethod
    def of(name: object) -> "Precision":
        for precision in Precision:
            if name == str(precision):
                return precision
        raise InputError(f'precision must be "highest", "high" or "medium", not {name!r}')
