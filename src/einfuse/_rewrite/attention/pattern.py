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
from einfuse._tensor.contraction import contraction_of, unwidened
from einfuse._tensor.ir import Program, Reducer, Stage, Tensor, tensor_of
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
    stored: DType  # the type to which the weights are rounded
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
    stored, plane = unwidened(factor), {*stage.all_axes} - {*columns}
    if len(columns) != 1 or not isinstance(stored, Read):
        return None
    weight, clears_nan = _without_nan_test(stored if _is_op(_opened(stored), "exp") else _opened(stored))
    weight = _unrounded(weight, key)
    if (term := _scaled_read(weight, key)) is None or not _covers(term, plane):
        return None
    match _opened(term):
        case Op(name="exp", args=(Op(name="sub", args=(logit, shift)),)) if key not in shift.vars:
            greatest, is_safe = _without_inf_test(_opened(shift))
        case _:
            return None
    if not isinstance(greatest, Read) or _reduced(greatest, key, Reducer.MAX_ANY, Reducer.MAX) is not logit:
        return None
    if (total := _total_of(term, key, [x for x in consumers[tensor_of(term)] if x is not stage])) is None:
        return None
    denominator = tensor_of(total)

    def through_total(source: Source, indices: tuple[Index, ...]) -> Expr:
        follows = isinstance(source, Stage) and source.reducer is None and denominator in source.operands
        return inlined(Read(source, indices)) if follows else Read(source, indices)

    weight, private = Mapper({}, through_total).expr(weight), _private([stage, denominator], consumers)
    replaced = set(map(tensor_of, (term, greatest, stored, total)))
    others = {tensor_of(read) for read in reads_in(weight) + reads_in(value) if read not in (term, total)}
    # What reads the denominator is rewritten too, unless it comes before the weighted sum.
    is_total_free = order.index(denominator) > order.index(stage) or private.issuperset(consumers[denominator])
    if (
        not (replaced <= private and is_total_free)
        or others & replaced
        or (clears_nan and total not in reads_in(weight))
    ):
        return None
    scores = _scores(logit, private, plane)
    sources = [x for x in order if isinstance(x, Stage) and (x in replaced or x in scores or x is stage)]
    origins = tuple(dict.fromkeys(name for source in sources for name in source.origins))
    rows = tuple(axis for axis in stage.axes if axis not in columns)
    parts = weight, term, total, logit, frozenset(scores), is_safe, clears_nan
    return WeightedSoftmax(stage, rows, columns[0], value, stored.dtype, *parts, origins)


def _unrounded(weight: Expr, key: Axis) -> Expr:
    """With the products that change with the key in float32, where they were halves."""
    if isinstance(weight, Op) and weight.name in ("cast", "mul", "div", "select") and key in weight.vars:
        args = [_unrounded(arg, key) for arg in weight.args]
        if weight.name != "cast" or not weight.dtype.is_half:
            return build.rebuild(weight, args)
        return build.cast(args[0], DType.FLOAT32)
    return build.cast(weight, DType.FLOAT32) if weight.dtype.is_half else weight


def _without_nan_test(weight: Expr) -> tuple[Expr, bool]:
    match weight:
        case Op(name="select", args=(Op(name="ne", args=(a, b)), Const(value=0), c)) if a is b is c:
            return c, True
    return weight, False


def _without_inf_test(shift: Expr) -> tuple[Expr, bool]:
    match shift:
        case Op(name="select", args=(Op(name="eq", args=(a, Const(value=low))), Const(value=0), b)) if a is b:
            return (a, True) if low == -math.inf else (shift, False)
    return shift, False


def _scaled_read(weight: Expr, key: Axis) -> Read | None:
    """The one read that changes with the key, if the weight is a multiple of it."""
    match weight:
        case Read():
            return weight
        case Op(name="mul", args=(a, b)) if (key in a.vars) != (key in b.vars):
            return _scaled_read(a if key in a.vars else b, key)
        case Op(name="div", args=(a, b)) if key not in b.vars:
            return _scaled_read(a, key)
        case Op(name="select", args=(test, a, Const(value=0)) | (test, Const(value=0), a)) if key not in test.vars:
            return _scaled_read(a, key)
    return None


def _total_of(term: Read, key: Axis, readers: Sequence[Tensor]) -> Read | None:
    """The sum of the term over all the keys, if that is the one reduction among its readers."""
    match [reader for reader in readers if isinstance(reader, Stage) and reader.reducer]:
        case [Stage(body=Read() as own) as stage]:
            place = {index.atom: at for index, at in zip(own.indices, term.indices, strict=True)}
            total = Read(stage, tuple(place.get(axis, key.index) for axis in stage.axes))
            return total if _reduced(total, key, Reducer.SUM) is term and key not in total.vars else None
    return None


def _covers(read: Read, axes: set[Axis]) -> bool:
    """Whether it visits each element of its tensor once, as these axes vary."""
    extents = [getattr(index.atom, "extent", None) for index in read.indices]
    return (
        {x.atom for x in read.indices} == axes and len(extents) == len(axes) and tuple(extents) == tensor_of(read).shape
    )


def _private(readers: Sequence[Tensor], consumers: Mapping[Tensor, list[Tensor]]) -> set[Tensor]:
    """The stages near these that nothing else needs."""
    inside = set(readers)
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
