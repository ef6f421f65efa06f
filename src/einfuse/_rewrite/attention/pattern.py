"""Finds sums that a softmax weights, by what their stages compute."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import Axis, Index
from einfuse._expr.mapper import Mapper, ReadRule
from einfuse._expr.scalar import Const, Expr, Op, Read, Source, reads_in
from einfuse._rewrite.affine import inlined
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.ir import Program, Reducer, Stage, Tensor, ancestors, tensor_of
from einfuse._tensor.patterns import consumers_of

_DEPTH = 8  # stages from the weighted sum back to the first scores


@dataclass(frozen=True)
class WeightedSoftmax:
    """`weighted` sums `weight * value` over `key`. All expressions are over its axes, which are `rows` and `column`.

    `weight` is the read `term`, which is `exp(logit - max(logit))`, times or over something of the row alone, such as
    the read `total` of the terms. `scores` are the stages of that size on the way to the logits. If it `is_safe`, a row
    of -inf has terms of 0, and else of NaN. If it `clears_nan`, a weight that is NaN counts as 0.
    """

    weighted: Stage
    rows: tuple[Axis, ...]
    column: Axis
    value: Expr
    weight: Expr
    term: Read
    total: Read
    logit: Expr
    scores: frozenset[Source]
    is_safe: bool
    clears_nan: bool
    origins: tuple[str, ...]

    @property
    def key(self) -> Axis:
        return self.weighted.reduce_axes[0]

    @property
    def denominator(self) -> Stage:
        assert isinstance(self.total.source, Stage)
        return self.total.source

    def normalized(self, sums: Expr, total: Expr, read: ReadRule) -> Expr:
        """The result, given the sums of `term * value` and of `term`. `read` gives any other operand."""
        one = build.const(1, DType.FLOAT32)
        result, share = (Mapper({}, read, {self.term: x, self.total: total}).expr(self.weight) for x in (sums, one))
        return build.select(build.apply("ne", share, share), 0, result) if self.clears_nan else result


def find_softmaxes(program: Program) -> Iterator[WeightedSoftmax]:
    consumers = consumers_of(program.tensors)
    for output in program.outputs:
        consumers[output.tensor].append(output.tensor)  # so that no result counts as private
    for stage in program.tensors:
        found = contraction_of(stage)
        if found and found.factors and stage.dtype is DType.FLOAT32 and len(found.stage.reduce_axes) == 1:
            for weight, value in (found.factors, found.factors[::-1]):
                if softmax := _match(found.stage, weight, value, consumers, program.tensors):
                    yield softmax
                    break


def _opened(value: Expr) -> Expr:
    is_plain = isinstance(value, Read) and isinstance(value.source, Stage) and value.source.reducer is None
    return inlined(value) if isinstance(value, Read) and is_plain else value


def _is_op(value: Expr, *names: str) -> bool:
    return isinstance(value, Op) and value.name in names


def _reduced(value: Expr, key: Axis, *reducers: Reducer) -> Expr | None:
    """The term, if the value is a read of such a reduction over all the keys."""
    if not (isinstance(value, Read) and isinstance(source := value.source, Stage) and source.reducer in reducers):
        return None
    is_whole = [axis.extent for axis in source.reduce_axes] == [key.extent]
    point = (*value.indices, key.index)
    return Mapper(dict(zip(source.all_axes, point, strict=True))).expr(source.body) if is_whole else None


def _match(
    stage: Stage, factor: Expr, value: Expr, consumers: Mapping[Tensor, list[Tensor]], order: Sequence[Tensor]
) -> WeightedSoftmax | None:
    (key,), columns = stage.reduce_axes, [axis for axis in stage.axes if axis not in factor.vars]
    if len(columns) != 1 or not isinstance(factor, Read):
        return None
    weight = _opened(factor)
    match weight:
        case Op(name="select", args=(Op(name="ne", args=(a, b)), Const(value=0), c)) if a is b is c:
            weight, clears_nan = c, True
        case _:
            weight, clears_nan = factor if _is_op(weight, "exp") else weight, False
    moving = [arg for arg in weight.args if key in arg.vars] if _is_op(weight, "mul", "div") else [weight]
    term = moving[0]
    if len(moving) > 1 or not isinstance(term, Read) or (_is_op(weight, "div") and term is not weight.args[0]):
        return None
    match _opened(term):
        case Op(name="exp", args=(Op(name="sub", args=(logit, shift)),)) if key not in shift.vars:
            shift = _opened(shift)
        case _:
            return None
    match shift:
        case Op(name="select", args=(Op(name="eq", args=(a, Const(value=low))), Const(value=0), b)) if a is b:
            greatest, is_safe = a if low == -math.inf else shift, True
        case _:
            greatest, is_safe = shift, False
    terms = tensor_of(term)
    totals = [x for x in consumers[terms] if isinstance(x, Stage) and x.reducer and x is not stage]
    if _reduced(greatest, key, Reducer.MAX_ANY, Reducer.MAX) is not logit or len(totals) != 1:
        return None
    own = totals[0].body
    plane = {*stage.all_axes} - {*columns}
    if not isinstance(own, Read) or not _covers(term, plane):
        return None
    place = {index.atom: at for index, at in zip(own.indices, term.indices, strict=True)}
    total = Read(totals[0], tuple(place.get(axis, key.index) for axis in totals[0].axes))
    if _reduced(total, key, Reducer.SUM) is not term or key in total.vars:
        return None

    def through_total(source: Source, indices: tuple[Index, ...]) -> Expr:
        read = Read(source, indices)
        follows = isinstance(source, Stage) and source.reducer is None and totals[0] in source.operands
        return inlined(read) if follows else read

    weight = Mapper({}, through_total).expr(weight)
    inside = _private(stage, totals[0], consumers)
    assert isinstance(greatest, Read)
    is_later = order.index(totals[0]) > order.index(stage)
    needed = {terms, tensor_of(greatest), tensor_of(factor), *totals}
    others = {tensor_of(read) for read in reads_in(weight) + reads_in(value) if read is not term and read is not total}
    if not needed <= inside | {totals[0]} or (not is_later and not set(consumers[totals[0]]) <= inside):
        return None
    if others & needed or (clears_nan and total not in reads_in(weight)):
        return None
    scores = _scores(logit, inside, plane)
    stages = [x for x in ancestors([stage], lambda x: x not in needed | scores | {stage}) if x in needed | scores]
    origins = tuple(dict.fromkeys(name for x in (*stages, stage) if isinstance(x, Stage) for name in x.origins))
    rows = tuple(axis for axis in stage.axes if axis not in columns)
    return WeightedSoftmax(
        stage, rows, columns[0], value, weight, term, total, logit, frozenset(scores), is_safe, clears_nan, origins
    )


def _covers(read: Read, axes: set[Axis]) -> bool:
    """Whether it visits each element of its tensor once, as these axes vary."""
    extents = [getattr(index.atom, "extent", None) for index in read.indices]
    return (
        {x.atom for x in read.indices} == axes and len(extents) == len(axes) and tuple(extents) == tensor_of(read).shape
    )


def _private(stage: Stage, total: Stage, consumers: Mapping[Tensor, list[Tensor]]) -> set[Tensor]:
    """The stages near these two that nothing else needs."""
    inside: set[Tensor] = {stage, total}
    for _ in range(_DEPTH):
        operands = {operand for tensor in inside for operand in tensor.operands if isinstance(operand, Stage)}
        inside |= {operand for operand in operands if inside.issuperset(consumers[operand])}
    return inside


def _scores(value: Expr, private: set[Tensor], plane: set[Axis]) -> set[Tensor]:
    reads = reads_in(value)
    found = set[Tensor]()
    for read in reads:
        if (source := tensor_of(read)) in private and all(_covers(x, plane) for x in reads if x.source is source):
            found |= {source} | (set() if (opened := _opened(read)) is read else _scores(opened, private, plane))
    return found
