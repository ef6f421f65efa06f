"""ONNX Runtime's attention operators and its rotary embedding."""

import itertools
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.build import apply, index_value
from einfuse._expr.index import ONE, ZERO, Index, as_index, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.converters.fused import plus
from einfuse._frontends.onnx.extensions import MICROSOFT
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops.assembly import concat
from einfuse._ops.attention import Adjust, attend, merge_heads, rotate, split_heads
from einfuse._ops.broadcast import check_broadcasts_to, subscripts
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.contractions import matmul
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._ops.views import narrow, reshape, split, squeeze, unsqueeze
from einfuse._tensor.ir import Reducer, Shape, Tensor

_LOWEST = float(np.finfo(np.float32).min)


def _wide(value: Expr) -> Expr:
    return build.cast(value, DType.INT64)


def _biased(g: Builder, bias: Tensor | None, shape: Shape) -> Adjust:
    if bias is None:
        return lambda score, _: score
    check_broadcasts_to(g, bias.shape, shape)
    return lambda score, i: add(score, build.cast(bias[subscripts(g, bias.shape, shape, i)], score.dtype))


def _is_kept(g: Builder, mask: Tensor, shape: Shape, i: Shape) -> Expr:
    """A mask has a flag for each key, or each query and key; or the keys' ends, and perhaps then their starts."""
    batch, _, queries, keys = shape
    if mask.rank in (2, 3):
        g.equate_shapes(mask.shape, [batch, *[queries] * (mask.rank == 3), keys], "the mask and the scores")
        return apply("lt", 0, mask[(i[0], *i[5 - mask.rank :])])
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of {mask.rank} axes is not supported")
    has_starts = g.resolve(mask.shape)[0] is 2 * g.resolve([batch])[0]
    g.equate(mask.shape[0], batch * (1 + has_starts), "a mask of lengths has {} entries, but should have {}")
    kept = apply("lt", index_value(i[3]), _wide(mask[i[0]]))
    return apply("and", kept, apply("le", _wide(mask[batch + i[0]]), index_value(i[3]))) if has_starts else kept


def _masked(
    g: Builder, node: Node, heads: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None, past: Index
) -> Tensor:
    q, k, v = heads
    shape = (*q.shape[:3], k.shape[2])
    biased = _biased(g, bias, shape)

    def adjust(score: Expr, i: Shape) -> Expr:
        if mask is not None:
            score = build.select(_is_kept(g, mask, shape, i), score, add(score, node["mask_filter_value"]))
        is_seen = apply("or", build.nonneg(past + i[2] - i[3]), build.less(shape[2], 2))
        return build.select(is_seen, biased(score, i), _LOWEST) if node["unidirectional"] else biased(score, i)

    return merge_heads(g, attend(g, q, k, v, node["scale"], adjust))


@converts(f"{MICROSOFT}.Attention")
def _attention(g: Builder, node: Node) -> Sequence[Tensor]:
    weights, bias, past = node.input(1), node.optional(2), node.optional(4)
    check_rank(weights, 2, 2)
    sizes = list(map(as_index, node["qkv_hidden_sizes"] or ())) or [weights.shape[1] // 3] * 3
    if len(sizes) != 3:
        raise ProgramError("qkv_hidden_sizes must have three entries")
    parts = itertools.zip_longest(split(g, weights, 1, sizes), split(g, bias, 0, sizes) if bias else ())
    q, *cached = (split_heads(g, plus(g, matmul(g, node.x, w), b), node["num_heads"]) for w, b in parts)
    if past is not None:
        check_rank(past, 5, 5)
        earlier = (squeeze(g, part, [0]) for part in split(g, past, 0, [as_index(1)] * 2))
        cached = [concat(g, pieces, 2) for pieces in zip(earlier, cached, strict=True)]
    y = _masked(g, node, (q, *cached), node.optional(3), node.optional(5), past.shape[3] if past else ZERO)
    return [y, concat(g, [unsqueeze(g, x, [0]) for x in cached], 0)] if any(node.wanted[1:]) else [y]


@converts(f"{MICROSOFT}.MultiHeadAttention")
def _multi_head(g: Builder, node: Node) -> Sequence[Tensor]:
    operands, bias, past = [node.x, node.input(1), node.input(2)], node.optional(3), node.optional(6)
    if node.x.rank != 3 or operands[1].rank not in (3, 4):
        raise UnsupportedError("packed queries, keys and values are not supported")
    sizes = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[-1] for x in operands]
    # Keys and values that already have heads are a cache, to which the bias has been added.
    q, *cached = (
        x if x.rank == 4 else split_heads(g, plus(g, x, b), node["num_heads"])
        for x, b in itertools.zip_longest(operands, split(g, bias, 0, sizes) if bias else ())
    )
    if past is not None:
        cached = [concat(g, pieces, 2) for pieces in zip((past, node.input(7)), cached, strict=True)]
    return _masked(g, node, (q, *cached), node.optional(4), node.optional(5), past.shape[2] if past else ZERO), *cached


