"""Digests of what a kernel computes, in which no name has a part. Stored records depend on every detail of them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from einfuse._expr.index import Atom, Axis, Binary, Index, Size
from einfuse._expr.scalar import Const, Expr, Lookup, Op, Read, postorder
from einfuse._tensor.ir import Stage, Tensor
from einfuse._tensor.kernel import Kernel


def spell(index: Index, names: Mapping[Atom, str]) -> str:
    """An index as Python, in a form that depends only on the `names` given to its variables."""

    def atom_text(atom: Atom) -> str:
        if not isinstance(atom, Binary):
            return names[atom]
        a, b = spell(atom.a, names), spell(atom.b, names)
        if atom.spelling.isalpha():
            return f"{atom.spelling}({min(a, b)}, {max(a, b)})"
        return f"({a if a.isalnum() else f'({a})'} {atom.spelling} {b if b.isalnum() else f'({b})'})"

    terms = ["*".join([*sorted(map(atom_text, atoms)), *[str(times)] * (times != 1)]) for atoms, times in index.terms]
    return " + ".join(sorted(terms) + [str(index.offset)] * (index.offset != 0 or not terms))


def sizes_in(kernel: Kernel) -> list[Size]:
    """The kernel's symbolic sizes, ordered by where they occur."""
    extents = [axis.extent for stage in kernel.stages for axis in stage.all_axes] + [p.size for p in kernel.params]
    uses: list[Index | Expr] = [*extents, *(stage.body for stage in kernel.stages)]
    uses += [store.address for store in kernel.stores.values()]

    def pattern(size: Size) -> tuple[list[bool], list[int], str]:
        grown = [-extent.evaluate(lambda var: 1009 if var is size else 101) for extent in extents]
        return [size not in use.vars for use in uses], grown, size.name

    return sorted({var for use in uses for var in use.vars if isinstance(var, Size)}, key=pattern)


def size_names(kernel: Kernel) -> dict[Atom, str]:
    return {size: f"size{place}" for place, size in enumerate(sizes_in(kernel))}


def kernel_key(kernel: Kernel) -> str:
    sizes, places = size_names(kernel), _places(kernel)
    parts: list[object] = [(str(p.dtype), spell(p.size, sizes), p.owned, p.constant) for p in kernel.params]
    for stage in kernel.stages:
        names = sizes | _axis_names(stage)
        parts += [stage.rank, [spell(axis.extent, sizes) for axis in stage.all_axes], *_nodes(stage, places, names)]
        if store := kernel.stores.get(stage.name):
            address = "from data" if store.address.lookups else spell(store.address, names)
            parts.append((places[store.param.name], address, [names[axis] for axis in store.serial]))
    return _digest(parts)


def family_key(kernel: Kernel) -> str:
    """The same for kernels that differ only in extents, strides and constants."""
    places = _places(kernel)
    return _digest([(_outline(stage, places), stage.name in kernel.stores) for stage in kernel.stages])


def stage_key(question: str, stages: Sequence[Stage]) -> str:
    """Names a decision about stages of a program, by their extents and by how they read."""
    parts: list[object] = [question]
    for stage in stages:
        tensors: list[Tensor] = [stage, *stage.operands]
        extents = [axis.extent for axis in stage.all_axes] + [extent for x in stage.operands for extent in x.shape]
        parts += [_outline(stage, {x.name: at for at, x in enumerate(tensors)}), [n.value for n in extents]]
    return _digest(parts)


def _places(kernel: Kernel) -> dict[str, int]:
    return {tensor.name: place for place, tensor in enumerate([*kernel.params, *kernel.stages])}


def _axis_names(stage: Stage) -> dict[Atom, str]:
    return {axis: f"axis{place}" for place, axis in enumerate(stage.all_axes)}


def _label(node: Expr, places: Mapping[str, int]) -> object:
    kind = node.name if isinstance(node, Op) else places[node.source.name] if isinstance(node, Read) else None
    return type(node).__name__, kind, str(node.dtype)


def _nodes(stage: Stage, places: Mapping[str, int], names: dict[Atom, str]) -> Iterator[object]:
    numbers: dict[Expr, int] = {}
    yield stage.reducer and stage.reducer.value
    for node in postorder([stage.body]):
        for atom in (atom for index in node.indices for atom in index.atoms() if isinstance(atom, Lookup)):
            names[atom] = f"data{numbers[atom.value]}"
        operands = [numbers[arg] for arg in node.args], [spell(index, names) for index in node.indices]
        numbers[node] = len(numbers)
        yield _label(node, places), operands, node.bits.hex() if isinstance(node, Const) else None


def _outline(stage: Stage, places: Mapping[str, int]) -> object:
    def axes(index: Index) -> list[int]:
        return sorted(stage.all_axes.index(var) for var in index.vars if isinstance(var, Axis))

    nodes = [(_label(x, places), list(map(axes, x.indices))) for x in postorder([stage.body]) if x.args or x.indices]
    return stage.rank, len(stage.reduce_axes), stage.reducer and stage.reducer.value, nodes


def _digest(parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
