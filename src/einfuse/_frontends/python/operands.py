"""Turns what users pass into tensors, by NumPy's rules for types, and records operators on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfuse._base.arrays import shared_array
from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._frontends.python import record
from einfuse._frontends.python.dispatch import Value, call
from einfuse._frontends.python.record import Node, Operator, leaves
from einfuse._frontends.python.sizes import Size
from einfuse._frontends.python.tensor import Tensor
from einfuse._ops import broadcast
from einfuse._ops.builder import Builder
from einfuse._tensor import ir

Kind = np.dtype[Any] | type  # the type of a Python number stands for one that adapts to the arrays beside it
_WEAK = {"b": np.dtype(bool), "i": int, "f": float, "c": complex}
_HALF = np.dtype(np.float16)


def apply(operator: Operator, *arguments: Any) -> Tensor:
    """The result of `operator(builder, *arguments)`, in which tensors and sizes stand for the IR's."""
    if any(isinstance(x, Tensor) and is_complex(x) for x in leaves(arguments)):
        raise UnsupportedError("this cannot be compiled for complex numbers")
    return apply_to_parts(operator, *arguments)


def apply_to_parts(operator: Operator, *arguments: Any) -> Tensor:
    """`apply` for an operator that treats the real and the imaginary parts alike, and apart."""
    found = list(leaves(arguments))
    tensors = [x for x in found if isinstance(x, Tensor)]
    measured = [node for x in found if isinstance(x, Size) for node in x._measured]

    def converted(value: Any, part: int) -> Any:
        if isinstance(value, tuple | list):
            return tuple([converted(item, part) for item in value])
        if isinstance(value, Tensor):
            return value._parts[-part]
        return value._index if isinstance(value, Size) else value

    count = 1 + any(map(is_complex, tensors))
    parts = [Node(operator, *converted(arguments, part), measured=measured) for part in range(count)]
    return Tensor(*parts, is_dense=parts[0].outline.rank < 2 or all(x._is_dense or x.ndim < 2 for x in tensors))


def apply_several(count: int, operator: Callable[..., Sequence[ir.Tensor]], *arguments: Any) -> list[Tensor]:
    return [apply(_one_result, place, operator, arguments) for place in range(count)]


def _one_result(g: Builder, place: int, operator: Callable[..., Sequence[ir.Tensor]], arguments: Any) -> ir.Tensor:
    if (operator, arguments) not in g.memo:
        g.memo[operator, arguments] = operator(g, *arguments)
    result: ir.Tensor = g.memo[operator, arguments][place]
    return result


