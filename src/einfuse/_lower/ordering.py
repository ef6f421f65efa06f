"""Orders straight-line code for the processor: to hide latency, and to keep few values in registers."""

from collections import defaultdict
from functools import reduce

from einfuse._expr.scalar import Expr, Op, postorder
from einfuse._loops.ir import Load, Space, Statement, Together, Write
from einfuse._tensor.ir import Reducer
from einfuse._tensor.patterns import is_long_chain

_MOST_TOGETHER = 4


def interleaved(body: Expr, lines: list[Statement]) -> list[Statement]:
    """The code for distinct points of one stage, in groups if each is too long for the processor to look past."""
    if len(lines) < 2 or not is_long_chain(body) or not (writes := _writes(lines)):
        return lines
    return [Together(writes[start : start + _MOST_TOGETHER]) for start in range(0, len(writes), _MOST_TOGETHER)]


def by_last_load(lines: list[Statement]) -> list[Statement]:
    """Updates of totals, each as soon as its operands are loaded. A window then holds one input at a time."""
    loaded: dict[Expr, int] = {}

    def ready(write: Write) -> int:
        loads = [x for x in postorder([write.value]) if isinstance(x, Load) and x.buffer is not write.place.buffer]
        return max((loaded.setdefault(load, len(loaded)) for load in loads), default=0)

    writes = _writes(lines)
    only_totals = all(write.place.buffer.space is Space.STACK and not write.place.buffer.spare for write in writes)
    return [*sorted(writes, key=ready)] if writes and only_totals else lines


def with_shorter_chains(lines: list[Statement], reducer: Reducer) -> list[Statement]:
    """With few totals, each step would wait for the last: `t += a; t += b` becomes `t += a + b`."""
    terms: dict[Load, list[Expr]] = defaultdict(list)
    for write in _writes(lines):
        match write.value:
            case Op(name=reducer.value, args=(write.place, term)):
                terms[write.place].append(term)
            case _:
                return lines
    if not 0 < len(terms) <= _MOST_TOGETHER or any(isinstance(line, Together) for line in lines):
        return lines
    return [Write(total, reducer.combine(total, reduce(reducer.combine, found))) for total, found in terms.items()]


def _writes(lines: list[Statement]) -> list[Write]:
    """All the lines as writes, or none if some are not."""
    parts = [part for line in lines for part in (line.body if isinstance(line, Together) else [line])]
    writes = [part for part in parts if isinstance(part, Write)]
    return writes if len(writes) == len(parts) else []
