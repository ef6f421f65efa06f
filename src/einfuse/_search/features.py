"""Numbers that describe a loop nest to the cost model, read from it without lowering. They guide, and prove nothing.

The first is a rough estimate of its time. The last are counts of `EVENTS`, for each of which training finds a cost.
"""

import functools
from collections import defaultdict
from math import log2, prod
from typing import NamedTuple

from einfuse._schedule.nest import Block, Kind, Nest
from einfuse._search.accesses import LINE, SCATTERED, Access, Box, Work, work_of
from einfuse._search.task import Task

VERSION = 2  # stored with the features in records; raise it when their meaning changes
_BLOCKS_DESCRIBED, _FEATURES_A_BLOCK = 2, 28
_OVERALL = 7
CODE_SIZE = _OVERALL - 1
EVENTS = (
    "product", "simple instruction", "instruction of a long body", "stall", "spill", "load", "broadcast",
    "strided load", "gathered element", "store", "scattered element", "total", "sum across lanes", "iteration", "loop",
    "condition", "wasted step", "decoded again", "byte from L2", "byte from beyond", "short run in L2",
    "short run beyond", "conflict", "shared line", "repeated step", "step alone", "byte alone", "task", "launch",
    "shared launch", "misaligned vector", "masked vector", "short tile", "byte of arguments", "byte of a lone stream",
    "prefetch",
)  # fmt: skip
COUNT = _OVERALL + _BLOCKS_DESCRIBED * _FEATURES_A_BLOCK + len(EVENTS)
_CHUNKS = 6  # in which a thread takes its tasks
_ENOUGH_STREAMS = 4  # to keep the memory busy
_DECODED = 1500  # instructions that a core keeps decoded
_CYCLES_A_LAUNCH = 1500

Events = dict[str, float]


def outline(features: list[float]) -> tuple[int, ...]:
    """The same for schedules that are described nearly alike, and so will most likely take the same time."""
    main = features[_OVERALL + 2 : _OVERALL + _FEATURES_A_BLOCK - 2]
    return round(features[0] * 8), round(features[2] / 2), *map(round, main)


class _Levels(NamedTuple):
    """The loops around a block's body, those of its hosts first. `boxes[d]` is what loop `d` covers in all."""

    trips: list[int]
    boxes: list[Box]
    own: int


