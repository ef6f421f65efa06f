"""Scalar operators as C. None is undefined for any operand: integers are added and shifted as unsigned ones."""

import math

from einfuse._base.dtypes import DType
from einfuse._expr.scalar import Const, Op

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "decay": "exp", "round": "rint", "rem": "fmod"}
_BUILTINS = {1: "char", 2: "short", 4: "int", 8: "long"}


def value_type(dtype: DType) -> str:
    return "bool" if dtype is DType.BOOL else stored_type(dtype)


def stored_type(dtype: DType) -> str:
    return f"{'u' if dtype.is_half or dtype is DType.BOOL else dtype.kind}{dtype.bits}"


def builtin_type(dtype: DType) -> str:
    """OpenCL's own name for the stored type, from which those of its vectors are made."""
    name = stored_type(dtype)
    return {"f32": "float", "f64": "double"}.get(name) or "u" * (name[0] == "u") + _BUILTINS[dtype.bytes]


def literal(node: Const) -> str:
    kind, bits = value_type(node.dtype), int.from_bytes(node.bits, "little")
    if kind[0] != "f":
        return f"(({kind}){bits}UL)"
    return f"({node.value!r}{'f' * (kind == 'f32')})" if math.isfinite(node.value) else f"{kind}_of_bits({bits}UL)"


def operation(node: Op, args: list[str], single_suffix: str) -> str:
    """`args` are names or literals, so they may be repeated."""
    dtype = node.args[-1].dtype
    match node.name:
        case "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "cast":
            return _cast(args[0], dtype, node.dtype)
        case "bitcast":
            source, target = value_type(dtype), value_type(node.dtype)
            bits = f"bits_of_{source}({args[0]})" if source[0] == "f" else args[0]
            return f"{target}_of_bits({bits})" if target[0] == "f" else f"({target}){bits}"
    args = [_cast(arg, dtype, dtype.accumulator) for arg in args]
    if node.name in _COMPARISONS:
        return f"{args[0]} {_COMPARISONS[node.name]} {args[1]}"
    if not dtype.is_float:
        return f"({value_type(dtype)})({_integer(node.name, args[0], args[-1], dtype)})"
    return _cast(_float(node.name, args, single_suffix * (dtype is not DType.FLOAT64)), dtype.accumulator, dtype)


def _cast(value: str, source: DType, target: DType) -> str:
    if source is target:
        return value
    if source.is_half:
        return _cast(f"from_{source}({value})", DType.FLOAT32, target)
    if target.is_half:
        return f"to_{target}({value})"
    if target is DType.BOOL:
        return f"{value} != 0"
    # Narrow targets wrap, as they do on a CPU.
    wide = "(i32)" if target.bits < 32 else "(i64)" if target is DType.UINT32 else ""
    return f"({value_type(target)}){wide * (source.is_float and target.is_integer)}({value})"


def _float(name: str, args: list[str], suffix: str) -> str:
    a, b = args[0], args[-1]
    match name:
        case "neg":
            return f"-{a}"
        case "max" | "min":
            return f"{a} {'>' if name == 'max' else '<'} {b} || {a} != {a} ? {a} : {b}"
        case "max_any":
            return f"fmax{suffix}({a}, {b})"
        case "mod":
            rest = f"fmod{suffix}({a}, {b})"
            return f"{rest} == 0 ? copysign{suffix}({rest}, {b}) : ({rest} < 0) != ({b} < 0) ? {rest} + {b} : {rest}"
    return f"{a} {_INFIX[name]} {b}" if name in _INFIX else f"{_FUNCTIONS.get(name, name)}{suffix}({', '.join(args)})"


def _integer(name: str, a: str, b: str, dtype: DType) -> str:
    wide = "(u64)" if dtype.bits == 64 else "(u32)"
    traps = f"{b} == 0 || {b} == -1" if dtype.is_signed else f"{b} == 0"
    match name:
        case "max" | "min" | "max_any":
            return f"{a} {'<' if name == 'min' else '>'} {b} ? {a} : {b}"
        case "neg":
            return f"0 - {wide}{a}"
        case "abs":
            return f"{a} < 0 ? 0 - {wide}{a} : {wide}{a}" if dtype.is_signed else a
        case "not":
            return f"{'!' if dtype is DType.BOOL else '~'}{a}"
        case "shr" if dtype.is_signed:
            return f"{a} >> ({wide}{b} < {dtype.bits} ? {b} : {dtype.bits - 1})"
        case "shl" | "shr":
            return f"{wide}{b} < {dtype.bits} ? {wide}{a} {'<<' if name == 'shl' else '>>'} {b} : 0"
        case "div":
            return f"{traps} ? {wide}{a} * {wide}{b} : {wide}({a} / {b})"
        case "mod" if dtype.is_signed:
            return f"{traps} ? 0 : {a} % {b} + ({a} % {b} != 0 && ({a} < 0) != ({b} < 0) ? {b} : 0)"
        case "rem" | "mod":
            return f"{traps} ? 0 : {a} % {b}"
    return f"{wide}{a} {_INFIX[name]} {wide}{b}"
