"""The functions of `einfuse.ops`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from einfuse._base.dtypes import DType
from einfuse._base.errors import InputError, ProgramError
from einfuse._expr import index as ix
from einfuse._frontends.python.dispatch import Value, call, implements
from einfuse._frontends.python.operands import apply, as_array, constant_of, is_weak, tensor_of
from einfuse._frontends.python.record import Node, feed
from einfuse._frontends.python.replay import Recording
from einfuse._frontends.python.sizes import Extent, index_of, is_whole, symbolic
from einfuse._frontends.python.tensor import Tensor
from einfuse._ops import normalization, patches, views
from einfuse._ops.builder import Builder, axes_of, check_rank
from einfuse._ops.windows import Window
from einfuse._tensor import ir

Pair = Extent | Sequence[Extent]  # for height and width, or one for both
Outputs = Tensor | Mapping[str, Tensor] | Sequence[Tensor]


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
    tensor = as_array(Tensor(Node(feed, name, tuple(extents), DType.of(dtype))))
    tensor._memory.protection = f"the input {name!r} cannot be written to; write to a .copy() of it"
    return tensor


def _named_size(name: str) -> ix.Index:
    if not name.isidentifier():
        raise ProgramError(f"{name!r} cannot name a size; use an identifier, such as 'batch'")
    return ix.Size(name).index


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A copy of `array` as part of the program, so that it can be packed when compiling."""
    return as_array(constant_of(array, dtype))


def einstein(text: str, /, **operands: Value) -> Tensor:
    """The result of the last of some einstein_v2 statements, as in `einstein("y[N] +=! x[N, K]", x=x)`.

    An operand is a tensor, an array, a size or a number.
    """
    result: Tensor = call(einstein, text, operands)
    return result


@implements(einstein)
def _apply_statements(text: str, operands: Mapping[str, Value]) -> Tensor:
    for name, value in operands.items():
        if not name[0].islower() and is_weak(value):
            raise ProgramError(f"{name} cannot name a number, which starts with a lower-case letter")
    sizes = {name: symbolic(value) for name, value in operands.items() if is_whole(value)}
    floats = {name: tensor_of(x, np.float64) for name, x in operands.items() if is_weak(x) and name not in sizes}
    tensors = {name: tensor_of(x) for name, x in operands.items() if name not in sizes and name not in floats}
    # Once pinned, a size has left the shapes, but `where K in n:8` must still mean it.
    carried = [var for x in tensors.values() for extent in x._latest[0].outline.shape for var in extent.vars]
    sizes = {var.name: var.index for var in sorted(carried, key=str) if var.name.isidentifier()} | sizes
    return apply(_statements, text, *(list(group.items()) for group in (tensors, sizes, floats)))


def _statements(g: Builder, text: str, tensors: Any, sizes: Any, floats: Any) -> ir.Tensor:
    # Imported here, so that a start from the cache does not pay for the parser.
    from einfuse._frontends.einstein.stages import define
    from einfuse._frontends.einstein.syntax import split_statements

    scope: dict[str, ir.Tensor] = dict(tensors)
    for statement in (statements := split_statements(text)):
        where = g.origin[g.origin.find(" (") :] if g.origin else ""
        scope[statement.name], guards = define(statement, scope, dict(sizes), {x: y[()] for x, y in floats}, where)
        for guard in guards:
            g.require(guard.nonneg, guard.message, *guard.shown)
    return scope[statements[-1].name]


def im2col(x: Tensor, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1) -> Tensor:
    """`torch.nn.functional.unfold`: [batch, channels, height, width] to [batch, channels * window, places].

    The batch axis may be left out.
    """
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "padding": padding}
    pairs = [_pair(name, value) for name, value in given.items()]
    return apply(_columns, tensor_of(x), [[symbolic(pair[axis]) for pair in pairs] for axis in range(2)])


def _columns(g: Builder, image: ir.Tensor, per_axis: Sequence[Sequence[ix.Index]]) -> ir.Tensor:
    check_rank(image, 3, 4)
    windows = []
    for size, step, spacing, margin in per_axis:
        g.require(margin, "padding cannot be negative, but is {}", margin)
        windows.append(Window(size, step, spacing, margin, margin))
    if image.rank == 4:
        return patches.im2col(g, image, windows)
    return views.squeeze(g, patches.im2col(g, views.unsqueeze(g, image, [0]), windows), [0])


def _pair(name: str, value: Pair) -> Sequence[Extent]:
    pair = value if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2:
        raise ProgramError(f"{name} must be one size or two, not {value!r}")
    return pair


def softmax(x: Tensor, axis: int | Sequence[int] | None = -1) -> Tensor:
    x = tensor_of(x)
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    return apply(normalization.softmax, x, axes_of(axes, x.ndim))


def on_tensors(function: Any) -> Callable[..., Tensor]:
    """One of NumPy's functions, which gives a tensor even if it is given none."""

    def applied(*args: Value, **kwargs: Value) -> Any:
        protocol = ("ufunc", function, "__call__") if isinstance(function, np.ufunc) else (function,)
        return call(*protocol, *args, **kwargs)

    applied.__name__ = applied.__qualname__ = function.__name__
    applied.__doc__ = f"As `numpy.{function.__name__}`."
    return applied


def recording_of(outputs: Outputs) -> Recording:
    if not isinstance(outputs, Mapping):
        listed = [outputs] if isinstance(outputs, Tensor) else outputs
        outputs = {f"output{place}": tensor for place, tensor in enumerate(listed)}
    if not outputs:
        raise InputError("there are no outputs to compile")
    for name, tensor in outputs.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise InputError(
                f"outputs are tensors of einfuse.ops, named by strings; {name!r} is {type(tensor).__name__}"
            )
        if len(tensor._parts) > 1:
            raise InputError(f"the output {name!r} is complex; compile its .real and .imag, or use einfuse.jit")
    return Recording({name: tensor._parts[0] for name, tensor in outputs.items()})