@converts(f"{MICROSOFT}.GroupQueryAttention")
def _group_query(g: Builder, node: Node) -> Sequence[Tensor]:
    """Each entry of the batch has its own length, so new keys go where its old ones end."""
    if node["smooth_softmax"] > 0:
        raise UnsupportedError("smooth_softmax is not supported")
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if node.optional(1) is None:
        heads = split(g, split_heads(g, node.x, sum(counts)), 1, list(map(as_index, counts)))
    else:
        heads = [split_heads(g, node.input(place), count) for place, count in enumerate(counts)]
    (batch, _, queries, _), total = heads[0].shape, node.extent(6)
    lasts, positions = reshape(g, node.input(5), [batch]), node.optional(9)
    # A layer that shares the cache of another has no new keys.
    fresh = g.equate_shapes(heads[1].shape[::2], [batch, heads[2].shape[2]], "the keys and the values")[1]
    g.equate(heads[2].shape[0], batch, "the values have a batch of {}, but the queries one of {}")
    for room in (queries - fresh, -minimum(fresh, queries - fresh)):
        g.require(room, "there are {} new keys for {} queries", fresh, queries)

    def given_start(entry: Index, count: Index) -> Expr:
        """Of the last `count` tokens. A first prompt may be padded, and then has fewer keys than queries."""
        return apply("max", sub(_wide(lasts[entry]), index_value(count - 1)), 0)

    def earliest(count: Index) -> Index:
        """The least start, as a size. What lies before it stays as it is, so a cache can grow in place."""
        if (key := ("earliest start", node.input(5), count)) not in g.memo:
            least = g.reduce("earliest", [], [batch], Reducer.MIN, lambda _, k: given_start(k[0], count))
            g.memo[key] = g.measure(least[()])
        return g.resolve([g.memo[key]])[0]

    def start(entry: Index, count: Index = queries) -> Expr:
        return index_value(earliest(count)) if node.grows_state and batch is ONE else given_start(entry, count)

    def position(entry: Index, token: Index) -> Expr:
        if positions is None:
            return add(start(entry), index_value(token))
        counted = add(positions[0, 0], index_value(token))
        return build.select(build.less(queries, total), positions[entry, token], counted)

    if positions is not None:
        g.equate_shapes(positions.shape, [batch, queries], "the positions and the queries")
    if node["do_rotary"]:
        heads[:2] = (
            rotate(g, x, node.input(7), node.input(8), position, node["rotary_interleaved"]) for x in heads[:2]
        )

    def extended(past: Tensor | None, new: Tensor) -> Tensor:
        length = ZERO
        if past is not None:
            check_rank(past, 4, 4)
            g.equate_shapes([*past.shape[:2], past.shape[3]], [*new.shape[:2], new.shape[3]], "the past and the keys")
            length = past.shape[2]

        def element(i: Shape) -> Expr:
            token, zero = sub(index_value(i[2]), start(i[0], fresh)), build.const(0, new.dtype)
            old = build.when(build.less(i[2], length), past[i], zero) if past else zero
            if fresh is ZERO:
                return build.when(apply("lt", token, 0), old, zero)
            added = new[i[0], i[1], build.lookup(token, fresh), i[3]]
            later = build.when(apply("lt", token, index_value(fresh)), added, zero)
            value = build.when(apply("lt", token, 0), old, later)
            if past is None or not node.grows_state:
                return value
            return build.when(build.less(i[2], minimum(earliest(fresh), length)), past[i], value)

        return g.compute("present", [*new.shape[:2], maximum(length, total), new.shape[3]], element)

    cached = [extended(node.optional(place + 2), heads[place]) for place in (1, 2)]
    biased = _biased(g, node.optional(10), (*heads[0].shape[:3], total))

    def adjust(score: Expr, i: Shape) -> Expr:
        if node["softcap"] > 0:
            score = mul(apply("tanh", div(score, node["softcap"])), node["softcap"])
        age = sub(add(start(i[0]), index_value(i[2])), index_value(i[3]))
        is_seen = apply("le", index_value(i[3]), _wide(lasts[i[0]]))
        if node["causal"]:
            is_seen = apply("and", is_seen, apply("le", 0, age))
        if node["local_window_size"] >= 0:
            is_seen = apply("and", is_seen, apply("lt", age, node["local_window_size"]))
        # Only a window can hide every key from a query.
        return build.select(is_seen, biased(score, i), _LOWEST if node["local_window_size"] >= 0 else -np.inf)

    k, v = (narrow(g, x, 2, 0, total) for x in cached)
    return merge_heads(g, attend(g, heads[0], k, v, node["scale"], adjust)), *cached


@converts(f"{MICROSOFT}.RotaryEmbedding")
def _rotary(g: Builder, node: Node) -> Tensor:
    check_rank(node.x, 3, 4)
    ids, tables = node.input(1), [node.input(2), node.input(3)]
    check_rank(tables[0], 2, 2)
    if node["rotary_embedding_dim"]:
        g.require(tables[0].shape[1] - (pairs := node["rotary_embedding_dim"] // 2), "the tables lack {} pairs", pairs)
        tables = [narrow(g, table, 1, 0, pairs) for table in tables]
    heads = node["num_heads"] or node.x.shape[2] // (2 * tables[0].shape[1])
    x = node.x if node.x.rank == 4 else split_heads(g, node.x, heads)
    if ids.rank == 2:
        g.equate_shapes(ids.shape, x.shape[::2], "the positions and the tokens")

    def position(entry: Index, token: Index) -> Expr:
        return ids[entry, token] if ids.rank == 2 else add(node.scalar(1), index_value(token))

    y = rotate(g, x, tables[0], tables[1], position, node["interleaved"])
    return y if node.x.rank == 4 else merge_heads(g, y)
