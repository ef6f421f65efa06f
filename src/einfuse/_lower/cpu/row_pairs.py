"""A tensorized tile on a unit that multiplies two rows by two columns, in a vector of four lanes.

It starts as the unrolled code for the unit of one row. Two rows' accumulators for four columns then hold two such
squares instead, and are put back in order at the end. A last row without a partner stays as it is.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import TRUE
from einfuse._expr.scalar import Expr, Op
from einfuse._loops.ir import Dot, For, If, Lane, Load, Shuffle, Statement, Together, Word, Write
from einfuse._target.units import Unit

_QUAD, _PAIR = Lane(4, 4), Lane(2, 2)
_NOTHING = build.const(0, DType.INT32)


def in_row_pairs(lines: list[Statement], unit: Unit, rows: int, vectors: int) -> list[Statement]:
    """`rows` and `vectors` are the shape by which accumulators are numbered."""
    pairs: dict[tuple[Load, Load], None] = {}

    def visit(body: list[Statement]) -> list[Statement]:
        done: list[Statement] = []
        for is_update, run in itertools.groupby(body, _is_update):
            if is_update:
                done += regrouped([line for line in run if isinstance(line, Write)])
            else:
                done += [replace(x, body=visit(x.body)) if isinstance(x, For | If) else x for x in run]
        return done

    def regrouped(writes: list[Write]) -> list[Statement]:
        terms: dict[Load, list[tuple[Expr, Expr]]] = defaultdict(list)
        for write in writes:
            terms[write.place] += _terms(write.value)
        numbered = {total.indices[0].offset // _QUAD.width: total for total in terms}
        even = [
            number for number in numbered if number // vectors % rows % 2 == 0 and number // vectors % rows + 1 < rows
        ]
        own = [(numbered[number], numbered[number + vectors]) for number in even if number + vectors in numbered]
        pairs.update(dict.fromkeys(own))
        done: list[Statement] = []
        for step in range(0, max(map(len, terms.values())), 2):
            for upper, lower in own:
                (a, b), (c, d), (e, _), (f, _) = (
                    terms[total][at] if at < len(terms[total]) else (_NOTHING, _NOTHING)
                    for total in (upper, lower)
                    for at in (step, step + 1)
                )
                left = Shuffle(_two(a, c), _two(e, f), (0, 1, 2, 3), _QUAD)
                for total, picks in ((upper, (0, 4, 1, 5)), (lower, (2, 6, 3, 7))):
                    done.append(Write(total, Dot(left, Shuffle(b, d, picks, _QUAD), total, unit)))
        paired = {total for pair in own for total in pair}
        return done + [write for write in writes if write.place not in paired]

    work = visit(lines)
    orders = (0, 1, 4, 5), (2, 3, 6, 7)
    return work + [
        Together([Write(total, Shuffle(*pair, picks, _QUAD)) for total, picks in zip(pair, orders, strict=True)])
        for pair in pairs
    ]


def _is_update(line: Statement) -> bool:
    return isinstance(line, Write) and isinstance(line.value, Dot) and line.place.lane is _QUAD


def _terms(value: Expr) -> list[tuple[Expr, Expr]]:
    return [*_terms(value.args[2]), (value.args[0], value.args[1])] if isinstance(value, Dot) else []


def _two(first: Expr, second: Expr) -> Expr:
    """Two words as a vector."""
    if isinstance(first, Word) and isinstance(second, Word) and first.buffer is second.buffer:
        address, group = first.indices[0], 4 // first.buffer.dtype.bytes
        if second.indices[0] is address + group:
            return Word(first.buffer, address + _PAIR.index * group, TRUE, _PAIR, False)
    return Op("select", (build.less(_PAIR.index, 1), first, second), DType.INT32)
