"""The functions of `einfuse.ops`."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._expr import index as ix
from einfuse._frontends.python.record import Node, Pinning
from einfuse._frontends.python.sizes import Extent, index_of
from einfuse._frontends.python.tensor import Axes, Operand, Tensor, applied, axes_in, pointwise, tensor_of
from einfuse._ops import normalization, patches, views
from einfuse._ops.builder import check_rank
from einfuse._ops.windows import Window
from einfuse._tensor import ir

Pair = Extent | Sequence[Extent]  # for height and width, or one for both


def input(name: str, shape: Sequence[Extent | str], dtype: DTypeLike = "float32") -> Tensor:
    """A feed. A string in `shape` names a size that is known only at the call; sizes of one name are equal."""
    if not isinstance(name, str) or isinstance(shape, str) or not isinstance(shape, Sequence):
        raise ProgramError('an input takes a name and a shape, as in input("x", ["n", 64])')
    extents = [_named_size(extent) if isinstance(extent, str) else index_of(extent) for extent in shape]
    for extent in extents:
        if not isinstance(extent.atom, ix.Size) and not (
            extent.value is not None and 0 <= extent.value <= ix.LARGEST_SIZE
        ):
            raise ProgramError(f"input {name!r}: an extent must be a name or a number from 0 to 2^47, not {extent}")
    return Tensor(Node(name, lambda g: ir.Input(name, map(g.pinned, extents), DType.of(dtype))))


def _named_size(name: str) -> ix.Index:
    if not name.isidentifier():
        raise ProgramError(f"{name!r} cannot name a size; use an identifier, such as 'batch'")
    return ix.Size(name).index


def einstein(text: str, /, **tensors: Tensor | Array) -> Tensor:
    """The result of the last of some einstein_v2 statements, as in `einstein("y[N] +=! x[N, K]", x=x)`."""
    # Imported here, so that a start from the cache does not pay for the parser.
    from einfuse._frontends.einstein.declarations import sizes_in
    from einfuse._frontends.einstein.stages import define
    from einfuse._frontends.einstein.syntax import split_statements

    statements, operands = split_statements(text), [tensor_of(tensor) for tensor in tensors.values()]
    # Once pinned, a size has left the shapes, but `where K in n:8` must still mean it.
    named = sizes_in(operand._node.outline for operand in operands)

    def make(g: Pinning, *values: ir.Tensor) -> ir.Tensor:
        scope = dict(zip(tensors, values, strict=True))
        sizes = {name: g.pinned(size) for name, size in named.items()}
        for statement in statements:
            scope[statement.name], guards = define(statement, scope, sizes)
            for guard in guards:
                g.require(guard.nonneg, guard.message, *guard.shown)
        return scope[statements[-1].name]

    return applied(statements[-1].name, make, *operands)


def im2col(x: Tensor, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1) -> Tensor:
    """`torch.nn.functional.unfold`: [batch, channels, height, width] to [batch, channels * window, places].

    The batch axis may be left out.
    """
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "padding": padding}
    pairs = [_pair(name, value) for name, value in given.items()]
    per_axis = [[index_of(pair[axis]) for pair in pairs] for axis in range(2)]

    def make(g: Pinning, image: ir.Tensor) -> ir.Tensor:
        check_rank(image, 3, 4)
        windows = []
        for size, step, spacing, margin in (map(g.pinned, parameters) for parameters in per_axis):
            g.require(margin, "padding cannot be negative, but is {}", margin)
            windows.append(Window(size, step, spacing, margin, margin))
        if image.rank == 4:
            return patches.im2col(g, image, windows)
        return views.squeeze(g, patches.im2col(g, views.unsqueeze(g, image, [0]), windows), [0])

    return applied("im2col", make, x, sizes=[extent for pair in pairs for extent in pair])


def _pair(name: str, value: Pair) -> Sequence[Extent]:
    pair = value if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2:
        raise ProgramError(f"{name} must be one size or two, not {value!r}")
    return pair


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    axes = axes_in(tensor_of(x), axis)
    return applied("softmax", lambda g, operand: normalization.softmax(g, operand, axes), x)


def maximum(a: Operand, b: Operand) -> Tensor:
    return pointwise("max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return pointwise("min", a, b)


def exp(x: Tensor) -> Tensor:
    return pointwise("exp", x)


def log(x: Tensor) -> Tensor:
    return pointwise("log", x)


def sqrt(x: Tensor) -> Tensor:
    return pointwise("sqrt", x)


def tanh(x: Tensor) -> Tensor:
    return pointwise("tanh", x)