def insisting(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x`, in a run that fails unless all of the condition holds."""
    return apply(_insisting, x, condition.all(), message)


def _insisting(g: Builder, x: ir.Tensor, condition: ir.Tensor, message: str) -> ir.Tensor:
    g.insist(condition[()], message)
    return x


def is_complex(x: Tensor) -> bool:
    return len(x._latest) == 2


def is_float(x: Tensor) -> bool:
    """NumPy does not know that bfloat16 is one."""
    return x.dtype.kind in "fV"


def parts_of(x: Tensor) -> list[Tensor]:
    return [Tensor(part, is_dense=x._is_dense) for part in x._parts]


def from_parts(*parts: Tensor) -> Tensor:
    """The parts have one shape and type."""
    return Tensor(*(part._parts[0] for part in parts), is_dense=all(part._is_dense for part in parts))


def as_array(x: Tensor) -> Tensor:
    """A new tensor of the same value that is an array, even if it has no axes."""
    copy = Tensor(*x._parts, is_dense=x._is_dense or x.ndim < 2)
    copy._is_scalar = False
    return copy


def has_tensors(value: Value) -> bool:
    return any(isinstance(x, Tensor | Size) for x in leaves(value))


def numpy_type(dtype: Any) -> np.dtype[Any]:
    return DType.BFLOAT16.numpy if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).newbyteorder("=")


def part_type(dtype: np.dtype[Any]) -> DType:
    return DType.of(f"f{dtype.itemsize // 2}" if dtype.kind == "c" else dtype)


def check_plain(value: object) -> None:
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise UnsupportedError(f"a {type(value).__name__} has rules of its own; pass a plain array")


def constant_of(value: Value, dtype: Any = None) -> Tensor:
    """A copy, so that the record cannot change."""
    check_plain(value)
    try:
        with np.errstate(all="ignore"):
            given = shared_array(value) if hasattr(value, "__dlpack__") else value
            array: Array = np.array(given, None if dtype is None else numpy_type(dtype))
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ProgramError(f"cannot make a constant of a {type(value).__name__}: {error}") from None
    part = part_type(array.dtype).numpy
    halves = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    nodes = [Node(record.constant, np.asarray(half, part, order="C")) for half in halves]
    return Tensor(*nodes, is_dense=array.flags.c_contiguous)


def tensor_of(value: Value, dtype: Any = None) -> Tensor:
    """The value itself, if it is a tensor of that type."""
    if isinstance(value, Size):
        wanted = numpy_type(dtype or np.int64)
        value = apply(record.size_value, value, part_type(wanted))
    elif isinstance(value, list | tuple) and has_tensors(value):
        value = call(np.stack, value)
    elif not isinstance(value, Tensor):
        if isinstance(value, str) or value is None:
            raise ProgramError(f"an operand must be a tensor, an array or a number, not {type(value).__name__}")
        return constant_of(value, dtype)
    tensor: Tensor = value
    return tensor if dtype is None else cast(tensor, numpy_type(dtype))


def cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if x.dtype == dtype:
        return x
    if is_complex(x) and dtype.kind == "b":
        return cast(parts_of(x)[0], dtype) | cast(parts_of(x)[1], dtype)
    parts = [apply(broadcast.cast, part, part_type(dtype)) for part in parts_of(x)[: 1 + (dtype.kind == "c")]]
    if dtype.kind == "c" and len(parts) == 1:
        parts.append(call(np.zeros_like, parts[0]))
    return from_parts(*parts)


def is_weak(value: Value) -> bool:
    return type(value) in (bool, int, float, complex, Size) or (isinstance(value, Tensor) and value._is_weak)


def operand(value: Value) -> Value:
    """A tensor, unless it is a Python number or a size, whose type is still open."""
    return value if is_weak(value) else tensor_of(value)


def kind_of(value: Value) -> Kind:
    """Of an `operand`."""
    if isinstance(value, Tensor):
        return _WEAK[value.dtype.kind] if value._is_weak else value.dtype  # type: ignore[return-value]
    return int if isinstance(value, Size) else np.dtype(bool) if isinstance(value, bool) else type(value)


def resolved(rule: Callable[[tuple[Kind, ...]], Sequence[np.dtype[Any]]], values: Sequence[Value]) -> list[Any]:
    """The types that one of NumPy's rules gives for operands. bfloat16 goes as float16 does; with it, to float32."""
    kinds = [kind_of(value) for value in values]
    halves = {kind for kind in kinds if isinstance(kind, np.dtype) and kind.name in ("float16", "bfloat16")}
    half = next(iter(halves), _HALF) if len(halves) < 2 else np.dtype(np.float32)
    stand_in = _HALF if len(halves) < 2 else half
    found = rule(tuple([stand_in if kind in halves else kind for kind in kinds]))
    return [half if dtype == _HALF else dtype for dtype in found]


def _result_type(kinds: tuple[Kind, ...]) -> list[np.dtype[Any]]:
    return [np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))]


def common_type(*values: Value) -> np.dtype[Any]:
    """Of `operand`s."""
    dtype: np.dtype[Any] = resolved(_result_type, values)[0]
    return dtype


def promoted(*values: Value) -> list[Tensor]:
    """As tensors of their common type, to which Python numbers adapt."""
    operands = list(map(operand, values))
    dtype = common_type(*operands)
    return [tensor_of(value, dtype) for value in operands]


def promoted_arrays(*values: Value) -> list[Tensor]:
    """As `promoted`, for functions that first make an array of each value."""
    return promoted(*(as_array(tensor_of(value)) for value in values))


def inexact(value: Value) -> Tensor:
    """Integers become float64."""
    x = tensor_of(value)
    return cast(x, np.dtype(np.float64)) if x.dtype.kind in "biu" else x
