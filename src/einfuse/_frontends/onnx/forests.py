"""Reads the trees of `ai.onnx.ml`, in both of the ways that its attributes list them."""

from dataclasses import dataclass

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import ProgramError
from einfuse._frontends.onnx.node import Node
from einfuse._ops.trees import Forest

_MODES = [b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GTE", b"BRANCH_GT", b"BRANCH_EQ", b"BRANCH_NEQ", b"BRANCH_MEMBER"]
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)


@dataclass(frozen=True)
class Ensemble:
    """The three arrays have an entry for each weight of a leaf."""

    forest: Forest
    leaves: Array
    targets: Array
    weights: Array


def _column(node: Node, name: str, count: int | None = None, dtype: type = np.int64) -> Array:
    given = node[f"{name}_as_tensor"] if node[name] is None else node[name]
    values: Array = np.array([] if given is None else given, dtype).ravel()
    if count is not None and len(values) != count:
        raise ProgramError(f"{name} has {len(values)} entries instead of {count}")
    return values


def _flags(node: Node, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _column(node, name, count, bool) if node[name] else np.zeros(count, bool)


def _forest(
    roots: Array, modes: Array, children: Array, features: Array, limits: Array, flags: Array, members: list[Array]
) -> Forest:
    """`children` are where a test that holds leads, and then one that fails. `members` are the sets of such tests."""
    is_leaf = modes == _LEAF
    features = np.where(is_leaf, 0, features)
    if not len(roots) or features.min() < 0 or not 0 <= modes.min() <= modes.max() <= _LEAF:
        raise ProgramError("it has no trees, or a node with a negative feature or an unknown mode")
    if (children[~is_leaf] == np.flatnonzero(~is_leaf)[:, None]).any():
        raise ProgramError("the nodes of a tree form a cycle")
    if len(members) < np.count_nonzero(modes == _MEMBER):
        raise ProgramError("membership_values has too few sets")
    sets: dict[int, tuple[float, ...]] = {
        node: (limits[node],) for node in np.flatnonzero(np.isin(modes, [_EQ, _NEQ])).tolist()
    }
    sets |= dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), map(tuple, members), strict=False))
    is_swapped = np.isin(modes, [_GTE, _GT, _NEQ])
    children = np.where(is_swapped[:, None], children[:, ::-1], children)
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    limits = np.where(np.isin(modes, [_LT, _GTE]), np.nextafter(limits, -np.inf), limits)
    return Forest(roots, children, features, limits, ((flags | (modes == _NEQ)) != is_swapped) & ~is_leaf, sets)


def linked_by_ids(node: Node, prefix: str) -> Ensemble:
    """A node is known by the numbers of its tree and of itself. The first node of a tree is its root."""
    trees = _column(node, "nodes_treeids")
    count, keys = len(trees), trees * 2**32 + _column(node, "nodes_nodeids", len(trees))
    order = np.argsort(keys)

    def places(owners: Array, name: str, is_used: Array | bool = True) -> Array:
        wanted = owners * 2**32 + _column(node, name, len(owners))
        found: Array = order[np.minimum(np.searchsorted(keys[order], wanted), count - 1)]
        if ((keys[found] != wanted) & is_used).any():
            raise ProgramError(f"{name} names a node that does not exist")
        return found

    if not count or len(np.unique(keys)) < count:
        raise ProgramError("it has no nodes, or two with one number")
    codes = {mode: code for code, mode in enumerate([*_MODES, b"LEAF"])}
    modes = np.array([codes.get(mode, -1) for mode in _column(node, "nodes_modes", count, object)])
    children = np.stack([places(trees, f"nodes_{side}nodeids", modes != _LEAF) for side in ("true", "false")], 1)
    tests = _column(node, "nodes_featureids", count), _column(node, "nodes_values", count, np.float64)
    forest = _forest(np.unique(trees, return_index=True)[1], modes, children, *tests, _flags(node, count), [])
    leaves = places(_column(node, f"{prefix}_treeids"), f"{prefix}_nodeids")
    weights = _column(node, f"{prefix}_weights", len(leaves), np.float64)
    return Ensemble(forest, leaves, _column(node, f"{prefix}_ids", len(leaves)), weights)


def linked_by_places(node: Node) -> Ensemble:
    """The tests and the leaves are numbered apart. Here the leaves follow the tests."""
    modes, targets, roots = (_column(node, name) for name in ("nodes_modes", "leaf_targetids", "tree_roots"))
    count, leaves = len(modes), len(targets)

    def child(side: str) -> Array:
        places, is_leaf = _column(node, f"nodes_{side}nodeids", count), _column(node, f"nodes_{side}leafs", count, bool)
        if ((places < 0) | (places >= np.where(is_leaf, leaves, count))).any() or not np.isin(
            roots, range(count)
        ).all():
            raise ProgramError("a link leads to a node that does not exist")
        return np.pad(places + count * is_leaf, (0, leaves))

    values = _column(node, "membership_values", dtype=np.float64)
    members = [part[~np.isnan(part)] for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    tests = (
        _column(node, "nodes_featureids", count),
        _column(node, "nodes_splits", count, np.float64),
        _flags(node, count),
    )
    features, limits, flags = (np.pad(column, (0, leaves)) for column in tests)
    children = np.stack([child("true"), child("false")], 1)
    forest = _forest(roots, np.append(modes, [_LEAF] * leaves), children, features, limits, flags, members)
    return Ensemble(forest, count + np.arange(leaves), targets, _column(node, "leaf_weights", leaves, np.float64))
