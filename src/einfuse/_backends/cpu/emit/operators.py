"""The LLVM instructions for each scalar operator. None is undefined for any operand, since masked lanes hold junk."""

from einfuse._backends.cpu.emit import halves
from einfuse._backends.cpu.emit.text import Text, Value, constant, element_type
from einfuse._base.dtypes import DType
from einfuse._expr.scalar import Const, Op
from einfuse._target.cpu import Target

_FLOAT = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une",
}  # fmt: skip
_FLOAT_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven",
    "fma": "fmuladd",
}  # fmt: skip
_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "and": "and", "or": "or", "xor": "xor"}


def emit_operator(text: Text, target: Target, node: Op, args: list[Value]) -> Value:
    dtype = node.args[-1].dtype
    if node.name == "select":
        return text.select(*args)
    if node.name == "bitcast":
        return text.convert("bitcast", args[0], element_type(node.dtype))
    if dtype.is_half:
        args = [halves.widen(text, target, arg, dtype) for arg in args]
    if node.name == "cast":
        result = _cast(text, args[0], dtype.accumulator, node.dtype.accumulator)
    else:
        result = _float(text, node, args) if dtype.is_float else _integer(text, node.name, args, dtype)
    return halves.narrow(text, target, result, node.dtype) if node.dtype.is_half else result


def _cast(text: Text, value: Value, source: DType, target: DType) -> Value:
    element = element_type(target)
    if source is target:
        return value
    if target is DType.BOOL:
        return text.binary("fcmp une" if source.is_float else "icmp ne", value, constant(0, value.element))
    if source.is_float and target.is_float:
        return text.convert("fpext" if target.bits > source.bits else "fptrunc", value, element)
    if source.is_float:
        # Narrow targets wrap, as they do in C and NumPy on common machines.
        wide = DType.INT32 if target.bits < 32 else DType.INT64 if target is DType.UINT32 else target
        whole = text.convert("fptosi" if wide.is_signed else "fptoui", value, element_type(wide))
        return _cast(text, text.pure(f"freeze {whole}", whole.element, whole.width, whole), wide, target)
    if target.is_float:
        return text.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if element == value.element:
        return value
    widens = source is DType.BOOL or target.bits > source.bits
    return text.convert(("sext" if source.is_signed else "zext") if widens else "trunc", value, element)


def _float(text: Text, node: Op, args: list[Value]) -> Value:
    name, a, b = node.name, args[0], args[-1]
    if name in _FLOAT:
        return text.binary(_FLOAT[name], a, b)
    if name in _FLOAT_INTRINSICS:
        return text.intrinsic(_FLOAT_INTRINSICS[name], *args)
    if name == "neg":
        return text.pure(f"fneg {a}", a.element, a.width, a)
    if name in ("max", "min", "max_any"):
        numbers = [isinstance(arg, Const) and arg.value == arg.value for arg in node.args]
        if numbers[1]:
            a, b = b, a
        # This is one x86 instruction, and it gives `b` if either is NaN.
        chosen = text.select(text.binary("fcmp olt" if name == "min" else "fcmp ogt", a, b), a, b)
        return chosen if any(numbers) or name == "max_any" else text.select(text.binary("fcmp uno", a, a), a, chosen)
    function = "fmod" if name == "rem" else name  # as an instruction, it would be hoisted out of a rare branch
    return _library_call(text, function + ("f" if a.element == "float" else ""), text.alike(*args))


def _library_call(text: Text, function: str, args: list[Value]) -> Value:
    first = args[0]
    if first.width == 1:
        return text.here(text.call(first.element, function, *args), first.element)
    result = Value("poison", first.element, first.width)
    for place in range(first.width):
        one = _library_call(text, function, [text.shuffle(arg, arg, [place]) for arg in args])
        result = text.here(f"insertelement {result}, {one}, i64 {place}", first.element, first.width)
    return result


def _integer(text: Text, name: str, args: list[Value], dtype: DType) -> Value:
    a, b, sign = args[0], args[-1], "s" if dtype.is_signed else "u"
    zero = constant(0, a.element)
    match name:
        case "lt" | "le":
            return text.binary(f"icmp {sign}{name}", a, b)
        case "eq" | "ne":
            return text.binary(f"icmp {name}", a, b)
        case "max" | "min" | "max_any":
            return text.intrinsic(sign + name[:3], a, b)
        case "neg":
            return text.binary("sub", zero, a)
        case "abs":
            return text.intrinsic("smax", a, text.binary("sub", zero, a)) if dtype.is_signed else a
        case "not":
            return text.binary("xor", a, constant(-1, a.element))
        case "shl" | "shr":
            last = constant(dtype.bits - 1, a.element)
            opcode = "shl" if name == "shl" else "ashr" if dtype.is_signed else "lshr"
            if b.text.isdigit() and int(b.text) < dtype.bits:
                return text.binary(opcode, a, b)
            shifted = text.binary(opcode, a, text.intrinsic("umin", b, last))
            return shifted if opcode == "ashr" else text.select(text.binary("icmp ugt", b, last), zero, shifted)
        case "div" | "rem" | "mod":
            return _divide(text, name, a, b, dtype)
    return text.binary(_INTEGER[name], a, b)


def _divide(text: Text, name: str, a: Value, b: Value, dtype: DType) -> Value:
    zero, one = constant(0, a.element), constant(1, a.element)
    opcode = ("s" if dtype.is_signed else "u") + ("div" if name == "div" else "rem")
    if b.text.isdigit() and int(b.text):
        result = text.binary(opcode, a, b)
    else:
        # Dividing by 0, or the lowest integer by -1, would trap.
        b = text.pure(f"freeze {b}", b.element, b.width, b)
        special = text.binary("icmp ule", text.binary("add", b, one), one) if dtype.is_signed else None
        special = special or text.binary("icmp eq", b, zero)
        result = text.binary(opcode, a, text.select(special, one, b))
        if name == "div":
            result = text.select(special, text.binary("mul", a, b), result)
    if name == "mod" and dtype.is_signed:
        differs = text.binary("icmp slt", text.binary("xor", result, b), zero)
        moves = text.binary("and", differs, text.binary("icmp ne", result, zero))
        result = text.select(moves, text.binary("add", result, b), result)
    return result
