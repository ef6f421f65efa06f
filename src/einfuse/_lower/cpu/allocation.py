"""Gives scratch tiles to the stages that are computed at one site, sharing them where that is safe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from einfuse._expr.index import Index
from einfuse._expr.scalar import Const, Read, When
from einfuse._lower.storage import Storage, row_unit, scratch_tile
from einfuse._schedule.nest import Block, Nest
from einfuse._schedule.regions import Spans
from einfuse._tensor.ir import indices_of


class Allocation:
    """`top` is the end of the scratch in use. Stages in `spilling` may store whole vectors into their rows' padding."""

    def __init__(
        self, nest: Nest, guests: Sequence[Block], regions: Mapping[str, Spans], lanes: int, top: Index
    ) -> None:
        self.nest, self.guests, self.regions, self.lanes, self.top = nest, guests, regions, lanes, top
        self.storages: dict[str, Storage] = {}
        self.spilling: set[str] = set()
        for guest in guests:
            if guest.is_in_scratch:
                self._storage(guest)

    def _storage(self, block: Block) -> Storage:
        if block.name not in self.storages:
            unit = row_unit(block, self.regions[block.name], self.lanes)
            storage = self._inside_padding(block) or self._over_operand(block, unit)
            if storage is None:
                storage, self.top = scratch_tile(block, self.regions[block.name], self.lanes, self.top)
            if unit > 1 and storage.row_unit % unit == 0:
                self.spilling.add(block.name)
            self.storages[block.name] = storage
        return self.storages[block.name]

    def _inside_padding(self, block: Block) -> Storage | None:
        """A stage that is only padded is written straight into the padded tile, which then needs just its border."""
        readers = self.nest.readers(block.name)
        if len(readers) != 1 or readers[0] not in self.guests or not readers[0].is_in_scratch:
            return None
        pad = readers[0].stage
        match pad.body:
            case When(args=(condition, Read() as read, Const())) if not condition.sources and pad.reducer is None:
                shifts = [axis.index - index for axis, index in zip(pad.axes, read.indices, strict=False)]
            case _:
                return None
        if not shifts or pad.rank != block.stage.rank or any(shift.value is None for shift in shifts):
            return None
        outer = self._storage(readers[0])
        moved = outer.address([axis.index + shift for axis, shift in zip(outer.axes, shifts, strict=True)])
        same_rows = (
            self.regions[pad.name][pad.rank - 1] == self.regions[block.name][pad.rank - 1] and not shifts[-1].value
        )
        return replace(outer, formula=moved, row_unit=outer.row_unit if same_rows else 1, holds_tiles=False)

    def _over_operand(self, block: Block, unit: int) -> Storage | None:
        """The tile of an operand that the stage reads element for element, and is the last to read."""
        stage, earlier = block.stage, self.guests[: self.guests.index(block)]
        finished = {guest.name for guest in earlier}
        for other in earlier if stage.reducer is None else ():
            storage = self.storages.get(other.name)
            if storage is None or other.stage.dtype is not stage.dtype or storage.row_unit % unit:
                continue
            reads = {read.indices for read in stage.reads if read.source.name == other.name}
            alike = self.regions[other.name][: other.stage.rank] == self.regions[block.name]
            last = all(
                reader is block or finished & {reader.name, *(site.stage for site in self.nest.sites_around(reader))}
                for reader in self.nest.readers(other.name)
            )
            if alike and last and reads == {indices_of(stage.axes)}:
                return storage
        return None
