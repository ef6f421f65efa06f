"""Loads and stores of scalars and vectors, whole, partial or masked."""

from typing import NamedTuple

from einfuse._backends.cpu.emit.text import Text, Value, constant_vector, mangled, type_name


class Access(NamedTuple):
    """The first `active` of `width` elements at `pointer`, where `mask` holds. A gather has a vector of pointers."""

    pointer: Value
    element: str
    bytes: int
    width: int = 1
    active: int = 1
    mask: Value | None = None


class Memory:
    def __init__(self, text: Text, has_cheap_masks: bool) -> None:
        self.text, self.has_cheap_masks = text, has_cheap_masks
        self._elsewhere: Value | None = None

    def load(self, access: Access) -> Value:
        text, element, width = self.text, access.element, access.width
        pointer, mask = self._resolve(access)
        if mask is not None:
            name = "load" if pointer.width == 1 else "gather"
            zeros = Value("zeroinitializer", element, width)
            call = text.call(zeros.type, self._intrinsic(name, access), pointer, mask, zeros)
            return text.here(_aligned(call, pointer, access), element, width)
        value = text.here(
            f"load {type_name(element, access.active)}, {pointer.typed}, align {access.bytes}", element, access.active
        )
        if access.active in (1, width):
            return text.splat(value, width)
        zeros = Value("zeroinitializer", element, access.active)
        return text.shuffle(value, zeros, [min(place, access.active) for place in range(width)])

    def store(self, access: Access, value: Value) -> None:
        text = self.text
        value = text.splat(value, access.width)
        if access.active == 1 < access.width and access.pointer.width == 1:
            # LLVM 22 turns a one-lane masked store of a truncated vector into a scalar store of the wide element.
            first = access.mask and text.first_lane(access.mask)
            value, access = text.first_lane(value), access._replace(width=1, mask=first)
        pointer, mask = self._resolve(access)
        if mask is not None:
            name = "store" if pointer.width == 1 else "scatter"
            text.line(_aligned(text.call("void", self._intrinsic(name, access), value, pointer, mask), pointer, access))
            return
        if access.active < access.width:
            value = text.shuffle(value, value, list(range(access.active)))
        text.line(f"store {value.typed}, {pointer.typed}, align {access.bytes}")

    def _resolve(self, access: Access) -> tuple[Value, Value | None]:
        """The pointer, and the mask of lanes if a masked instruction is needed."""
        text, pointer, mask = self.text, access.pointer, access.mask
        if mask is None and pointer.width == 1 and access.active == access.width:
            return pointer, None
        if mask is not None and mask.width == 1 and pointer.width == 1:
            # Redirecting the access is cheaper than a branch or a masked instruction.
            self._elsewhere = self._elsewhere or text.alloca("[1024 x i8]")
            pointer, mask = text.select(mask, pointer, self._elsewhere), None
        partial = access.active < access.width
        if pointer.width > 1 or (partial and (mask is not None or self.has_cheap_masks)):
            leading = constant_vector([int(place < access.active) for place in range(access.width)], "i1")
            mask = leading if mask is None else text.binary("and", mask, leading)
        return pointer, mask and text.splat(mask, access.width)

    @staticmethod
    def _intrinsic(name: str, access: Access) -> str:
        return f"llvm.masked.{name}.{mangled(access.element, access.width)}.{mangled('ptr', access.pointer.width)}"


def _aligned(call: str, pointer: Value, access: Access) -> str:
    return call.replace(f"{pointer},", f"{pointer.type} align {access.bytes} {pointer.text},", 1)


def offset_pointer(text: Text, pointer: Value, element: str, offset: Value | int) -> Value:
    if isinstance(offset, int):
        step = f"getelementptr {element}, {pointer.typed}, i64 {offset}"
        return text.pure(step, "ptr", 1, pointer) if offset else pointer
    if offset.text == "0":
        return pointer
    return text.pure(f"getelementptr {element}, {pointer.typed}, {offset.typed}", "ptr", offset.width, pointer, offset)
