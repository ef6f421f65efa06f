"""Spells the functions of `language.py`, and constant records, as LLVM IR."""

import ast
import builtins
import functools
import inspect
import itertools
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from einfuse._base.errors import CompilerError
from einfuse._runtime.native import language
from einfuse._runtime.native.language import WORD, Int32, Linkage, Record, Row, Symbol, annotations_of, linkages

Native = Callable[..., Any]

_BINARY: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "udiv", ast.Mod: "urem"}
_BINARY |= {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "lshr"}
_ORDERS: dict[type, str] = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}
_ATOMICS: dict[Native, str] = {language.atomic_swap: "xchg", language.atomic_add: "add"}
_ATOMICS |= {language.atomic_min: "min", language.atomic_max: "max"}


class _Value(NamedTuple):
    text: str
    type: Any = int


def symbol_of(function: Native) -> str:
    if linkages[function] is Linkage.FOREIGN:
        return function.__name__
    return f"einfuse.{function.__module__.rpartition('.')[2]}.{function.__name__}"


class TranslationUnit:
    """One module of LLVM IR. Native functions that it uses are only declared, until `define_callees`.

    `convention` is that of the system's functions, where it is not the one that the triple implies.
    """

    def __init__(self, attributes: str = "", convention: str = "") -> None:
        self.attributes, self.convention = attributes, convention
        self._definitions: dict[str, str] = {}
        self._declarations: dict[str, str] = {}
        self._used: dict[Native, None] = {}

    def __str__(self) -> str:
        declared = [text for symbol, text in self._declarations.items() if symbol not in self._definitions]
        return "\n".join([*declared, *self._definitions.values(), ""])

    def define(self, function: Native, symbol: str | None = None, is_public: bool = True) -> None:
        tree, symbol = _definitions_in(inspect.getfile(function))[function.__name__], symbol or symbol_of(function)
        head = "internal " * (not is_public) + self._head(function, symbol)
        self._definitions[symbol] = _Function(self, tree, function.__globals__).text(head)

    def define_text(self, source: str, names: Mapping[str, Any], prefix: str) -> None:
        """Generated functions. Each gets the symbol `prefix` + its name, and returns a word."""
        trees = [tree for tree in ast.parse(source).body if isinstance(tree, ast.FunctionDef)]
        scope = {**names, **{tree.name: Symbol(prefix + tree.name) for tree in trees}}
        for tree in trees:
            parameters = ", ".join(f"i64 %{argument.arg}" for argument in tree.args.args)
            head = f"internal i64 @{prefix}{tree.name}({parameters})"
            self._definitions[prefix + tree.name] = _Function(self, tree, scope).text(head)

    def define_callees(self, provided: Mapping[str, Native | str]) -> None:
        """All that the functions so far need. `provided` has a function or a text of LLVM IR for each such name."""
        while missing := [
            x for x in self._used if linkages[x] is not Linkage.FOREIGN and symbol_of(x) not in self._definitions
        ]:
            for function in missing:
                body = provided[function.__name__] if linkages[function] is Linkage.PROVIDED else function
                if isinstance(body, str):
                    self._definitions[symbol_of(function)] = body.replace("$symbol", symbol_of(function))
                else:
                    self.define(body, symbol_of(function), is_public=False)

    def define_data(self, symbol: str, root: Record | bytes) -> None:
        """A field is a number, a `Symbol`, a record, bytes, or a list for a row."""
        words: list[str] = []

        def place(items: Sequence[Any]) -> str:
            """Lays the items out one after another, and gives the address of the first."""
            cells = [cell for item in items for cell in (vars(item).values() if isinstance(item, Record) else [item])]
            start = len(words)
            words.extend([""] * len(cells))
            words[start : start + len(cells)] = list(map(word, cells))
            return f"ptrtoint (ptr getelementptr (i64, ptr @{symbol}, i64 {start}) to i64)"

        def word(cell: Any) -> str:
            if isinstance(cell, bytes):
                return place([int.from_bytes(cell[k : k + WORD], "little") for k in range(0, len(cell) + 1, WORD)])
            if isinstance(cell, Record | list | tuple):
                return place([cell] if isinstance(cell, Record) else cell)
            return self.address(cell) if isinstance(cell, Symbol) else _literal(cell)

        word(root)
        kind = "private constant" if isinstance(root, bytes) else "constant"
        self._definitions[symbol] = f"@{symbol} = {kind} [{len(words)} x i64] [i64 {', i64 '.join(words)}]"

    def address(self, target: Symbol | Native | bytes) -> str:
        if isinstance(target, bytes):
            self.define_data(name := f"text.{target.hex()}", target)
        elif isinstance(target, Symbol):
            self._declarations.setdefault(name := target.name, f"declare i64 @{name}()")
        else:
            name = self.use(target)
        return f"ptrtoint (ptr @{name} to i64)"

    def use(self, function: Native) -> str:
        symbol, self._used[function] = symbol_of(function), None
        if symbol not in self._declarations:
            self._declarations[symbol] = f"declare {self._head(function, symbol)}"
        return symbol

    def convention_of(self, function: Native) -> str:
        return self.convention if linkages[function] in (Linkage.ENTRY, Linkage.FOREIGN) else ""

    def _head(self, function: Native, symbol: str) -> str:
        *parameters, (_, result) = annotations_of(function).items()
        listed = ", ".join(f"{_width(hint)} %{name}" for name, hint in parameters)
        return f"{self.convention_of(function)} {_width(result)} @{symbol}({listed})"


