"""Orders straight-line code for the processor: to hide latency, and to keep few values in registers."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from einfuse._expr.build import apply
from einfuse._expr.scalar import Expr, Op, postorder
from einfuse._loops.ir import Load, Statement, Together, Write
from einfuse._lower.reductions import combined
from einfuse._tensor.ir import Reducer

_MOST_TOGETHER = 4


def interleaved(lines: list[Statement], most: int = _MOST_TOGETHER) -> list[Statement]:
    """The code for distinct points of one stage, each too long for the processor to look past, in groups."""
    if len(lines) < 2 or not (writes := _writes(lines)):
        return lines
    return [Together(writes[start : start + most]) for start in range(0, len(writes), most)]


def by_last_load(lines: list[Statement]) -> list[Statement]:
    """Updates of accumulators, each as soon as its operands are loaded. A window then holds one input at a time."""
    loaded: dict[Expr, int] = {}

    def ready(write: Write) -> int:
        loads = [
            x for x in postorder([write.value], _operands) if isinstance(x, Load) and x.buffer is not write.place.buffer
        ]
        return max([loaded.setdefault(load, len(loaded)) for load in loads], default=0)

    writes = _writes(lines)
    return [*sorted(writes, key=ready)] if len({write.place.buffer for write in writes}) == 1 else lines


def with_shorter_chains(lines: list[Statement], reducer: Reducer) -> list[Statement]:
    """With few accumulators, each step would wait for the last: `t += a; t += b` becomes `t += a + b`."""
    writes = [line for line in lines if isinstance(line, Write)]
    if len(writes) < len(lines) or not 0 < len({write.place for write in writes}) <= _MOST_TOGETHER:
        return lines
    terms: dict[Load, list[Expr]] = defaultdict(list)
    for write in writes:
        match write.value:
            case Op(name=reducer.value, args=(write.place, term)):
                terms[write.place].append(term)
            case Op(name="fma", args=(a, b, write.place)):
                terms[write.place].append(apply("mul", a, b))
            case _:
                return lines
    combine = partial(combined, reducer)
    return [Write(total, combine(total, reduce(combine, found))) for total, found in terms.items()]


def _operands(node: Expr) -> Sequence[Expr]:
    return () if isinstance(node, Load) else node.args


def _writes(lines: list[Statement]) -> list[Write]:
    """All the lines as writes, or none if some are not."""
    parts = [part for line in lines for part in (line.body if isinstance(line, Together) else [line])]
    writes = [part for part in parts if isinstance(part, Write)]
    return writes if len(writes) == len(parts) else []
