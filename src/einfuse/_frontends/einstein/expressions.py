"""Evaluates the expressions of a statement over symbolic values."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import Axis
from einfuse._expr.scalar import Expr
from einfuse._frontends.einstein import calls, values
from einfuse._frontends.einstein.declarations import Sizes, dtype_named
from einfuse._frontends.einstein.extents import tensor_named
from einfuse._frontends.einstein.literals import calculate, number
from einfuse._frontends.einstein.syntax import Part, axis_name, operands
from einfuse._frontends.einstein.values import Value
from einfuse._tensor.ir import Tensor

_PROMOTING = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "div"}
_KEEPING_LEFT = {ast.Mod: "mod", ast.LShift: "shl", ast.RShift: "shr"}
_LOGICAL = {ast.BitAnd: "and", ast.BitOr: "or"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
_NAMED_NUMBER = re.compile(r"(\w+):(-?\d{1,20}|(-?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?))")


class Evaluator:
    """A node evaluates to a `Value`, a Python number, string or list, or a `Tensor` that is named without subscripts.

    `places` remembers where each read was first written.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], axes: Mapping[str, Axis], sizes: Sizes, floats: Mapping[str, Expr]
    ) -> None:
        self._tensors, self._axes, self._sizes, self._floats = tensors, axes, sizes, floats
        self.places: dict[Expr, tuple[Part, ast.expr]] = {}
        self._functions: dict[str, Callable[..., object]] = {"const": _const, "f_op": _f_op, "alter": self._alter}
        self._methods: dict[str, Callable[..., object]] = {
            "alter": self._alter_method, "call": _call, "cast": _cast, "dtype": _dtype, "val": _val, "when": _when,
        }  # fmt: skip

    def evaluate(self, part: Part) -> Value:
        results: dict[ast.expr, object] = {}
        # `t[].dtype()` is written for tensors of any rank.
        typed = {node.value for node in ast.walk(part.root) if isinstance(node, ast.Attribute) and node.attr == "dtype"}
        for node in part.nodes():
            args = [results.pop(operand) for operand in operands(node)]
            with part.snippet.blaming(node):
                if access := part.access(node):
                    tensor = self._tensors[access[0]]
                    results[node] = tensor if node in typed else self._read(tensor, args, part, node)
                else:
                    results[node] = self._node(node, args)
        result = results[part.root]
        if isinstance(result, int | float):
            raise part.snippet.error(part.root, f"a bare number is not an expression; write const({result})")
        with part.snippet.blaming(part.root):
            return _value(result)

    def _read(self, tensor: Tensor, args: Sequence[object], part: Part, node: ast.expr) -> Value:
        if not args and tensor.rank > 1:
            raise ProgramError(f"{tensor.name} has rank {tensor.rank}, so it cannot be read as a scalar ({tensor})")
        subscripts = [_value(arg) for arg in args or [0] * tensor.rank]
        for subscript, written in zip(subscripts, operands(node), strict=False):
            if subscript.dtype.is_float:
                raise part.snippet.error(written, f"a subscript must be an integer, not {subscript.dtype}")
        value = values.read(tensor, subscripts)
        self.places.setdefault(value.expr, (part, node))
        return value

    def _node(self, node: ast.expr, args: list[object]) -> object:
        match node:
            case ast.Constant(str()):
                return node.value
            case ast.Constant(int() | float()) if not isinstance(node.value, bool):
                return number(node.value)
            case ast.Name("_id"):
                raise ProgramError("_id is supplied by some of Antares' back ends, and has no meaning here")
            case ast.Name(name) if axis_name(node):
                return values.from_index(self._axes[name].index)
            case ast.Name(name) if name in self._sizes and name not in self._tensors:
                return values.whole_number(self._sizes[name])
            case ast.Name(name) if name in self._floats and name not in self._tensors:
                return values.plain_float(self._floats[name])
            case ast.Name(name):
                return tensor_named(name, self._tensors)
            case ast.List() | ast.Tuple():
                return args
            case ast.BinOp(op=op) | ast.UnaryOp(op=op) | ast.Compare(ops=[op]):
                if all(isinstance(arg, int | float) for arg in args):
                    return calculate(op, *args)
                return _unary(op, _value(args[0])) if len(args) == 1 else _binary(op, *args)
            case ast.Call(ast.Attribute(attr=name)):
                return _invoke("method", name, self._methods, node, args)
            case ast.Call(ast.Name(name)):
                return _invoke("function", name, self._functions, node, args)
        raise ProgramError("this is not part of einstein_v2")

    def _alter(self, written: object) -> Value:
        found = isinstance(written, str) and _NAMED_NUMBER.fullmatch(written)
        if not found:
            raise ProgramError("alter takes a name and a number, as in alter(`n:1024`)")
        return self._alter_method(float(found[2]) if found[3] else int(found[2]), found[1])

    def _alter_method(self, x: object, /, name: object) -> Value:
        if not isinstance(name, str):
            raise ProgramError("alter takes a name, as in const(1024).alter(`n`)")
        value = _value(x)
        if name not in self._sizes:
            return value
        return values.cast(values.from_index(self._sizes[name], DType.INT64), value.dtype)


