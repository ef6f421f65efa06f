"""Ensembles of decision trees, without a branch.

All the tests at the top of a tree are made at once, and each that fails rules out the exits under its first child; the
first exit that is left is the right one (Lucchese and others' QuickScorer). From there the tree is walked level by
level, and a leaf leads to itself.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.build import apply, cast, lookup, select
from einfuse._expr.index import ONE, ZERO, Index, as_index
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import concat
from einfuse._ops.builder import Builder, is_positive
from einfuse._ops.control import branch, loop
from einfuse._ops.scalars import add, is_nan, number, sub
from einfuse._ops.views import reshape
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor

_EXITS = 32  # the bits of a lane
_LEVELS_A_TRIP = 16
_FEW_ROWS, _FEW_ROWS_OF_DEEP_TREES = 2, 6
_DEEPEST = 10_000
_COMBINERS: dict[Reducer, tuple[np.ufunc, float]] = {Reducer.SUM: (np.add, 0)}
_COMBINERS |= {Reducer.MIN: (np.minimum, np.inf), Reducer.MAX: (np.maximum, -np.inf)}


@dataclass(frozen=True)
class Forest:
    """Each array has an entry for each node, and a leaf's `children` are itself.

    A row goes to the first child if its feature is at most the threshold, or for a node in `sets` if it is one of those
    values, or if it is NaN and `takes_nan` holds.
    """

    roots: Array
    children: Array
    features: Array
    thresholds: Array
    takes_nan: Array
    sets: dict[int, tuple[float, ...]]


@dataclass(frozen=True)
class Weights:
    """Each array has an entry for each weight of a leaf. There are `count` targets."""

    nodes: Array
    targets: Array
    values: Array
    count: int


def _heights(forest: Forest) -> Array:
    levels, is_inner = [forest.roots], forest.children[:, 0] != np.arange(len(forest.children))
    while len(inner := levels[-1][is_inner[levels[-1]]]):
        levels[-1:] = inner, np.unique(forest.children[inner])
        if len(levels) > _DEEPEST:
            raise ProgramError(f"the nodes of a tree form a cycle, or are over {_DEEPEST:,} deep")
    heights = np.zeros(len(is_inner), np.int64)
    for inner in reversed(levels[:-1]):
        heights[inner] = heights[forest.children[inner]].max(1) + 1
    return heights


def _columns(g: Builder, x: Tensor, forest: Forest) -> tuple[Tensor, Array, Array]:
    """Features [column, row] that make every test `column <= threshold`; and each node's column and threshold."""
    g.require(
        x.shape[1] - 1 - (last := int(forest.features.max())), "the trees read feature {} of {}", last, x.shape[1]
    )
    kinds, columns = np.unique(2 * forest.features + forest.takes_nan, return_inverse=True)
    with np.errstate(over="ignore"):
        thresholds = forest.thresholds.astype(x.dtype.numpy)
    thresholds = np.where(thresholds > forest.thresholds, np.nextafter(thresholds, -np.inf), thresholds)
    features = Constant("features", kinds // 2)
    stand_ins = Constant("missing", np.where(kinds % 2, -np.inf, np.nan).astype(x.dtype.numpy))

    def column(i: Shape) -> Expr:
        value = x[i[1], lookup(features[i[0]], x.shape[1])]
        return select(is_nan(value), stand_ins[i[0]], value) if forest.takes_nan.any() else value

    table = g.compute("columns", [len(kinds), x.shape[0]], column)
    if not forest.sets:
        return table, columns, thresholds
    places: dict[tuple[int, bool, tuple[float, ...]], int] = {}
    for node, values in forest.sets.items():
        key = forest.features[node], forest.takes_nan[node], values
        columns[node], thresholds[node] = len(kinds) + places.setdefault(key, len(places)), 0
    width = max(len(values) for *_, values in places)
    members = Constant("members", np.array([(*v, *[np.nan] * (width - len(v))) for *_, v in places], x.dtype.numpy))
    sources, lenient = (Constant("sets", np.array([key[part] for key in places])) for part in (0, 1))

    def is_outside(i: Shape, k: Shape) -> Expr:
        value = x[i[1], lookup(sources[i[0]], x.shape[1])]
        return cast(
            select(is_nan(value), apply("not", lenient[i[0]]), apply("ne", value, members[i[0], k[0]])), x.dtype
        )

    outside = g.reduce("outside", [len(places), x.shape[0]], [width], Reducer.MIN, is_outside)
    return concat(g, [table, outside], 0), columns, thresholds


def _top(
    root: int, children: Sequence[Sequence[int]], heights: Sequence[int]
) -> tuple[list[int], list[int], list[int]]:
    """The tests that leave the least to walk; the exits that each rules out, as bits; and the exits in order."""
    frontier, opened = [(-heights[root], 0, root, ())], set[tuple[int, ...]]()
    path: tuple[int, ...]
    while len(frontier) < _EXITS and frontier[0][0]:
        _, depth, node, path = heapq.heappop(frontier)
        opened.add(path)
        for side, child in enumerate(children[node]):
            heapq.heappush(frontier, (-heights[child], depth + 1, child, (*path, side)))  # type: ignore[misc]
    tests, masks, exits = list[int](), list[int](), list[int]()

    def visit(node: int, path: tuple[int, ...]) -> None:
        if path not in opened:
            return exits.append(node)
        first = len(exits)
        visit(children[node][0], (*path, 0))
        tests.append(node)
        masks.append((1 << len(exits)) - (1 << first))
        return visit(children[node][1], (*path, 1))

    visit(root, ())
    return tests, masks, exits


def _padded(rows: Sequence[Sequence[int]]) -> Array:
    width = max(1, *map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows])