@functools.cache
def _definitions_in(file: str) -> dict[str, ast.FunctionDef]:
    return {x.name: x for x in ast.parse(Path(file).read_bytes()).body if isinstance(x, ast.FunctionDef)}


def _width(hint: Any) -> str:
    return "i32" if hint == Int32 else "i64"


def _literal(number: int) -> str:
    return str((number + 2**63) % 2**64 - 2**63)


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Record)


class _Function:
    """Each variable is a slot on the stack, which LLVM then puts in a register."""

    def __init__(self, unit: TranslationUnit, tree: ast.FunctionDef, scope: Mapping[str, Any]) -> None:
        self._unit, self._tree, self._scope = unit, tree, scope
        self._lines, self._slots, self._numbers = list[str](), list[str](), itertools.count()
        self._variables: dict[str, _Value] = {}
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` go

    def text(self, head: str) -> str:
        for argument in self._tree.args.args:
            hint = self._constant(argument.annotation)
            self._assign(ast.Name(argument.arg), self._widened(f"%{argument.arg}", hint))
        self._block([*self._tree.body[ast.get_docstring(self._tree) is not None :], ast.Return()])
        opening = f"define {head} nounwind {self._unit.attributes} {{"
        return "\n".join([opening, "entry.:", *self._slots, *self._lines, "unreachable", "}"])

    def _refusal(self, node: ast.AST) -> CompilerError:
        return CompilerError(f"native function {self._tree.name} cannot have `{ast.unparse(node)}`")

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"%t.{(number := next(self._numbers))} = {instruction}")
        return f"%t.{number}"

    def _slot(self) -> str:
        self._slots.append(f"%s.{(number := next(self._numbers))} = alloca i64")
        return f"%s.{number}"

    def _labels(self, count: int) -> list[str]:
        return [f"b.{next(self._numbers)}" for _ in range(count)]

    def _jump(self, target: str, following: str | None = None) -> None:
        self._lines += [f"br label %{target}", f"{following or self._labels(1)[0]}:"]

    def _widened(self, text: str, hint: Any) -> _Value:
        return _Value(self._emit(f"sext i32 {text} to i64")) if hint == Int32 else _Value(text, hint)

    def _typed(self, text: str, hint: Any) -> str:
        return f"i32 {self._emit(f'trunc i64 {text} to i32')}" if hint == Int32 else f"i64 {text}"

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, list(map(self._value, values)), strict=True):
                    self._assign(target, value)
            case ast.Assign([target], source):
                self._assign(target, self._value(source))
            case ast.AugAssign(target, operator, source):
                self._assign(target, self._value(ast.BinOp(target, operator, source)))
            case ast.Expr(source):
                self._value(source)
            case ast.Return(returned):
                result = self._value(returned).text if returned else "0"
                self._lines += [
                    f"ret {self._typed(result, self._constant(self._tree.returns))}",
                    f"{self._labels(1)[0]}:",
                ]
            case ast.If(condition, body, alternative):
                then, otherwise, after = self._labels(3)
                self._test(condition, then, otherwise, then)
                self._block(body)
                self._jump(after, otherwise)
                self._block(alternative)
                self._jump(after, after)
            case ast.While(condition, body, []):
                self._loop(condition, body)
            case ast.For(target, ast.Call(ast.Name("range"), [_] | [_, _] as bounds), body, []):
                count, end = (ast.Name(name) for name in self._labels(2))
                for name, bound in zip((count, end), [ast.Constant(0), *bounds][-2:], strict=True):
                    self._assign(name, self._value(bound))
                advance = [ast.Assign([target], count), ast.AugAssign(count, ast.Add(), ast.Constant(1))]
                self._loop(ast.Compare(count, [ast.Lt()], [end]), [*advance, *body])
            case ast.Continue() | ast.Break():
                self._jump(self._loops[-1][isinstance(node, ast.Break)])
            case _:
                raise self._refusal(node)

    def _loop(self, condition: ast.expr, body: Sequence[ast.stmt]) -> None:
        top, inside, after = self._labels(3)
        self._jump(top, top)
        self._test(condition, inside, after, inside)
        self._loops.append((top, after))
        self._block(body)
        self._loops.pop()
        self._jump(top, after)

    def _test(self, node: ast.expr, yes: str, no: str, following: str) -> None:
        """Branch on the truth of `node`, and go on writing at the label `following`."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self._test(operand, no, yes, following)
            case ast.BoolOp(operator, [*others, last]):
                for operand, onward in zip(others, self._labels(len(others)), strict=True):
                    self._test(operand, *((onward, no) if isinstance(operator, ast.And) else (yes, onward)), onward)
                return self._test(last, yes, no, following)
            case ast.Compare(first, orders, operands):
                values = [self._value(operand).text for operand in (first, *operands)]
                pairs = zip(orders, values, values[1:], strict=False)
                truths = [self._emit(f"icmp {_ORDERS[type(order)]} i64 {a}, {b}") for order, a, b in pairs]
                truth = functools.reduce(lambda a, b: self._emit(f"and i1 {a}, {b}"), truths)
            case _:
                truth = self._emit(f"icmp ne i64 {self._value(node).text}, 0")
        self._lines += [f"br i1 {truth}, label %{yes}, label %{no}", f"{following}:"]
        return None

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name) and target.id not in self._variables:
            self._variables[target.id] = _Value(self._slot(), value.type)
        self._lines.append(f"store i64 {value.text}, ptr {self._place(target).text}")

    def _place(self, node: ast.expr) -> _Value:
        """A pointer to a variable, a field or an element, with the type of what lies there."""
        match node:
            case ast.Name(name):
                return self._variables[name]
            case ast.Attribute(owner, name):
                base = self._value(owner)
                fields = annotations_of(base.type)
                hint, offset = fields[name], str(WORD * list(fields).index(name))
            case ast.Subscript(row, place):
                base = self._value(row)
                (hint,) = typing.get_args(base.type)
                stride = language.size_of(hint) if _is_record(hint) else WORD
                offset = self._emit(f"mul i64 {self._value(place).text}, {stride}")
            case _:
                raise self._refusal(node)
        start = self._emit(f"inttoptr i64 {base.text} to ptr")
        return _Value(self._emit(f"getelementptr i8, ptr {start}, i64 {offset}"), hint)

    def _is_local(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return not isinstance(node, ast.Name) or node.id in self._variables

    def _constant(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Name(name):
                return self._scope[name] if name in self._scope else getattr(builtins, name)
            case ast.Attribute(owner, name):
                return getattr(self._constant(owner), name)
            case ast.Subscript(generic, argument):
                return self._constant(generic)[self._constant(argument)]
            case ast.Constant(value):
                return value
        return None

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript() if self._is_local(node):
                pointer, hint = self._place(node)
                is_inline = isinstance(node, ast.Subscript) and _is_record(hint)
                return _Value(
                    self._emit(f"ptrtoint ptr {pointer} to i64" if is_inline else f"load i64, ptr {pointer}"), hint
                )
            case ast.Name() | ast.Attribute() | ast.Constant():
                constant = self._constant(node)
                return _Value(_literal(constant) if isinstance(constant, int) else self._unit.address(constant))
            case ast.BinOp(a, operator, b):
                return _Value(self._emit(f"{_BINARY[type(operator)]} i64 {self._value(a).text}, {self._value(b).text}"))
            case ast.UnaryOp(ast.USub() | ast.Invert() as sign, operand):
                return self._value(ast.BinOp(ast.Constant(-isinstance(sign, ast.Invert)), ast.Sub(), operand))
            case ast.UnaryOp(ast.Not()) | ast.BoolOp() | ast.Compare():
                return self._value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(condition, then, otherwise):
                name = ast.Name(self._labels(1)[0])
                self._statement(ast.If(condition, [ast.Assign([name], then)], [ast.Assign([name], otherwise)]))
                return self._value(name)
            case ast.NamedExpr(target, source):
                self._assign(target, value := self._value(source))
                return value
            case ast.Call(callee, arguments, []) if self._is_local(callee):
                address, hint = self._value(callee)
                parameters, result = typing.get_args(hint)
                return self._call("", self._emit(f"inttoptr i64 {address} to ptr"), arguments, [*parameters, result])
            case ast.Call(callee, arguments, []):
                return self._named_call(self._constant(callee), arguments) or self._intrinsic(node)
        raise self._refusal(node)

    def _call(self, convention: str, callee: str, arguments: Sequence[ast.expr], hints: Sequence[Any]) -> _Value:
        values = [self._typed(self._value(x).text, hint) for x, hint in zip(arguments, hints[:-1], strict=True)]
        call = f"call {convention} {_width(hints[-1])} {callee}({', '.join(values)})"
        return self._widened(self._emit(call), hints[-1])

    def _named_call(self, function: Any, arguments: Sequence[ast.expr]) -> _Value | None:
        if isinstance(function, Symbol):
            return self._call("", f"@{function.name}", arguments, [int] * (len(arguments) + 1))
        if function not in linkages:
            return None
        convention, symbol = self._unit.convention_of(function), self._unit.use(function)
        return self._call(convention, f"@{symbol}", arguments, list(annotations_of(function).values()))

    def _intrinsic(self, node: ast.Call) -> _Value:
        function, (first, *others) = self._constant(node.func), node.args
        if function is typing.cast:
            return _Value(self._value(others[0]).text, self._constant(first))
        if function is language.size_of:
            return _Value(str(language.size_of(self._constant(first))))
        if function is language.on_stack:
            memory = self._emit(f"alloca i64, i64 {self._value(first).text}")
            return _Value(self._emit(f"ptrtoint ptr {memory} to i64"), Row[int])
        if function is language.load_byte:
            pointer = self._emit(f"inttoptr i64 {self._value(first).text} to ptr")
            return _Value(self._emit(f"zext i8 {self._emit(f'load i8, ptr {pointer}')} to i64"))
        if function in (min, max, abs):
            a = self._value(first).text
            b = self._emit(f"sub i64 0, {a}") if function is abs else self._value(*others).text
            order = self._emit(f"icmp {'slt' if function is min else 'sgt'} i64 {a}, {b}")
            return _Value(self._emit(f"select i1 {order}, i64 {a}, i64 {b}"))
        place, values = f"ptr {self._place(first).text}", ", ".join(f"i64 {self._value(x).text}" for x in others)
        if function is language.address_of:
            return _Value(self._emit(f"ptrtoint {place} to i64"))
        if function is language.atomic_load:
            return _Value(self._emit(f"load atomic i64, {place} seq_cst, align 8"))
        if function is language.compare_and_swap:
            pair = self._emit(f"cmpxchg {place}, {values} seq_cst seq_cst, align 8")
            return _Value(self._emit(f"extractvalue {{ i64, i1 }} {pair}, 0"))
        if function in _ATOMICS:
            return _Value(self._emit(f"atomicrmw {_ATOMICS[function]} {place}, {values} seq_cst, align 8"))
        raise self._refusal(node)
