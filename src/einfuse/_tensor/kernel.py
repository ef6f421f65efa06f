"""A fused group of stages, cut loose from its program so that equal kernels are scheduled and compiled once.

Memory outside the kernel is a flat `Param`: layouts and views are all in the addresses. Stages inside it keep their
axes, and are read through a bare `Tensor` of the same name.
"""

from dataclasses import dataclass
from functools import cached_property

from einfuse._base.dtypes import DType
from einfuse._expr.index import Axis, Index
from einfuse._expr.scalar import postorder
from einfuse._tensor.ir import Stage, Tensor


class Param(Tensor):
    """A flat buffer. One that is `owned` is the compiler's own memory, so a vector load may run past its end."""

    def __init__(self, name: str, size: Index, dtype: DType, *, owned: bool, constant: bool = False) -> None:
        super().__init__(name, [size], dtype)
        self.owned, self.constant = owned, constant

    def __repr__(self) -> str:
        return super().__repr__() + (" constant" if self.constant else " owned" if self.owned else "")


@dataclass(frozen=True)
class Store:
    """Where a stage's elements go. Points that differ only on `serial` axes may collide, and then the last one wins."""

    param: Param
    address: Index
    serial: tuple[Axis, ...] = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """`stages` are in topological order; those named in `stores` are the results.

    The first `shared` axes of the `aligned` stages correspond, and among those stages are read at the same position,
    so one loop over them can serve all. The other stages are read only inside the kernel, in any way.
    """

    params: tuple[Param, ...]
    stages: tuple[Stage, ...]
    stores: dict[str, Store]
    aligned: tuple[str, ...] = ()
    shared: int = 0

    @cached_property
    def text(self) -> str:
        """Says all that code generation depends on, so it serves as the kernel's key."""
        stores = [
            f"{store.param.name}[{store.address}] = {name}" + (f" in order of {store.serial}" if store.serial else "")
            for name, store in self.stores.items()
        ]
        sharing = f"{', '.join(self.aligned)} share {self.shared} axes"
        return "\n".join([*map(repr, self.params), *map(repr, self.stages), *stores, sharing])

    def __getstate__(self) -> dict[str, object]:
        """Pickling each node after its children keeps the pickler from recursing down a long expression."""
        return {"nodes": list(postorder(stage.body for stage in self.stages))} | vars(self)


def handle(stage: Stage) -> Tensor:
    """What other stages of the kernel read `stage` through, which lets a step change its body without theirs."""
    return Tensor(stage.name, stage.shape, stage.dtype)
