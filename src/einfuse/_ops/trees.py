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
from einfuse._expr.index import as_index
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import concat
from einfuse._ops.builder import Builder
from einfuse._ops.control import loop
from einfuse._ops.scalars import add, is_nan, sub
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor

_EXITS = 32  # the bits of a lane
_LEVELS_A_TRIP = 16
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


def _leaves(g: Builder, x: Tensor, forest: Forest, heights: Array) -> tuple[Tensor, Array]:
    """[tree, row]: where each row ends, as a place in the returned array of nodes."""
    table, columns, thresholds = _columns(g, x, forest)
    children, levels = forest.children.tolist(), heights.tolist()
    tests, masks, exits = map(_padded, zip(*(_top(root, children, levels) for root in forest.roots), strict=True))
    shape = as_index(len(forest.roots)), x.shape[0]
    top_columns, top_limits = (
        Constant("columns", columns[tests].astype(np.int32)),
        Constant("limits", thresholds[tests]),
    )
    ruled_out = Constant("exits", masks.astype(np.int32))

    def test(i: Shape, k: Shape) -> Expr:
        value = table[lookup(top_columns[i[0], k[0]], table.shape[0]), i[1]]
        return select(apply("le", value, top_limits[i[0], k[0]]), 0, ruled_out[i[0], k[0]])

    def first_exit(i: Shape) -> Expr:
        bit = cast(apply("and", apply("not", closed[i]), add(closed[i], 1)), DType.FLOAT32)
        place = sub(apply("and", apply("shr", build.bitcast(bit, DType.INT32), 23), 255), 127)
        return add(place, cast(build.index_value(i[0] * exits.shape[1]), DType.INT32))

    closed = g.reduce("tests", shape, [tests.shape[1]], Reducer.ANY, test)
    places, remaining = g.compute("exit", shape, first_exit), int(heights[exits].max())
    if not remaining:
        return places, exits.ravel()
    # The exits come first, as copies, so that their places are numbers of nodes.
    order = np.concatenate([exits.ravel(), np.arange(len(children))])
    all_columns, all_limits = (
        Constant("columns", columns[order].astype(np.int32)),
        Constant("limits", thresholds[order]),
    )
    following = Constant("children", (forest.children[order].ravel() + exits.size).astype(np.int32))

    def walked(nodes: Tensor, count: int) -> Tensor:
        def step(i: Shape) -> Expr:
            node = nodes[i]
            for _ in range(count):
                at = lookup(node, all_columns.size)
                stays = apply("le", table[lookup(all_columns[at], table.shape[0]), i[1]], all_limits[at])
                node = following[lookup(add(add(node, node), cast(apply("not", stays), DType.INT32)), following.size)]
            return node

        return g.compute("walk", shape, step)

    trips = -(-remaining // _LEVELS_A_TRIP)
    step = -(-remaining // trips)
    return loop(g, as_index(trips), [places], lambda _, old: [walked(old[0], step)])[0], order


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
    places, order = _leaves(g, x, grouped, np.pad(heights, (0, 1)))
    table, trees = Constant("weights", values[order]), roots.shape[1]

    def weight(i: Shape, k: Shape) -> Expr:
        group, column = (i[0], 0) if groups > 1 else (0, i[0])
        return table[lookup(places[group * trees + k[0], i[1]], table.shape[0]), column]

    totals = g.reduce("ensemble", [count, x.shape[0]], [trees], reducer, weight)
    return g.compute("scores", totals.shape[::-1], lambda i: totals[i[::-1]])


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
