"""The frame that every pass shares: visit tensors in order, and say what a read of each becomes.

Stages are made by `define`, which keeps them in normal form: no unit axes, no axis that the body ignores, no `//` or
`%` that splitting an axis would remove, constants folded, and no two alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from einfuse._base.errors import InputError
from einfuse._expr.index import ONE, ZERO, Axis, FloorDiv, Index, Mod, Var, is_within, product
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read, Source, postorder, reads_in
from einfuse._rewrite.tables import band, progression
from einfuse._tensor.contraction import block_dots_of
from einfuse._tensor.elements import read_tensor
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import (
    Constant,
    Output,
    Program,
    Reducer,
    Scatter,
    Stage,
    Tensor,
    flatten,
    indices_of,
    make_axes,
    row_major_strides,
    tensor_of,
)
from einfuse._tensor.patterns import axes_in, instructions, points
from einfuse._tensor.provenance import derived

_SMALL_CONSTANT = 1 << 16  # up to this many elements, a folded constant may outgrow its operands
CHEAP = 3  # instructions that cost less than a store and a load
_LONGEST_FOLD = 1 << 27  # the interpreter is too slow for more points


@dataclass(frozen=True)
class Form:
    """The element of an old tensor at `axes`, in terms of new tensors. `origins` are those that it has absorbed."""

    axes: tuple[Axis, ...]
    value: Expr
    origins: tuple[str, ...] = ()

    def at(self, indices: Sequence[Index]) -> Expr:
        values: dict[Var, Index] = {axis: i for axis, i in zip(self.axes, indices, strict=True) if i is not axis.index}
        return Mapper(values, read_tensor).expr(self.value) if values else self.value


Rule = Callable[[Stage, Stage], Form | None]


class Rewriter:
    """`forms` has only the tensors that change. What merely follows from them is copied, and the rest is untouched."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.forms: dict[Tensor, Form] = {}
        self._copies: dict[Source, Tensor] = {}  # of the forms that just read another tensor of the same shape
        self._results: set[Stage] = set()
        self._known: dict[tuple[object, ...], Form] = {}

    def run(self, rule: Rule) -> Program:
        """`rule` is given each stage, and the same stage with its reads replaced. It gives None to leave it so."""
        results, renamer = {output.tensor for output in self.program.outputs}, _Renamer(self._copies)
        for tensor in self.program.tensors:
            changed = [operand for operand in tensor.operands if operand in self.forms]
            if isinstance(tensor, Scatter) and changed:
                self.forms[tensor] = whole(self._scatter(tensor))
            if not isinstance(tensor, Stage):
                continue
            if is_alike := all(operand in self._copies for operand in changed):
                stage = tensor.with_body(renamer.expr(tensor.body)) if changed else tensor
            else:
                absorbed = [origin for operand in changed for origin in self.forms[operand].origins]
                body, origins = Mapper({}, self.read).expr(tensor.body), dict.fromkeys([*absorbed, *tensor.origins])
                stage = Stage(tensor.name, tensor.axes, body, tensor.reduce_axes, tensor.reducer, tuple(origins))
            if tensor in results:
                self._results.add(stage)
            self._note(tensor, rule(tensor, stage) or (self._carried(stage) if is_alike else self.keep(stage)))
        claimed: set[Tensor] = set()
        outputs = tuple(self._output(output, claimed) for output in self.program.outputs)
        return self.program if outputs == self.program.outputs else replace(self.program, outputs=outputs)

    def _carried(self, stage: Stage) -> Form:
        return self._known.setdefault((stage.axes, stage.reduce_axes, stage.reducer, stage.body), as_written(stage))

    def _note(self, old: Stage, form: Form) -> None:
        value = form.value
        if isinstance(value, Read) and value.indices == indices_of(form.axes) and not form.origins:
            if value.source is old:
                return
            if isinstance(value.source, Stage) and value.source.shape == old.shape:
                self._copies[old] = value.source
        self.forms[old] = form

    def keep(self, stage: Stage) -> Form:
        """The stage as a stage of the new program."""
        # A cheap result that ignores an axis is better left whole than computed small and then spread.
        is_whole = stage in self._results and stage.reducer is None and instructions(stage.body) <= CHEAP
        return Form(stage.axes, self.define(stage, shrink=not is_whole))

    @staticmethod
    def dissolve(stage: Stage) -> Form:
        """The stage as part of each of its readers."""
        return Form(stage.axes, stage.body, stage.origins)

    def define(self, stage: Stage, *, share: bool = True, shrink: bool = True) -> Expr:
        """An expression, over the stage's own axes, that reads its normal form."""
        position = dict(zip(stage.axes, indices_of(stage.axes), strict=True))
        body, reduce_axes = stage.body, list(stage.reduce_axes)
        shrink = shrink and bool(body.args or reduce_axes)  # a view is only defined when something needs it whole
        units: dict[Var, Index] = {axis: ZERO for axis in stage.all_axes if axis.extent is ONE}
        if not body.vars.isdisjoint(units):
            body = Mapper(units, read_tensor).expr(body)
        reduce_axes = [axis for axis in reduce_axes if axis not in units]
        axes = [axis for axis in stage.axes if axis not in units and not (shrink and _can_ignore(axis, body))]
        while found := divided_axis(body, [*(x for x in axes if not _stays_whole(x, stage, body)), *reduce_axes]):
            axis, divisor = found
            outer, inner = Axis(axis.name + "q", axis.extent // divisor), Axis(axis.name + "r", divisor)
            body = Mapper({axis: outer.index * divisor + inner.index}, read_tensor).expr(body)
            holder = axes if axis in axes else reduce_axes
            holder[holder.index(axis) : holder.index(axis) + 1] = [outer, inner]
            if axis in position:
                position[outer], position[inner] = position[axis] // divisor, position[axis] % divisor
        if shrink:
            axes = [axis for axis in axes if not _can_ignore(axis, body)]
        return self._intern(stage, axes, reduce_axes, body, share).at([position[axis] for axis in axes])

    def _intern(self, like: Stage, axes: list[Axis], reduce_axes: list[Axis], body: Expr, share: bool) -> Form:
        new_axes, new_reduce = make_axes(a.extent for a in axes), make_axes((a.extent for a in reduce_axes), "k")
        pairs = zip([*axes, *reduce_axes], new_axes + new_reduce, strict=True)
        if renamed := {old: new.index for old, new in pairs if old is not new}:
            body = Mapper(renamed).expr(body)
        reducer: Reducer | None = like.reducer if reduce_axes else None
        stage = Stage(like.name, new_axes, body, new_reduce, reducer, like.origins)
        if not share:
            return as_written(stage)
        key = (new_axes, new_reduce, reducer, body)
        if key not in self._known:
            folded = _folded(stage)
            self._known[key] = formula(folded) or whole(folded)
        return self._known[key]

    def read(self, source: Source, indices: tuple[Index, ...]) -> Expr:
        """What a read of an old tensor has become."""
        assert isinstance(source, Tensor)
        return self.forms[source].at(indices) if source in self.forms else source[indices]

    def _scatter(self, scatter: Scatter) -> Scatter:
        mapper, base = Mapper({}, self.read), scatter.base
        if isinstance(base, Stage | Scatter) and base in self.forms:
            form = self.forms[base]
            base = Stage(base.name, form.axes, form.value, origins=form.origins)
            if isinstance(form.value, Read) and form.value.indices == indices_of(form.axes):
                base = tensor_of(form.value) if tensor_of(form.value).shape == base.shape else base
        position = [mapper.index(index) for index in scatter.position]
        return Scatter(scatter.name, base, scatter.axes, position, mapper.expr(scatter.value), scatter.reducer)

    def _output(self, output: Output, claimed: set[Tensor]) -> Output:
        """Each output needs a computed tensor to itself, with the same elements in the same order."""
        form = self.forms.get(output.tensor) or whole(output.tensor)
        value = form.value
        if isinstance(value, Read) and isinstance(tensor := value.source, Stage | Scatter) and tensor not in claimed:
            wanted = flatten(indices_of(form.axes), row_major_strides(output.tensor.shape))
            units = dict.fromkeys([axis for axis in axes_in(wanted) if axis.extent is ONE], ZERO)
            actual = flatten(value.indices, row_major_strides(tensor.shape))
            if actual.substitute(units) is wanted.substitute(units) and tensor.size is output.tensor.size:
                claimed.add(tensor)
                return replace(output, tensor=tensor)
        origins = form.origins or getattr(output.tensor, "origins", ())
        copy = self.define(Stage(output.tensor.name, form.axes, value, origins=origins), share=False, shrink=False)
        assert isinstance(copy, Read)
        return replace(output, tensor=tensor_of(copy))


class _Renamer(Mapper):
    """Other tensors in the same places leave nothing new to simplify."""

    def __init__(self, copies: Mapping[Source, Tensor]) -> None:
        super().__init__({}, lambda source, indices: Read(copies.get(source, source), indices))

    def op(self, node: Op, args: list[Expr]) -> Expr:
        return Op(node.name, tuple(args), node.dtype)


def as_written(stage: Stage) -> Form:
    """A read of the stage, which is not put in normal form."""
    return Form(stage.axes, Read(stage, indices_of(stage.axes)))


def whole(tensor: Tensor) -> Form:
    axes = make_axes(tensor.shape)
    return Form(axes, tensor[indices_of(axes)])


def formula(tensor: Tensor) -> Form | None:
    """A constant as arithmetic on its indices, if it is that regular."""
    axes = make_axes(tensor.shape)
    value = (progression(tensor, axes) or band(tensor, axes)) if isinstance(tensor, Constant) else None
    return None if value is None else Form(axes, value)


def _can_ignore(axis: Axis, body: Expr) -> bool:
    """If the axis may be empty, the body may never run, and so need not be in range."""
    return axis not in body.vars and (
        axis.extent.lo > 0
        or all(
            not index.lookups and is_within(index, extent)
            for read in reads_in(body)
            for index, extent in zip(read.indices, tensor_of(read).shape, strict=True)
        )
    )


def _stays_whole(axis: Axis, stage: Stage, body: Expr) -> bool:
    """A contraction's row is not split to suit how its operand is stored, since that would spread to all after it.

    Nor is a row that is gathered from a packed table.
    """
    if stage.reducer is None:
        tables = (x for x in reads_in(body) if isinstance(x.source, Constant) and x.dtype.is_integer)
        found = [(x, atom) for x in tables for index in x.indices for atom in index.lookups]
        return any(axis in read.vars and axis not in lookup.vars for read, lookup in found)
    if block_dots_of(stage):
        return True
    reads = [read for read in reads_in(body) if not read.vars.isdisjoint(stage.reduce_axes)]
    addresses = [flatten(read.indices, row_major_strides(tensor_of(read).shape)) for read in reads]
    moving = [read for read in reads if axis in read.vars and isinstance(read.source, Stage)]
    return 0 < len(moving) < len(reads) and all(address.stride(axis) is not None for address in addresses)


def divided_axis(body: Expr, axes: list[Axis]) -> tuple[Axis, Index] | None:
    """An axis that the body divides by a proper factor of its extent."""
    for node in postorder([body]):
        for index in node.indices:
            if index.level > 1:
                for atom in index.atoms():
                    if isinstance(atom, FloorDiv | Mod) and isinstance(axis := atom.a.atom, Axis) and axis in axes:
                        quotient = axis.extent // atom.b
                        exact = not axes_in(atom.b) and product([quotient, atom.b]) is axis.extent
                        if exact and quotient.hi > 1:
                            return axis, atom.b
    return None


def _folded(stage: Stage) -> Tensor:
    """The stage as a constant, if it is one and storing it takes no more than its operands do."""
    work, operands = points(stage).value, stage.operands
    if work is None or work > _LONGEST_FOLD or not all(isinstance(operand, Constant) for operand in operands):
        return stage
    if len(stage.body.vars) > len(axes_in(stage.body)) or any(axis.extent.value is None for axis in stage.all_axes):
        return stage
    if stage.size.hi > max(_SMALL_CONSTANT, 5 * sum(operand.size.hi for operand in operands)):
        return stage
    try:
        return derived(Constant(stage.name, evaluate(stage, {}, {})), stage)
    except InputError as error:
        raise InputError(f"{stage.origins[-1]}: {error}") from None