def _invoke(
    kind: str, name: str, known: Mapping[str, Callable[..., object]], node: ast.Call, args: list[object]
) -> object:
    if name not in known:
        raise ProgramError(f"unknown {kind} {name}; use one of {', '.join(known)}. Maths is written x.call(`exp`)")
    count = len(args) - len(node.keywords)
    keywords = {keyword.arg or "**": arg for keyword, arg in zip(node.keywords, args[count:], strict=True)}
    try:
        inspect.signature(known[name]).bind(*args[:count], **keywords)
    except TypeError as error:
        raise ProgramError(f"wrong arguments for {name}: {error}") from None
    return known[name](*args[:count], **keywords)


def _value(item: object) -> Value:
    if isinstance(item, Value):
        return item
    if isinstance(item, int | float):
        return values.literal(item)
    if isinstance(item, Tensor) and not item.rank:
        return values.read(item, [])
    if isinstance(item, Tensor):
        raise ProgramError(f"the tensor {item.name} needs subscripts")
    raise ProgramError(f"a number is needed here, not a {'string' if isinstance(item, str) else 'list'}")


def _unary(op: ast.AST, x: Value) -> Value:
    if isinstance(op, ast.Invert):
        return values.logical("not", x)
    if isinstance(op, ast.USub):
        if x.digits is not None:
            return values.plain_float(build.apply("sub", 0, x.digits))
        return values.arithmetic("sub", values.literal(0), x, x.dtype)
    raise ProgramError("unary + is not available")


def _binary(op: ast.AST, left: object, right: object) -> Value:
    a, b, kind = _value(left), _value(right), type(op)
    if kind in _PROMOTING:
        return values.arithmetic(_PROMOTING[kind], a, b, values.promoted(a, b))
    if kind in _COMPARISONS:
        return values.compare(_COMPARISONS[kind], *((b, a) if kind in (ast.Gt, ast.GtE) else (a, b)))
    if kind not in _LOGICAL and kind not in _KEEPING_LEFT:
        raise ProgramError("this operator is not available" + "; write x.call(`pow`, [y])" * (kind is ast.Pow))
    if not isinstance(left, Value):
        raise ProgramError(f"a plain number cannot stand left of this operator; write const({left})")
    if kind in _LOGICAL:
        return values.logical(_LOGICAL[kind], a, b)
    if kind is ast.Mod and isinstance(right, float):
        raise ProgramError("a literal divisor of % must be an integer")
    if kind is not ast.Mod and (a.dtype.is_float or b.dtype.is_float):
        raise ProgramError(f"a shift needs integers, not {a.dtype} and {b.dtype}")
    return values.keeping_left(_KEEPING_LEFT[kind], a, b)


def _const(value: object, dtype: object = None) -> Value:
    if isinstance(value, int | float):
        return values.literal(value, None if dtype is None else dtype_named(dtype))
    return _value(value) if dtype is None else _cast(value, dtype)


def _cast(x: object, /, dtype: object) -> Value:
    return values.cast(_value(x), dtype_named(dtype))


def _dtype(x: object, /) -> str:
    dtype = (x if isinstance(x, Tensor) else _value(x)).dtype
    return str(DType.INT8 if dtype is DType.BOOL else dtype)


def _val(x: object, /, dimension: object = None) -> Value:
    if isinstance(x, Tensor):
        if not isinstance(dimension, int) or not -x.rank <= dimension < x.rank:
            raise ProgramError(f"{x.name}.val takes the number of one of its {x.rank} dimensions")
        return values.from_index(x.shape[dimension])
    axis = x.index.atom if isinstance(x, Value) and x.index is not None else None
    if not isinstance(axis, Axis) or dimension is not None:
        raise ProgramError("val is written AXIS.val() or tensor.val(dimension)")
    return values.from_index(axis.extent)


def _when(x: object, /, conditions: object, other: object, merge_op: object = "all") -> Value:
    if merge_op not in ("all", "any"):
        raise ProgramError("merge_op must be `all` or `any`")
    tests = [_value(condition) for condition in _listed(conditions)]
    if not tests:
        raise ProgramError(".when needs at least one condition")
    for test in tests:
        if test.dtype.is_float:
            raise ProgramError(f"a condition must be an integer, not {test.dtype}; compare it with something")
    merged = reduce(partial(values.logical, "and" if merge_op == "all" else "or"), tests)
    return values.choose(merged, _value(x), _value(other))


def _call(x: object, /, name: object, args: object = None, dtype: object = None, output_dtype: object = None) -> Value:
    if not isinstance(name, str):
        raise ProgramError("a function's name is needed first, such as `exp`")
    given = output_dtype if dtype is None else dtype
    arguments = [x] if args is None else [x, *_listed(args)]
    return calls.call(name, [_value(arg) for arg in arguments], None if given is None else dtype_named(given))


def _f_op(name: object, x: object, *args: object, dtype: object = None, output_dtype: object = None) -> Value:
    return _call(x, name, list(args), dtype, output_dtype)


def _listed(item: object) -> list[object]:
    return item if isinstance(item, list) else [item]
