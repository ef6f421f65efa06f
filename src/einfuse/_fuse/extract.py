"""Cuts each group out of the program as a `Kernel`, with axes in memory order and flat addresses outside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from einfuse._expr.index import Axis, Index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source
from einfuse._fuse.alike import Likenesses, Renaming
from einfuse._fuse.groups import Group, Partition
from einfuse._fuse.layout import Layouts
from einfuse._fuse.merge_axes import merge_axes
from einfuse._fuse.names import names_for
from einfuse._tensor.ir import Constant, Input, Reserve, Scatter, Stage, Tensor, flatten, indices_of, make_axes
from einfuse._tensor.kernel import Kernel, Param, Store, handle


@dataclass(frozen=True)
class Instance:
    """One use of a kernel: `tensors` are what its params stand for. `boundary` says why it ends where it does.

    `renaming` has this use's own sizes for the kernel's, where they differ. `names` has the author's for its stages and
    params.
    """

    kernel: Kernel
    tensors: tuple[Tensor, ...]
    origins: tuple[str, ...]
    boundary: str
    renaming: Renaming = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)


def extract_kernels(partition: Partition, layouts: Layouts) -> list[Instance]:
    """In an order in which they can run. Instances that compute alike have the same `Kernel` object."""
    instances, known, likenesses = [], dict[str, tuple[Kernel, Renaming]](), Likenesses()
    names = names_for(layouts.program.tensors)
    for node in partition.nodes:
        cutter = _Cutter(partition, layouts)
        if isinstance(node, Group):
            members = sorted(node.stages, key=partition.position.__getitem__)
            computed: list[Tensor] = [*members]
            kernel, boundary = cutter.group(node, members), node.boundary or "it writes only results"
            origins = tuple(dict.fromkeys(origin for stage in members for origin in stage.origins))
        else:
            assert isinstance(node, Scatter)
            computed = [node, node]
            kernel, origins, boundary = cutter.scatter(node), (node.name,), "a scatter may write anywhere"
        if kernel.text not in known:
            known[kernel.text] = likenesses.first_like(merge_axes(kernel) if isinstance(node, Group) else kernel)
        shared, renaming = known[kernel.text]
        own = {param.name: names[x] + "_out" * (x in computed) for x, param in cutter.params.items()}
        own |= {stage.name: names[x] for stage, x in zip(kernel.stages, computed[-len(kernel.stages) :], strict=True)}
        if len(kernel.stages) > 1 and isinstance(node, Scatter):
            own["s0"] += "_copy"
        instances.append(Instance(shared, tuple(cutter.params), origins, boundary, renaming, own))
    return instances


class _Cutter:
    def __init__(self, partition: Partition, layouts: Layouts) -> None:
        self.partition, self.layouts = partition, layouts
        self.params: dict[Tensor, Param] = {}
        self.inside: dict[Source, tuple[Tensor, list[int]]] = {}

    def group(self, group: Group, members: list[Stage]) -> Kernel:
        aligned = [stage for stage in members if stage in group.aligned]
        lead = next((stage for stage in aligned if stage in self.layouts.roles), aligned[-1])
        loops = sorted(range(group.shared), key=lambda x: self.layouts[lead].order.index(group.aligned[lead][x]))
        stages, stores = list[Stage](), {}
        for old in members:
            first = [group.aligned[old][x] for x in loops] if old in group.aligned else []
            order = first + [axis for axis in self.layouts[old].order if axis not in first]
            column = old.axes[self.layouts.roles[old].column] if old in self.layouts.roles else None
            reduced = self.layouts.reduction_order(old, column)
            axes, reduce_axes = (
                make_axes(old.shape[axis] for axis in order),
                make_axes((k.extent for k in reduced), "k"),
            )
            mapper = self._mapper([old.axes[axis] for axis in order] + reduced, axes + reduce_axes)
            if not axes and old is members[-1]:
                axes = make_axes([1])  # a loop for the other stages to be computed in
            stage = Stage(f"s{len(stages)}", axes, mapper.expr(old.body), reduce_axes, old.reducer)
            stages.append(stage)
            self.inside[old] = handle(stage), order
            if self.partition.is_stored(old):
                address = flatten([mapper.index(axis.index) for axis in old.axes], self.layouts[old].strides)
                stores[stage.name] = Store(self._param(old), address)
        names = tuple(self.inside[stage][0].name for stage in aligned)
        return Kernel(tuple(self.params.values()), tuple(stages), stores, names, group.shared)

    def scatter(self, scatter: Scatter) -> Kernel:
        """A copy of the base unless it is written in place, and then a stage that stores at computed addresses."""
        strides, axes = self.layouts[scatter].strides, make_axes(scatter.shape)
        copies = (
            [] if isinstance(scatter.base, Reserve) else [Stage("s0", axes, self._read(scatter.base, indices_of(axes)))]
        )
        own = make_axes(axis.extent for axis in scatter.axes)
        mapper, param = self._mapper(list(scatter.axes), own), self._param(scatter)
        position = [mapper.index(index) for index in scatter.position]
        address, value = flatten(position, strides), mapper.expr(scatter.value)
        if scatter.reducer is not None:
            value = scatter.reducer.combine(Read(param, (address,)), value)
        serial = tuple(axis for axis in own if axis.index not in position)
        stores = {copy.name: Store(param, flatten(indices_of(axes), strides)) for copy in copies}
        stores["s1"] = Store(param, address, serial)
        return Kernel(tuple(self.params.values()), (*copies, Stage("s1", own, value)), stores)

    def _mapper(self, old: list[Axis], new: tuple[Axis, ...]) -> Mapper:
        return Mapper(dict(zip(old, indices_of(new), strict=True)), self._read)

    def _read(self, source: Source, indices: tuple[Index, ...]) -> Expr:
        if source in self.inside:
            local, order = self.inside[source]
            return Read(local, tuple(indices[axis] for axis in order))
        assert isinstance(source, Tensor)
        return Read(self._param(source), (flatten(indices, self.layouts[source].strides),))

    def _param(self, tensor: Tensor) -> Param:
        if tensor not in self.params:
            owned = not isinstance(tensor, Input) and tensor not in self.partition.results
            name, size = f"p{len(self.params)}", self.layouts[tensor].size
            self.params[tensor] = Param(name, size, tensor.dtype, owned=owned, constant=isinstance(tensor, Constant))
        return self.params[tensor]
