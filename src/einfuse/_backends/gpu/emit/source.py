"""Spells a loop-IR function as a kernel. Every name in it is made here, so no text of a model reaches the source.

A CUDA kernel takes its buffers, its sizes and a status word that a failed check sets. An OpenCL device may pass only
1,024 bytes, so there they are entries of a table: offsets into the arena, or if negative, `~offset` into the weights.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from einfuse._backends.gpu.emit.dialects import SPELLINGS
from einfuse._backends.gpu.emit.operators import builtin_type, literal, operation, stored_type, value_type
from einfuse._base.dtypes import DType
from einfuse._base.errors import CompilerError
from einfuse._expr.build import TRUE
from einfuse._expr.index import Atom, Axis, Binary, FloorDiv, Index, Min, Mod, Var, is_nonneg
from einfuse._expr.scalar import Const, Expr, IndexValue, Lookup, NonNeg, Op, Source, postorder
from einfuse._loops import ir
from einfuse._target.gpu import Dialect

_NARROW = 1 << 31


def emit(function: ir.Function, name: str, dialect: Dialect) -> str:
    return _Emitter(function, dialect).kernel(name)


def _loaded(function: ir.Function) -> set[Source]:
    values = []
    for statement in ir.walk(function.body):
        parts = (
            [*statement.place.children(), statement.value]
            if isinstance(statement, ir.Write)
            else ir.parts_of(statement)
        )
        values += [part for part in parts if isinstance(part, Expr)]
    return {source for value in values for source in value.sources}


def _type_of(index: Index) -> str:
    """32 bits, if no partial sum can leave them."""
    bound = abs(index.offset)
    for monomial, term in index.terms:
        for atom in monomial:
            term *= max(-atom.lo, atom.hi, 1)
        bound += abs(term)
    return "i32" if bound < _NARROW else "i64"


class _Emitter:
    def __init__(self, function: ir.Function, dialect: Dialect) -> None:
        self.function, self.dialect, self.spelling = function, dialect, SPELLINGS[dialect]
        self._lines, self._depth, self._numbers = list[str](), 1, itertools.count()
        self._names: dict[ir.Buffer | Var, str] = {}
        self._known: dict[Any, str] = {}  # within one statement; the compiler shares what lies further apart
        self._vectors: dict[Expr, str] = {}
        self._lane = 0

    def kernel(self, name: str) -> str:
        function, spelling = self.function, self.spelling
        written = {line.place.buffer for line in ir.walk(function.body) if isinstance(line, ir.Write)}
        kinds = [f"{spelling.memory}{'const ' * (x not in written)}{stored_type(x.dtype)}*" for x in function.buffers]
        kinds += ["i64"] * len(function.sizes) + [f"{spelling.memory}i32*"]
        names = [*map(self._declare, function.buffers), *map(self._declare, function.sizes), "status"]
        # A qualified pointer tells the compiler that no barrier changes its memory, so loads could move above one.
        loaded = _loaded(function)
        exchanged = {self._names[x] for x in function.buffers if x in written and x in loaded}
        parameters = [
            f"{kind} {spelling.restrict} {name}" if "*" in kind and name not in exchanged else f"{kind} {name}"
            for kind, name in zip(kinds, names, strict=True)
        ]
        if self.dialect is Dialect.OPENCL:
            for place, (kind, parameter) in enumerate(zip(kinds, parameters, strict=True)):
                entry = f"table[first + {place}]"
                pointer = f"({kind})({entry} < 0 ? weights + ~{entry} : arena + {entry})"
                self._line(f"{parameter} = {pointer if '*' in kind else entry};")
            parameters = ["global u8* arena", "global u8* weights", "global const i64* table", "i32 first"]
        # What is volatile stays out of the registers.
        qualifiers = {ir.Space.SHARED: spelling.shared + " ", ir.Space.STACK: "", ir.Space.SCRATCH: "volatile "}
        for space, qualifier in qualifiers.items():
            for buffer in function.declared(space):
                self._line(f"{qualifier}{stored_type(buffer.dtype)} {self._declare(buffer)}[{max(buffer.size.hi, 1)}];")
        self._digits(function.grid, spelling.block)
        self._digits(function.threads, spelling.thread)
        self._statements(function.body)
        head = spelling.kernel.format(threads=function.block_size, name=name)
        return "\n".join([spelling.prelude + f"{head}({', '.join(parameters)}) {{", *self._lines, "}\n"])

    def _declare(self, item: ir.Buffer | Var) -> str:
        prefix = item.space if isinstance(item, ir.Buffer) else "at" if isinstance(item, Axis) else "size"
        self._names[item] = f"{prefix}{next(self._numbers)}"
        return self._names[item]

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _let(self, kind: str, value: str) -> str:
        self._line(f"const {kind} {(name := f'v{next(self._numbers)}')} = {value};")
        return name

    @contextlib.contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _digits(self, axes: Sequence[Axis], number: str) -> None:
        number = f"(u32){number}"
        for axis in axes:
            extent = f"(u32)({self._index(axis.extent)})"
            self._line(f"const i32 {self._declare(axis)} = {number}{f' % {extent}' * (axis is not axes[-1])};")
            number = f"{number} / {extent}"

    def _statements(self, body: Sequence[ir.Statement]) -> None:
        for statement in body:
            self._known.clear()
            match statement:
                case ir.Write(place, value):
                    self._store(place, f"{self._element(place)} = {self._expr(value)};")
                case ir.If(condition, inner):
                    with self._braces(f"if ({self._expr(condition)})"):
                        self._statements(inner)
                case ir.For(ir.Lane() as lane, _, _, [ir.Write() as write]):
                    self._vector_write(lane, write)
                case ir.For(var, start, stop, inner, unroll):
                    first, end, name = self._index(start), self._index(stop), self._declare(var)
                    self._lines += ["#pragma unroll"] * unroll
                    with self._braces(f"for ({_type_of(stop)} {name} = {first}; {name} < {end}; ++{name})"):
                        self._statements(inner)
                case ir.Barrier():
                    self._line(self.spelling.barrier)
                case ir.WarpProduct():
                    self._warp_product(statement)
                case _:
                    raise CompilerError(f"a GPU has no {type(statement).__name__}")

    def _store(self, place: ir.Load, text: str) -> None:
        self._line(text if place.args[0] is TRUE else f"if ({self._expr(place.args[0])}) {text}")

    def _element(self, load: ir.Load) -> str:
        return f"{self._names[load.buffer]}[{self._index(load.indices[0])}]"

    def _vector_terms(self, load: ir.Load, lane: ir.Lane) -> dict[str, object]:
        """For the dialect's templates, at the first lane."""
        pointer = f"{self._names[load.buffer]} + ({self._index(load.indices[0])})"
        kinds = {"type": stored_type(load.dtype), "builtin": builtin_type(load.dtype)}
        return {**kinds, "width": lane.width, "pointer": pointer}

    def _lanes(self, lane: ir.Lane, values: Sequence[Expr]) -> Iterator[int]:
        """Loads the vectors in `values`, and then takes each value of the lane in turn."""
        self._names[lane], self._lane = "0", 0
        for load in (node for node in postorder(values) if isinstance(node, ir.Load) and node.lane):
            terms, name = self._vector_terms(load, lane), f"v{next(self._numbers)}"
            self._line(f"{self.spelling.vector.format(**terms)} {name} = {self.spelling.zero};")
            self._store(load, f"{name} = {self.spelling.vector_load.format(**terms)};")
            self._vectors[load] = name
        for self._lane in range(lane.width):
            self._names[lane] = str(self._lane)
            stale = [key for key in self._known if _varies(key, lane)]
            for key in stale:
                del self._known[key]
            yield self._lane

    def _vector_write(self, lane: ir.Lane, write: ir.Write) -> None:
        place = write.place
        if place.lane is None:
            for _ in self._lanes(lane, [write.value]):
                self._store(place, f"{self._element(place)} = {self._expr(write.value)};")
            return
        self._names[lane] = "0"
        terms, name = self._vector_terms(place, lane), f"v{next(self._numbers)}"
        self._line(f"{self.spelling.vector.format(**terms)} {name};")
        for at in self._lanes(lane, [write.value]):
            self._line(f"{self.spelling.component.format(vector=name, place=at)} = {self._expr(write.value)};")
        self._store(place, self.spelling.vector_store.format(vector=name, **terms))

    def _warp_product(self, product: ir.WarpProduct) -> None:
        operands = [*product.a, *product.b]
        low, high = ([self._expr(operand) for operand in operands] for _ in self._lanes(ir.PAIR, operands))
        inputs = ", ".join(f'"r"((u32){first} | (u32){second} << 16)' for first, second in zip(low, high, strict=True))
        accumulators = ", ".join(f'"+f"({self._element(total)})' for total in product.accumulators)
        kind = "f16" if operands[0].dtype is DType.FLOAT16 else "bf16"
        registers = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
        self._line(f'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};"')
        self._line(f"  : {accumulators} : {inputs});")

    def _expr(self, root: Expr) -> str:
        for node in postorder([root], lambda node: () if _is_vector(node) else node.children(), self._known):
            self._known[node] = (
                literal(node) if isinstance(node, Const) else self._let(value_type(node.dtype), self._node(node))
            )
        return self._known[root]

    def _node(self, node: Expr) -> str:
        if _is_vector(node):
            return self.spelling.component.format(vector=self._vectors[node], place=self._lane)
        args = [self._known[arg] for arg in node.args]
        match node:
            case Op():
                return operation(node, args, self.spelling.single_suffix)
            case IndexValue():
                return self._index(node.index)
            case NonNeg():
                return f"{self._index(node.index)} >= 0"
            case ir.Load():
                return self._element(node) if node.args[0] is TRUE else f"{args[0]} ? {self._element(node)} : 0"
            case ir.Exchange():
                return f"__shfl_xor_sync(0xffffffff, {args[0]}, {node.distance})"
            case ir.Checked():
                inside = self._let("bool", f"(u64){args[0]} < (u64)({self._index(node.indices[0])})")
                self._line(f"if ({args[1]} && !{inside}) *status = 1;")
                return f"{inside} ? {args[0]} : 0"
        raise CompilerError(f"a GPU has no {type(node).__name__}")

    def _index(self, index: Index) -> str:
        is_wide, terms = _type_of(index) == "i64", []
        for monomial, coefficient in index.all_terms or [((), 0)]:
            factors = [
                *map(self._atom, monomial),
                *[f"{coefficient}{'L' * is_wide}"] * (coefficient != 1 or not monomial),
            ]
            terms.append("(i64)" * is_wide + " * ".join(factors))
        return " + ".join(terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self._names[atom]
        if atom not in self._known:
            value = self._expr(atom.value) if isinstance(atom, Lookup) else self._binary(atom)
            self._known[atom] = self._let(_type_of(atom.index), value)
        return self._known[atom]

    def _binary(self, atom: Atom) -> str:
        assert isinstance(atom, Binary)
        kind = max(_type_of(atom.a), _type_of(atom.b))
        a, b = (str(x.value) if x.value is not None else self._let(kind, self._index(x)) for x in (atom.a, atom.b))
        if not isinstance(atom, FloorDiv | Mod):
            return f"{a} {'<' if isinstance(atom, Min) else '>'} {b} ? {a} : {b}"
        b = b if atom.b.lo > 0 else self._let(kind, f"{b} > 0 ? {b} : 1")
        if is_nonneg(atom.a):
            return f"(u{kind[1:]}){a} {'%' if isinstance(atom, Mod) else '/'} (u{kind[1:]}){b}"
        return f"{a} % {b} + ({a} % {b} < 0 ? {b} : 0)" if isinstance(atom, Mod) else f"{a} / {b} - ({a} % {b} < 0)"


def _varies(known: object, lane: ir.Lane) -> bool:
    """From one lane to the next, between which memory may be written."""
    assert isinstance(known, Expr | Atom)
    return lane in known.vars or (isinstance(known, Expr) and bool(known.sources))


def _is_vector(node: Expr) -> bool:
    return isinstance(node, ir.Load) and node.lane is not None