class Describer:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._work = functools.lru_cache(4096)(functools.partial(work_of, task))

    def __call__(self, nest: Nest) -> list[float]:
        task, levels = self.task, dict[str, _Levels]()
        constants = {param.name for param in nest.params if param.constant}
        blocks = [b for b in nest.blocks if b.site or b.store or any(x.name not in constants for x in b.stage.operands)]
        described, total, scratch, events = [], 0.0, 0, defaultdict[str, float](float)
        for block in reversed(blocks):
            levels[block.name] = self._levels(nest, block, levels)
        tiles = {block.name: levels[block.name].own for block in blocks if block.is_in_scratch}
        for block in blocks:
            own = levels[block.name]
            root = nest.root_of(block)
            tasks = prod(n for x, n in zip(root.loops, levels[root.name].trips, strict=True) if x.kind is Kind.PARALLEL)
            busy = tasks / -(-tasks // task.threads)
            cycles, features, counts = self._block(block, own, tiles)
            self._share_out(nest, block, own, cycles, counts, tasks, events)
            described.append([cycles / busy, tasks, busy, *features])
            total += cycles / busy + _CYCLES_A_LAUNCH * (block is root)
            scratch += block.is_in_scratch * prod(own.boxes[own.own][: block.stage.rank]) * block.stage.dtype.bytes
        described.sort(reverse=True)
        overall = [total, described[0][0] / total * 100, scratch, len(blocks), sum(b.site is None for b in blocks)]
        overall += [len(nest.blocks) - len(blocks), sum(entry[-1] for entry in described)]
        each = [number for entry in described[:_BLOCKS_DESCRIBED] for number in entry]
        each += [0] * (_BLOCKS_DESCRIBED * _FEATURES_A_BLOCK - len(each))
        events["byte of arguments"] = sum(task.value(x.size) * x.dtype.bytes for x in nest.params) / task.threads
        return [round(log2(1 + number), 3) for number in [*overall, *each, *(events[name] for name in EVENTS)]]

    def _share_out(
        self, nest: Nest, block: Block, levels: _Levels, cycles: float, counts: Events, tasks: int, events: Events
    ) -> None:
        """Add the block's events on the busiest thread, and those that come from having several threads."""
        threads, root = self.task.threads, nest.root_of(block)
        parallel = sum(loop.kind is Kind.PARALLEL for loop in root.loops)
        sites = [site for site in nest.sites_around(block) if site.stage == root.name]
        # A stage that is computed between parallel loops is computed again for each chunk of the tasks within.
        own_tasks = prod(levels.trips[: min([parallel, *(root.position(site.loop) + 1 for site in sites)])])
        busy = own_tasks / -(-own_tasks // threads)
        for name, count in counts.items():
            events[name] += count / busy
        if own_tasks < tasks:
            events["repeated step"] += cycles / own_tasks * min(tasks / own_tasks, _CHUNKS)
        if tasks == 1 < threads:
            events["step alone"] += cycles
            events["byte alone"] += counts["byte from L2"]
        if block is root:
            events["task"] += tasks / busy
            events["launch"] += 1
            if tasks > 1 < threads:
                events["shared launch"] += 1
                first = next(place for place, trips in enumerate(levels.trips) if trips > 1)
                whole, each = levels.boxes[first], levels.boxes[first + 1]
                share = [max(n // threads, m) for n, m in zip(whole, each, strict=True)]
                events["shared line"] += self._work(block.stage).store.runs(share)[0]

    def _levels(self, nest: Nest, block: Block, known: dict[str, _Levels]) -> _Levels:
        whole, rank = self.task.extents(block.stage), block.stage.rank
        trips, boxes = list[int](), [whole]
        if block.site is not None:
            host = known[block.site.stage]
            trips, boxes = host.trips[: host.own + nest[block.site.stage].position(block.site.loop) + 1], []
            readers = [] if block.follows else nest.readers(block.name)
            reads = [(known[x.name], read) for x in readers for read in self._work(x.stage).reads[:16]]
            for depth in range(len(trips) + 1):
                spans = [read.reach(reader.boxes[depth]) for reader, read in reads if read.source == block.name]
                if block.follows:
                    spans = [[SCATTERED if lead is None else host.boxes[depth][lead] for lead in block.follows]]
                lengths = map(max, zip(*spans or [whole[:rank]], strict=True))
                boxes.append([*map(min, lengths, whole), *whole[rank:]])
        own = len(trips)
        for loop in block.loops:
            box, step = boxes[-1].copy(), self.task.value(loop.step)
            trips.append(-(-box[loop.axis] // step))
            box[loop.axis] = min(box[loop.axis], step)
            boxes.append(box)
        return _Levels(trips, boxes, own)

    def _block(self, block: Block, levels: _Levels, tiles: dict[str, int]) -> tuple[float, list[float], Events]:
        """Cycles on one core, features, and events."""
        target, work, lanes = self.task.cpu, self._work(block.stage), self.task.lanes(block.stage)
        loops, trips, boxes = block.loops, levels.trips[levels.own :], levels.boxes[levels.own :]
        points = prod(levels.trips[: levels.own]) * prod(boxes[0])
        inner = len(loops)
        while inner and (loops[inner - 1].is_expanded or trips[inner - 1] == 1):
            inner -= 1
        tile, vector = boxes[inner], loops[-1].axis if loops and loops[-1].kind is Kind.VECTOR else None
        width = 1 if vector is None else trips[-1]
        filled = width / -(-width // lanes)
        vectors = prod(tile) / filled

        def transfers(access: Access) -> float:
            count = min(prod(tile[axis] for axis in access.axes), prod(access.reach(tile)))
            if vector is None or vector not in access.axes:
                return count
            stride = access.stride(vector, width)
            return count / filled * (max(stride, 1) if stride <= 4 else 2 * filled)

        loads, stores = sum(map(transfers, work.reads)), transfers(work.store)
        # Accumulators stay in registers across the innermost loops that reduce or are expanded.
        run = len(loops)
        while run and (block.reduces(loops[run - 1]) or loops[run - 1].is_expanded):
            run -= 1
        across = vector is not None and vector >= block.stage.rank
        held, terms = boxes[run][: block.stage.rank], prod(boxes[run][block.stage.rank :])
        accumulators = prod(held) * (width if across else 1) / filled if block.stage.reducer else 0
        spilled = max(accumulators + min(width / filled, 3) + 1 - target.registers, 0) if accumulators else 0
        step = max(vectors * max(work.instructions, 1) / target.fma_rate, loads / target.load_rate) + 0.1 * loads
        if accumulators:
            step = max(step, vectors / accumulators * target.fma_latency) + 2 * spilled * vectors / accumulators
            step += (10 + 3 * accumulators + 10 * across * prod(held)) * prod(tile) / prod(boxes[run])
        else:
            step = max(step, stores)
        length = trips[inner - 1] if inner else 1
        computing = (step + 0.5 + 4 / length + 2 * work.conditions) / prod(tile)
        (near, l1_held), (far, l2_held) = self._traffic(
            levels, work, tiles, [target.l1_bytes * 3 // 4, target.l2_bytes * 3 // 4]
        )
        l1, l2 = sum(near.values()), sum(far.values())
        moving = (l1 / target.l2_rate + l2 / target.memory_rate / 3) / points
        uneven = prod(levels.trips) / points
        tails = sum(box[x.axis] % after[x.axis] > 0 for x, box, after in zip(loops, boxes, boxes[1:], strict=False))
        code = vectors * (1 + work.instructions) * (1 + tails) * (1 + 2 * work.conditions)
        each = max(computing, moving) + 0.3 * min(computing, moving)
        features = [computing * 1000, moving * 1000, l1 / points * 1000, l2 / points * 1000, l1_held, l2_held]
        features += [points / prod(self.task.extents(block.stage)) * 10, uneven * 100, tails, width, filled, across]
        features += [vectors, loads / vectors * 100, accumulators, spilled, terms, length, work.instructions]
        rows = [prod(tile[x] for x in read.axes if x != vector and x < block.stage.rank) for read in work.reads]
        features += [len(block.hints), max(rows, default=0), prod(tile[block.stage.rank :]), block.site is not None]
        features += [prod(boxes[0][: block.stage.rank]), code]
        steps, issued = points / prod(tile), vectors * max(work.instructions, 1)
        kind = (
            "instruction of a long body"
            if work.instructions > 8
            else "product"
            if accumulators
            else "simple instruction"
        )
        counts = defaultdict[str, float](float, {kind: issued, "iteration": 1, "loop": 1 / length})
        for access in [*work.reads, *[work.store] * (not accumulators)]:
            stride = access.stride(vector, width) if vector in access.axes and vector is not None else 0
            if access is work.store:
                counts["store" if stride <= 1 else "scattered element"] += transfers(access)
            else:
                names = "broadcast", "load", "strided load", "strided load", "strided load", "gathered element"
                counts[names[min(stride, 5)]] += transfers(access)
        if accumulators:
            finishes = prod(tile) / prod(boxes[run])
            counts["stall"] = max(vectors / accumulators * target.fma_latency - issued / target.fma_rate, 0)
            counts["spill"], counts["total"] = spilled * vectors / accumulators, accumulators * finishes
            counts["sum across lanes"] = across * prod(held) * finishes
            if not across and vector is not None and work.store.stride(vector, width) > 1:
                counts["scattered element"] += prod(held) * finishes
        expanded = [(x, boxes[inner][x.axis]) for x in loops[inner:] if x.is_expanded]
        ragged = {x.kind for x, length in expanded if any(box[x.axis] % length for box in boxes[:inner])}
        counts["masked vector"] = (loads + issued) * (Kind.VECTOR in ragged or width % lanes > 0)
        counts["short tile"] = issued * (Kind.UNROLL in ragged)
        counts["misaligned vector"] = sum(
            transfers(access)
            for access in [*work.reads, *[work.store] * (not accumulators)]
            if vector in access.axes and any(x.axis != vector and x.scale % lanes for x in access.address)
        )
        counts["condition"] = work.conditions * (1 + vectors)
        counts["wasted step"] = (uneven - 1) * step
        counts["decoded again"] = (issued + loads) * (issued + loads > _DECODED / (1 + tails))
        counts["conflict"] = sum(
            transfers(access)
            for access in work.reads
            if any(term.scale * access.bytes % 1024 == 0 and boxes[run][term.axis] > 8 for term in access.address)
        )
        events = {name: count * steps for name, count in counts.items()}
        runs = {x: max(x.streamed(levels.boxes[tiles.get(x.source, 0) :]), LINE) for x in near | far}
        events |= {"byte from L2": l1, "short run in L2": sum(size / runs[x] for x, size in near.items())}
        events |= {"byte from beyond": l2, "short run beyond": sum(size / runs[x] for x, size in far.items())}
        streams = sum(x.runs(tile)[0] for x in far) - 1  # each keeps only so many lines under way
        events["byte of a lone stream"] = l2 / min(max(streams, 1) + len(block.hints), _ENOUGH_STREAMS)
        events["prefetch"] = len(block.hints) * steps
        return points * each * (1 + (uneven - 1) / 4), features, events

    @staticmethod
    def _traffic(
        levels: _Levels, work: Work, tiles: dict[str, int], capacities: list[int]
    ) -> list[tuple[dict[Access, int], int]]:
        """For each cache, the bytes that each access brings in, and those of the outermost loop that fits it.

        `tiles` has the depth of each stage in scratch. Loops outside that use the same memory again.
        """
        accesses, found = [*work.reads[:4], work.store], list[tuple[dict[Access, int], int]]()
        floors = [tiles.get(access.source, 0) for access in accesses]

        def footprints(depth: int) -> list[int]:
            return [x.footprint(levels.boxes[max(depth, floor)]) for x, floor in zip(accesses, floors, strict=True)]

        depth, before = 0, footprints(0)
        sizes = before
        for capacity in reversed(capacities):
            while sum(sizes) > capacity and depth < len(levels.trips):
                depth += 1
                if levels.trips[depth - 1] > 1:
                    before, sizes = sizes, footprints(depth)
            # What the loop just outside does not move stays in the cache.
            times, entries = prod(levels.trips[: max(depth - 1, 0)]), zip(accesses, before, floors, strict=True)
            found.insert(0, ({x: size * times for x, size, floor in entries if not floor or floor < depth}, sum(sizes)))
        return found
