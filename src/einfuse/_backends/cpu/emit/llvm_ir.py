"""Spells a loop-IR function as LLVM IR.

LLVM runs almost no optimisation on it, so common values are shared and invariant ones hoisted here. Every function is
`i32 NAME(ptr table, ptr slots, i64 first_task, i64 end_task, ptr scratch)`: argument `i` is `table[slots[i]]`, and the
result is 0, or 1 if an index from data was out of range. No name from the user's program appears in the text.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from einfuse._backends.cpu.emit import dots, halves
from einfuse._backends.cpu.emit.memory import Access, Memory, offset_pointer
from einfuse._backends.cpu.emit.operators import emit_operator
from einfuse._backends.cpu.emit.text import Text, Value, constant, constant_vector, element_type, type_name
from einfuse._base.dtypes import DType
from einfuse._expr.build import TRUE
from einfuse._expr.index import ONE, Atom, Binary, FloorDiv, Index, Max, Min, Monomial, Var
from einfuse._expr.scalar import Const, Expr, IndexValue, Lookup, NonNeg, Op, Source, postorder
from einfuse._loops import ir
from einfuse._target.cpu import FLUSHING_MODE, IEEE_MODE, Target

_NARROW = 1 << 30  # indices within this are compared in 32-bit lanes


def emit(function: ir.Function, name: str, target: Target) -> str:
    """A module that defines the one function `name`."""
    emitter = _Emitter(function, target)
    emitter.statements(function.body)
    text, bits = emitter.text, 32 * target.lanes
    extension = f'"target-features"="+{target.dot_feature}" ' if target.dot_feature else ""
    lines = [
        *sorted(text.declarations),
        f"define i32 @{name}(ptr %table, ptr %slots, i64 %first, i64 %end, ptr %scratch) #0 {{",
        "entry:",
        *text.allocas,
        *text.close(),
        "ret i32 0",
        "failed:",
        "ret i32 1",
        "}",
        f'attributes #0 = {{ nounwind "tune-cpu"="{target.tune}" {extension}'
        f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}',
    ]
    return "\n".join(lines) + "\n"


def _stored_type(dtype: DType) -> str:
    return "i8" if dtype is DType.BOOL else element_type(dtype)


def _varies(index: Index | Atom) -> bool:
    return any(isinstance(var, ir.Lane) for var in index.vars)


def _written(body: Sequence[ir.Statement]) -> set[Source]:
    return {statement.place.buffer for statement in ir.walk(body) if isinstance(statement, ir.Write)}


def _operands(node: Expr) -> Sequence[Expr]:
    return node.args[::2] if type(node) is ir.Rarely else node.args


class _Emitter:
    def __init__(self, function: ir.Function, target: Target) -> None:
        self.text, self.target = Text(), target
        self.memory = Memory(self.text, target.has_cheap_masks)
        self.converts_halves = not target.is_x86 or "f16c" in target.features
        self.vars: dict[Var, Value] = {ir.FIRST_TASK: Value("%first", "i64"), ir.END_TASK: Value("%end", "i64")}
        self.bases: dict[ir.Buffer, Value] = {}
        self.registers: dict[tuple[ir.Buffer, int], Value] = {}
        self.mutable = _written(function.body)
        self.readers: dict[Source, list[Expr]] = defaultdict(list)
        for place, buffer in enumerate(function.buffers):
            self.bases[buffer] = self._argument(place, "ptr")
        for place, size in enumerate(function.sizes, len(function.buffers)):
            self.vars[size] = self._argument(place, "i64")

    def _argument(self, place: int, element: str) -> Value:
        text = self.text
        slot = text.here(f"load i64, {offset_pointer(text, Value('%slots', 'ptr'), 'i64', place)}", "i64")
        return text.here(f"load {element}, {offset_pointer(text, Value('%table', 'ptr'), 'i64', slot)}", element)

    def statements(self, body: Sequence[ir.Statement]) -> None:
        text = self.text
        for statement in body:
            match statement:
                case ir.Write():
                    self._store(statement.place, self.expr(statement.value))
                case ir.Together(writes):
                    orders = [list(postorder([write.value], _operands, text.cache)) for write in writes]
                    for node in filter(None, itertools.chain(*itertools.zip_longest(*orders))):
                        self.expr(node)
                    for place, value in [(write.place, self.expr(write.value)) for write in writes]:
                        self._store(place, value)
                case ir.Fetch(buffer, address):
                    flags = [constant(flag, "i32") for flag in (0, 2, 1)]  # a read, into the second level, of data
                    text.line(text.call("void", "llvm.prefetch.p0", self._pointer(buffer, address), *flags))
                case ir.If(condition, inner):
                    taken = self.expr(condition)
                    text.open()
                    self.statements(inner)
                    self._branch(taken)
                case ir.For():
                    self._loop(statement)
                case ir.Flushing(inner):
                    self._set_float_mode(FLUSHING_MODE)
                    text.open()  # so that no value is shared with what follows
                    self.statements(inner)
                    text.line(*text.close())
                    self._set_float_mode(IEEE_MODE)

    def _set_float_mode(self, mode: int) -> None:
        self.text.declarations.add(f"@mode{mode} = private constant i32 {mode}")
        self.text.line(self.text.call("void", "llvm.x86.sse.ldmxcsr", Value(f"@mode{mode}", "ptr")))

    def _store(self, place: ir.Load, value: Value) -> None:
        stored = self.text.convert("zext", value, "i8") if place.dtype is DType.BOOL else value
        self.memory.store(self._access(place), stored)
        self._forget(place.buffer)

    def _forget(self, buffer: Source) -> None:
        for node in self.readers.pop(buffer, ()):
            self.text.cache.pop(node, None)

    def _branch(self, condition: Value) -> None:
        """Close the innermost scope, which runs only if the condition holds."""
        text = self.text
        lines, then, after = text.close(), text.fresh("then"), text.fresh("after")
        text.line(
            f"br {condition}, label %{then}, label %{after}", f"{then}:", *lines, f"br label %{after}", f"{after}:"
        )

    def _loop(self, loop: ir.For) -> None:
        text = self.text
        start, stop = self.index(loop.start), self.index(loop.stop)
        entered = constant(1, "i1") if loop.stop.lo > loop.start.hi else text.binary("icmp slt", start, stop)
        for buffer in _written(loop.body):
            self._forget(buffer)
        counter, top, after = text.alloca("i64"), text.fresh("loop"), text.fresh("after")
        text.open()
        self.vars[loop.var] = current = text.here(f"load i64, {counter}", "i64")
        self.statements(loop.body)
        following = text.here(f"add nsw {current}, 1", "i64")
        again = text.here(f"icmp ne {following}, {stop.text}", "i1")
        text.line(f"store {following}, {counter}", f"br {again}, label %{top}, label %{after}")
        lines = text.close()
        text.line(f"store {start}, {counter}", f"br {entered}, label %{top}, label %{after}", f"{top}:", *lines)
        text.line(f"{after}:")

    def expr(self, root: Expr) -> Value:
        cache = self.text.cache
        if root not in cache:
            for node in postorder([root], _operands, cache):
                self.text.remember(node, self._node(node, [cache[arg] for arg in _operands(node)]))
                for source in node.sources & self.mutable:
                    self.readers[source].append(node)
        return cache[root]

    def _node(self, node: Expr, args: list[Value]) -> Value:
        text = self.text
        match node:
            case Op(name="cast") if not self.converts_halves and DType.FLOAT16 in (node.dtype, node.args[0].dtype):
                return halves.cast(text, args[0], node.args[0].dtype, node.dtype)
            case Op(name="unpack_int8"):
                return dots.unpack(text, args[0])
            case Op() | ir.Dot() if node.name in dots.DOTS:
                return dots.dot(text, self.target, node.name, *args)
            case ir.Word():
                return self.memory.load(Access(self._pointer(node.buffer, node.indices[0]), "i32", 1))
            case Op():
                return emit_operator(text, node, args)
            case ir.Load():
                value = self.memory.load(self._access(node))
                return text.binary("icmp ne", value, constant(0, "i8")) if node.dtype is DType.BOOL else value
            case Const(dtype=DType.BFLOAT16):
                return constant(int.from_bytes(node.bits, "little"), element_type(node.dtype))
            case Const():
                return constant(node.value, element_type(node.dtype))
            case ir.Shuffle():
                return text.shuffle(args[0], args[1], list(node.picks))
            case IndexValue():
                return self.index(node.index)
            case NonNeg():
                return self._nonneg(node.index)
            case ir.Checked():
                value, mask = text.alike(text.pure(f"freeze {args[0]}", "i64", args[0].width, args[0]), args[1])
                outside = text.binary("and", text.binary("icmp uge", value, self.index(node.indices[0])), mask)
                passed = text.fresh("checked")
                text.line(f"br {text.any_lane(outside)}, label %failed, label %{passed}", f"{passed}:")
                return text.here(f"select {mask}, {value}, {value.type} zeroinitializer", "i64", value.width)
        assert isinstance(node, ir.Rarely)
        condition, usual = text.alike(*args)
        result, taken = text.alloca(usual.type), text.any_lane(condition)
        text.line(f"store {usual}, {result}")
        text.open()
        text.line(f"store {text.select(condition, self.expr(node.args[1]), usual)}, {result}")
        self._branch(taken)
        return text.here(f"load {usual.type}, {result}", usual.element, usual.width)

    def _nonneg(self, index: Index) -> Value:
        text = self.text
        varying = Index.from_terms(term for term in index.terms if any(map(_varies, term[0])))
        if not varying.terms or varying.lo < -_NARROW // 64 or varying.hi > _NARROW // 64:
            return text.binary("icmp sge", self.index(index), constant(0, "i64"))
        bound = self.index(varying - index)
        for name, limit in (("smax", -_NARROW), ("smin", _NARROW)):
            bound = text.intrinsic(name, bound, constant(limit, "i64"))
        return text.binary("icmp sge", *(text.convert("trunc", side, "i32") for side in (self.index(varying), bound)))

    def _access(self, place: ir.Load) -> Access:
        buffer, address, lane = place.buffer, place.indices[0], place.lane
        element, size = _stored_type(buffer.dtype), buffer.dtype.bytes
        if buffer.space is ir.Space.REGISTER:
            width = lane.width if lane else 1
            if (buffer, address.offset) not in self.registers:
                self.registers[buffer, address.offset] = self.text.alloca(type_name(element, width))
            return Access(self.registers[buffer, address.offset], element, size, width, width)
        mask = None if place.args[0] is TRUE else self.expr(place.args[0])
        if lane is None:
            return Access(self._pointer(buffer, address), element, size, mask=mask)
        if address.stride(lane) is ONE:
            active = lane.width if place.whole else lane.active
            return Access(self._pointer(buffer, address - lane.index), element, size, lane.width, active, mask)
        varying = Index.from_terms(term for term in address.terms if any(map(_varies, term[0])))
        offsets = self.text.splat(self.index(varying), lane.width)
        if varying.lo >= -_NARROW and varying.hi <= _NARROW:
            offsets = self.text.convert("trunc", offsets, "i32")
        pointers = offset_pointer(self.text, self._pointer(buffer, address - varying), element, offsets)
        return Access(pointers, element, size, lane.width, lane.active, mask)

    def _pointer(self, buffer: ir.Buffer, address: Index) -> Value:
        """One step for each loop level, so that all but the last are hoisted, and a constant one for the operand."""
        element, pointer = _stored_type(buffer.dtype), self._base(buffer)
        levels: dict[int, list[Value]] = defaultdict(list)
        for monomial, coefficient in address.terms:
            term = self._term(monomial, coefficient)
            levels[term.level].append(term)
        for level in sorted(levels):
            pointer = offset_pointer(self.text, pointer, element, self._sum(levels[level]))
            if pointer.level < self.text.level:
                # Were LLVM to see through it, it would move the arithmetic back into the loop.
                pointer = self.text.pure(f"freeze {pointer}", "ptr", pointer.width, pointer)
        return offset_pointer(self.text, pointer, element, address.offset)

    def _base(self, buffer: ir.Buffer) -> Value:
        if buffer not in self.bases:
            if buffer.space is ir.Space.SCRATCH:
                base = offset_pointer(self.text, Value("%scratch", "ptr"), "i8", self.index(buffer.offset))
            else:
                base = self.text.alloca(f"[{buffer.size.hi * buffer.dtype.bytes + buffer.spare} x i8]")
            self.bases[buffer] = base
        return self.bases[buffer]

    def index(self, index: Index) -> Value:
        terms = [self._term(monomial, coefficient) for monomial, coefficient in index.terms]
        return self._sum([*terms, _wrapped(index.offset)] if index.offset or not terms else terms)

    def _sum(self, terms: list[Value]) -> Value:
        total, *rest = sorted(terms, key=lambda term: (term.width, term.level))
        for term in rest:
            total = self.text.binary("add", term, total)
        return total

    def _term(self, monomial: Monomial, coefficient: int) -> Value:
        factors = [self._atom(atom) for atom in monomial]
        total, *rest = sorted(factors, key=lambda factor: (factor.width, factor.level))
        for factor in [_wrapped(coefficient)] * (coefficient != 1) + rest:
            total = self.text.binary("mul", total, factor)
        return total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, ir.Lane):
            return constant_vector(list(range(atom.width)), "i64")
        if isinstance(atom, Var):
            return self.vars[atom]
        if isinstance(atom, Lookup):
            return self.expr(atom.value)
        assert isinstance(atom, Binary)
        if atom.lookups:
            return self._binary(atom)
        return self.text.cache.get(atom) or self.text.remember(atom, self._binary(atom))

    def _binary(self, atom: Binary) -> Value:
        text, a, b = self.text, self.index(atom.a), self.index(atom.b)
        if isinstance(atom, Min | Max):
            return text.intrinsic("smin" if isinstance(atom, Min) else "smax", a, b)
        if atom.b.value is None:
            b = text.intrinsic("smax", b, constant(1, "i64"))
        if atom.a.lo >= 0:
            opcode = "udiv" if isinstance(atom, FloorDiv) else "urem"
            if max(atom.a.hi, atom.b.hi) >= _NARROW:
                return text.binary(opcode, a, b)
            narrow_a = text.convert("trunc", a, "i32")
            narrow_b = text.intrinsic("umax", text.convert("trunc", b, "i32"), constant(1, "i32"))
            divisor = narrow_b if atom.b.value is None else constant(atom.b.value, "i32")
            return text.convert("zext", text.binary(opcode, narrow_a, divisor), "i64")
        # floor(a / b) is ~(~a / b) for a negative a.
        sign = text.binary("ashr", a, constant(63, "i64"))
        quotient = text.binary("xor", text.binary("udiv", text.binary("xor", a, sign), b), sign)
        return quotient if isinstance(atom, FloorDiv) else text.binary("sub", a, text.binary("mul", quotient, b))


def _wrapped(number: int) -> Value:
    return constant((number + 2**63) % 2**64 - 2**63, "i64")