class _Walk:
    """The tables that lead a row to a leaf of each tree. A place stands for the node `nodes[place]`.

    The exits have the first places, and then the children of each node have two.
    """

    def __init__(self, forest: Forest, heights: Array, columns: Array, thresholds: Array) -> None:
        children, levels = forest.children.tolist(), heights.tolist()
        tests, masks, exits = map(_padded, zip(*(_top(root, children, levels) for root in forest.roots), strict=True))
        self._columns, self._limits = (
            Constant("columns", columns[tests].astype(np.int32)),
            Constant("limits", thresholds[tests]),
        )
        self._ruled_out, self._exits = Constant("exits", masks.astype(np.int32)), exits.shape[1]
        self.levels, self._bits = int(heights[exits].max()), int(columns.max()).bit_length()
        self.nodes = np.concatenate([exits.ravel(), forest.children.ravel()]) if self.levels else exits.ravel()
        # One word holds a node's column and the place of its first child, which saves a gather.
        words = exits.size + 2 * self.nodes << self._bits | columns[self.nodes]
        self._words = Constant("nodes", words.astype(np.int32 if words.max() < 2**31 else np.int64))
        self._thresholds = Constant("limits", thresholds[self.nodes])

    def places(self, g: Builder, table: Tensor, first: Index, rows: Index) -> Tensor:
        """[row, tree], for so many `rows` from `first` on."""
        shape, dtype = (rows, self._columns.shape[0]), self._words.dtype

        def passes(column: Expr, row: Index, limit: Expr) -> Expr:
            return apply("le", table[lookup(column, table.shape[0]), first + row], limit)

        def test(i: Shape, k: Shape) -> Expr:
            at = i[1], k[0]
            return select(passes(self._columns[at], i[0], self._limits[at]), 0, self._ruled_out[at])

        def first_exit(i: Shape) -> Expr:
            bit = cast(apply("and", apply("not", closed[i]), add(closed[i], 1)), DType.FLOAT32)
            place = sub(apply("and", apply("shr", build.bitcast(bit, DType.INT32), 23), 255), 127)
            return add(cast(place, dtype), number(i[1] * self._exits, dtype))

        def trip(_: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            def walked(i: Shape) -> Expr:
                place = states[0][i]
                for _ in range(-(-self.levels // trips)):
                    at = lookup(place, self._words.size)
                    stays = passes(apply("and", self._words[at], (1 << self._bits) - 1), i[0], self._thresholds[at])
                    place = add(apply("shr", self._words[at], self._bits), cast(apply("not", stays), dtype))
                return place

            return [g.compute("walk", shape, walked)]

        closed = g.reduce("tests", shape, self._columns.shape[1:], Reducer.ANY, test)
        places, trips = g.compute("exit", shape, first_exit), -(-self.levels // _LEVELS_A_TRIP)
        return loop(g, as_index(trips), [places], trip)[0] if trips else places


def ensemble(g: Builder, x: Tensor, forest: Forest, weights: Weights, reducer: Reducer) -> Tensor:
    """[row, target]: the weights of the leaves that a row of `x` reaches, combined. One with none is the identity."""
    heights, count = _heights(forest), weights.count
    owners = _owners(forest, weights.nodes, weights.targets)
    groups, (combine, blank) = 1 if owners is None else count, _COMBINERS[reducer]
    values = np.full((len(heights) + 1, count // groups), blank, x.dtype.numpy)
    combine.at(values, (weights.nodes, weights.targets // groups), weights.values)
    roots = np.full((groups, len(forest.roots) if owners is None else np.bincount(owners).max()), len(heights))
    for group in range(groups):
        members = forest.roots if owners is None else forest.roots[owners == group]
        roots[group, : len(members)] = members
    # One more leaf, with no weight, fills the groups that have fewer trees.
    features, thresholds, flags = (np.pad(x, (0, 1)) for x in (forest.features, forest.thresholds, forest.takes_nan))
    children = np.concatenate([forest.children, [[len(heights)] * 2]])
    grouped = Forest(roots.ravel(), children, features, thresholds, flags, forest.sets)
    table, columns, thresholds = _columns(g, x, grouped)
    walk, (rows,) = _Walk(grouped, np.pad(heights, (0, 1)), columns, thresholds), g.resolve(x.shape[:1])
    leaves, trees = Constant("weights", values[walk.nodes]), roots.shape[1]

    def scores(length: Index, first: Index = ZERO) -> Tensor:
        def weight(i: Shape, k: Shape) -> Expr:
            group, column = (i[1], 0) if groups > 1 else (0, i[1])
            return leaves[lookup(places[i[0], group * trees + k[0]], leaves.shape[0]), column]

        places = walk.places(g, table, first, length)
        return g.reduce("ensemble", [length, count], [trees], reducer, weight)

    def one_by_one() -> list[Tensor]:
        return loop(g, rows, [], lambda trip, _: [reshape(g, scores(ONE, lookup(trip[()], rows)), [count])])

    few = _FEW_ROWS_OF_DEEP_TREES if walk.levels else _FEW_ROWS
    # A vector holds rows, unless they are too few to fill it; then it holds the trees of one.
    return (
        scores(rows)
        if rows.value is not None
        else branch(g, is_positive(rows - few), lambda: [scores(rows)], one_by_one)[0]
    )


def _owners(forest: Forest, nodes: Array, targets: Array) -> Array | None:
    """The target of each tree, if each has only one, as boosted trees do."""
    trees, level = np.full(len(forest.children), -1), forest.roots
    trees[level] = np.arange(len(level))
    while len(level):
        parents, below = np.repeat(level, 2), forest.children[level].ravel()
        if ((trees[below] >= 0) & (trees[below] != trees[parents])).any():
            return None
        is_new = trees[below] < 0
        trees[below], level = trees[parents], np.unique(below[is_new])
    owners, is_reached = np.zeros(len(forest.roots), np.int64), trees[nodes] >= 0
    owners[trees[nodes][is_reached]] = targets[is_reached]
    return owners if (owners[trees[nodes]] == targets)[is_reached].all() else None
