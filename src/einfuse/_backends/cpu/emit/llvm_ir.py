"""Spells a loop-IR function as LLVM IR.

Registers become SSA values, and each value is written once, in the outermost scope that has its operands. So LLVM need
run almost no optimisation.

Every function is `i32 NAME(ptr table, ptr slots, i64 first_task, i64 end_task, ptr scratch)`: argument `i` is
`table[slots[i]]`, and the result is 0, or 1 if an index from data was out of range. No name from the user's program
appears in the text.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from einfuse._backends.cpu.emit.indices import Indices, varying_part
from einfuse._backends.cpu.emit.memory import Access, Memory, offset_pointer
from einfuse._backends.cpu.emit.operators import emit_operator
from einfuse._backends.cpu.emit.text import Text, Value, constant, element_type
from einfuse._backends.cpu.emit.units import Units, pack_sums, unpack_int8
from einfuse._base.dtypes import DType
from einfuse._expr.build import TRUE
from einfuse._expr.index import Index
from einfuse._expr.scalar import Const, Expr, IndexValue, NonNeg, Op, Source, postorder
from einfuse._loops import ir
from einfuse._loops.definitions import defined_dot, defined_on_tiles, defined_pack_products
from einfuse._target.cpu import FLUSHING_MODE, IEEE_MODE, Target

Registers = dict[tuple[ir.Buffer, int, ir.Lane | None], Value]  # by address and width


def emit(function: ir.Function, name: str, target: Target) -> str:
    """A module that defines the one function `name`."""
    emitter = _Emitter(function, target)
    emitter.statements(emitter.defined)
    text, bits = emitter.text, 32 * target.lanes
    begin, end = emitter.units.entry_and_exit()
    features = ",".join(f"+{feature}" for feature in sorted(emitter.units.features))
    extension = f'"target-features"="{features}" ' if features else ""
    lines = [
        *sorted(text.declarations),
        f"define i32 @{name}(ptr %table, ptr %slots, i64 %first, i64 %end, ptr %scratch) #0 {{",
        "entry:",
        *text.allocas,
        *begin,
        *text.close(),
        *end,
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


def _operands(node: Expr) -> Sequence[Expr]:
    return node.args[::2] if type(node) is ir.Rarely else node.args


def _with_definitions(body: list[ir.Statement]) -> list[ir.Statement]:
    done: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.For | ir.If):
            statement = replace(statement, body=_with_definitions(statement.body))
        done.append(defined_on_tiles(statement) if isinstance(statement, ir.TileStatement) else statement)
    return done


class _Emitter:
    def __init__(self, function: ir.Function, target: Target) -> None:
        self.text, self.target = Text(), target
        self.memory, self.indices = Memory(self.text, target.has_cheap_masks), Indices(self.text, self.expr)
        self.indices.vars |= {ir.FIRST_TASK: Value("%first", "i64"), ir.END_TASK: Value("%end", "i64")}
        self.units = Units(self.text, target)
        self.bases: dict[ir.Buffer, Value] = {}
        self.registers: Registers = {}
        self.written: dict[int, set[Source]] = {}
        self.defined = _with_definitions(function.body) if self.units.lacks_its_tiles else function.body
        self.mutable = self._written(self.defined)
        self.readers: dict[Source, list[Expr]] = defaultdict(list)
        for place, buffer in enumerate(function.buffers):
            self.bases[buffer] = self._argument(place, "ptr")
        for place, size in enumerate(function.sizes, len(function.buffers)):
            self.indices.vars[size] = self._argument(place, "i64")

    def _argument(self, place: int, element: str) -> Value:
        text = self.text
        slot = text.here(f"load i64, {offset_pointer(text, Value('%slots', 'ptr'), 'i64', place)}", "i64")
        return text.here(f"load {element}, {offset_pointer(text, Value('%table', 'ptr'), 'i64', slot)}", element)

    def _written(self, body: Sequence[ir.Statement]) -> set[Source]:
        if id(body) not in self.written:
            found = self.written[id(body)] = set()
            for statement in body:
                if type(statement) is ir.Write or (type(statement) is ir.TileMove and statement.stores):
                    found.add(statement.place.buffer)
                else:
                    found |= self._written(getattr(statement, "body", ()))
        return self.written[id(body)]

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
                case ir.If():
                    self._if(statement)
                case ir.For():
                    self._loop(statement)
                case ir.TileClear(tile):
                    self.units.tile_instruction("x86.tilezero", tile)
                case ir.TileMove():
                    self._move_tile(statement)
                case ir.TileProduct(total, a, b, unit):
                    self.units.tile_product(unit, total, a, b)
                case ir.Flushing(inner):
                    self._set_float_mode(FLUSHING_MODE)
                    before = dict(self.registers)
                    text.open()  # so that no value is shared with what follows
                    self.statements(inner)
                    text.line(*text.close())
                    self._merge(before, None, text.label)
                    self._set_float_mode(IEEE_MODE)

    def _move_tile(self, move: ir.TileMove) -> None:
        buffer = move.place.buffer
        name = "tilestored64" if move.stores else "tileloaddt164" if move.streams else "tileloadd64"
        rows = self._pointer(buffer, move.place.indices[0]), self.indices.value(move.stride * buffer.dtype.bytes)
        self.units.tile_instruction(f"x86.{name}", move.tile, *rows)
        if move.stores:
            self._forget(buffer)

    def _set_float_mode(self, mode: int) -> None:
        self.text.declarations.add(f"@mode{mode} = private constant i32 {mode}")
        self.text.line(self.text.call("void", "llvm.x86.sse.ldmxcsr", Value(f"@mode{mode}", "ptr")))

    def _store(self, place: ir.Load, value: Value) -> None:
        buffer = place.buffer
        if buffer.space is ir.Space.REGISTER:
            width = place.lane.width if place.lane else 1
            self.registers[buffer, place.indices[0].offset, place.lane] = self.text.splat(value, width)
        else:
            stored = self.text.convert("zext", value, "i8") if place.dtype is DType.BOOL else value
            self.memory.store(self._access(place), stored)
        self._forget(buffer)

    def _forget(self, buffer: Source) -> None:
        for node in self.readers.pop(buffer, ()):
            self.text.cache.pop(node, None)

    def _merge(self, before: Registers, bypass: str | None, last: str) -> None:
        """The registers after a body that ended in the block `last`, and that the block `bypass` may have skipped."""
        text, after, self.registers = self.text, self.registers, before
        for key, old in before.items():
            if (new := after[key]) is not old:
                self._forget(key[0])
                if bypass is None:
                    before[key] = Value(new.text, new.element, new.width, text.level)
                else:
                    before[key] = text.here(_phi(old, bypass, new, last), new.element, new.width)

    def _if(self, statement: ir.If) -> None:
        text, condition = self.text, self.expr(statement.condition)
        before, bypass, text.label = dict(self.registers), text.label, text.fresh("then")
        then = text.label
        text.open()
        self.statements(statement.body)
        self._merge(before, bypass, self._end_branch(condition, then))

    def _end_branch(self, condition: Value, then: str) -> str:
        """Close the innermost scope, which begins at `then` and runs if the condition holds. Gives its last block."""
        text = self.text
        lines, last, after = text.close(), text.label, text.fresh("after")
        text.line(f"br {condition}, label %{then}, label %{after}", f"{then}:", *lines, f"br label %{after}")
        text.begin_block(after)
        return last

    def _loop(self, loop: ir.For) -> None:
        text, written = self.text, self._written(loop.body)
        start, stop = self.indices.value(loop.start), self.indices.value(loop.stop)
        entered = None if loop.stop.lo > loop.start.hi else text.binary("icmp slt", start, stop)
        for buffer in written:
            self._forget(buffer)
        before, outside, top, after = self.registers, text.label, text.fresh("loop"), text.fresh("after")
        text.open()
        text.label = top
        carried = {
            key: Value(text.fresh("%v"), old.element, old.width, text.level)
            for key, old in before.items()
            if key[0] in written
        }
        self.registers = before | carried
        self.indices.vars[loop.var] = counter = Value(text.fresh("%v"), "i64", 1, text.level)
        self.statements(loop.body)
        following, last = text.here(f"add nsw {counter}, 1", "i64"), text.label
        text.line(f"br {text.here(f'icmp ne {following}, {stop.text}', 'i1')}, label %{top}, label %{after}")
        lines = text.close()
        text.line(f"br {entered}, label %{top}, label %{after}" if entered else f"br label %{top}", f"{top}:")
        text.line(f"{counter.text} = {_phi(start, outside, following, last)}")
        text.line(
            *[f"{x.text} = {_phi(before[key], outside, self.registers[key], last)}" for key, x in carried.items()]
        )
        text.line(*lines)
        text.begin_block(after)
        self._merge(before, outside if entered else None, last)

    def expr(self, root: Expr) -> Value:
        text, cache, mutable = self.text, self.text.cache, self.mutable
        waiting = [] if root in cache else [root]
        while waiting:
            node, args = waiting[-1], []
            for operand in node.args[::2] if type(node) is ir.Rarely else node.args:
                if (value := cache.get(operand)) is None:
                    waiting.append(operand)
                    break
                args.append(value)
            else:
                text.remember(waiting.pop(), self._node(node, args))
                for source in node.sources:
                    if source in mutable:
                        self.readers[source].append(node)
        return cache[root]

    def _node(self, node: Expr, args: list[Value]) -> Value:
        text = self.text
        if type(node) is ir.Load:
            if node.buffer.space is ir.Space.REGISTER:
                return self.registers[node.buffer, node.indices[0].offset, node.lane]
            value = self.memory.load(self._access(node))
            return text.binary("icmp ne", value, constant(0, "i8")) if node.dtype is DType.BOOL else value
        match node:
            case Op():
                return self._operator(node, args)
            case ir.Dot() if self.units.has(node.unit, max(arg.width for arg in args)):
                return self.units.dot(node.unit, *args)
            case ir.Dot():
                return self.expr(defined_dot(node))
            case ir.Word():
                return self.memory.load(self._access(node))
            case Const() if node.dtype.is_half:
                return constant(int.from_bytes(node.bits, "little"), element_type(node.dtype))
            case Const():
                return constant(node.value, element_type(node.dtype))
            case ir.Shuffle():
                a, b = (text.splat(arg, len(node.picks)) if arg.width == 1 else arg for arg in args)
                return text.shuffle(a, b, list(node.picks))
            case IndexValue():
                return self.indices.value(node.index)
            case NonNeg():
                return self.indices.nonneg(node.index)
            case ir.Checked():
                return self._checked(node.indices[0], *args)
        assert isinstance(node, ir.Rarely)
        condition, usual = text.alike(*args)
        taken, bypass, text.label = text.any_lane(condition), text.label, text.fresh("then")
        then = text.label
        text.open()
        rare = text.select(condition, self.expr(node.args[1]), usual)
        return text.here(_phi(usual, bypass, rare, self._end_branch(taken, then)), usual.element, usual.width)

    def _operator(self, node: Op, args: list[Value]) -> Value:
        if node.name == "unpack_int8":
            return unpack_int8(self.text, args[0])
        if node.name == "pack_sums":
            return pack_sums(self.text, *args)
        if node.name == "pack_products":
            return self.units.pack_products(*args) or self.expr(defined_pack_products(*node.args))
        if node.name == "round_bfloat16":
            return self.units.rounded_to_bfloat16(args[0]) or self.expr(Op("cast", node.args, node.dtype))
        return emit_operator(self.text, self.target, node, args)

    def _checked(self, extent: Index, value: Value, mask: Value) -> Value:
        text = self.text
        value, mask = text.alike(text.pure(f"freeze {value}", "i64", value.width, value), mask)
        outside = text.binary("and", text.binary("icmp uge", value, self.indices.value(extent)), mask)
        passed = text.fresh("checked")
        text.line(f"br {text.any_lane(outside)}, label %failed, label %{passed}")
        text.begin_block(passed)
        return text.here(f"select {mask}, {value}, {value.type} zeroinitializer", "i64", value.width)

    def _access(self, place: ir.Load) -> Access:
        buffer, address, lane = place.buffer, place.indices[0], place.lane
        element, size = _stored_type(place.dtype), buffer.dtype.bytes
        mask = None if place.args[0] is TRUE else self.expr(place.args[0])
        if lane is None:
            return Access(self._pointer(buffer, address), element, size, 1, 1, mask)
        if type(place) is ir.Word or address.is_contiguous_along(lane):
            active = lane.width if place.whole else lane.active
            return Access(self._pointer(buffer, address, lane), element, size, lane.width, active, mask)
        varying = varying_part(address)
        offsets = self.indices.offsets(varying, lane.width)
        pointers = offset_pointer(self.text, self._pointer(buffer, address - varying), element, offsets)
        return Access(pointers, element, size, lane.width, lane.active, mask)

    def _pointer(self, buffer: ir.Buffer, address: Index, lane: ir.Lane | None = None) -> Value:
        """To the first lane. The constant goes last, where it can be a part of the instruction."""
        text, element, key = self.text, _stored_type(buffer.dtype), (buffer, address.terms, self.text.level)
        if (pointer := text.cache.get(key)) is None:
            terms = tuple([term for term in address.terms if term[0] != (lane,)])
            pointer = self.indices.advanced(self._base(buffer), element, terms)
            if not address.lookups:
                text.remember(key, pointer)
        return offset_pointer(text, pointer, element, address.offset)

    def _base(self, buffer: ir.Buffer) -> Value:
        if buffer not in self.bases:
            if buffer.space is ir.Space.SCRATCH:
                base = offset_pointer(self.text, Value("%scratch", "ptr"), "i8", self.indices.value(buffer.offset))
            else:
                base = self.text.alloca(f"[{buffer.size.hi * buffer.dtype.bytes + buffer.spare} x i8]")
            self.bases[buffer] = base
        return self.bases[buffer]


def _phi(first: Value, first_block: str, second: Value, second_block: str) -> str:
    return f"phi {first.type} [{first.text}, %{first_block}], [{second.text}, %{second_block}]"
