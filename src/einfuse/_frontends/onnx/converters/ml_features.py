"""The operators of `ai.onnx.ml` that prepare features and present results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.index import ZERO, as_index, product
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.kinds import STRING, MapValue, Rows, constant, element_type, held, like
from einfuse._frontends.onnx.node import ML, Node, converts
from einfuse._ops import assembly, reductions, views
from einfuse._ops.broadcast import cast, elementwise, elementwise_onto
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.scalars import add, div, is_nan, mul, sub
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor

_TYPES = {"strings": object, "int64s": np.int64, "ints": np.int64, "floats": np.float32, "tensor": None}


def listed(node: Node, pattern: str) -> Array:
    """The attribute whose name is `pattern` with the name of a type."""
    for name, dtype in _TYPES.items():
        if (values := node[pattern.format(name)]) is not None and len(values):
            return np.array([x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in values], dtype)
    raise ProgramError(f"attribute {pattern.format('*')!r} is missing")


def matrix(g: Builder, x: Tensor, dtype: DType = DType.FLOAT32) -> Tensor:
    """A vector is one row."""
    check_rank(x, 1, 2)
    return cast(g, x if x.rank == 2 else views.unsqueeze(g, x, [0]), dtype)


def _key(value: Expr) -> Expr:
    """An integer that equal values share, and so do all NaNs."""
    if not value.dtype.is_float:
        return build.cast(value, DType.INT64)
    bits = build.bitcast(build.cast(value, DType.FLOAT64), DType.INT64)
    return select(is_nan(value), -1, select(apply("eq", value, 0), 0, bits))


def _places(g: Builder, x: Tensor, keys: Array) -> Tensor:
    """Of each element among the keys, by binary search; past the end if it is none. A repeated key's last counts."""
    if (element_type(x) == STRING) != (keys.dtype == object):
        raise ProgramError("its keys and its input differ in type")
    table = held(constant("keys", keys))
    found = g.constant(elementwise(g, "keys", _key, table))
    assert found is not None
    unique, firsts = np.unique(found[::-1], return_index=True)
    bits = (len(unique) - 1).bit_length()
    padding = 0, (1 << bits) - len(unique)
    sorted_keys, places = (Constant("keys", np.pad(v, padding, "edge")) for v in (unique, len(keys) - 1 - firsts))

    def search(value: Expr) -> Expr:
        key, low = _key(build.cast(value, table.dtype)), build.index_value(0)
        for bit in reversed(range(bits)):
            middle = add(low, 1 << bit)
            low = select(apply("le", sorted_keys[build.lookup(middle, places.size)], key), middle, low)
        at = build.lookup(low, places.size)
        return select(apply("eq", sorted_keys[at], key), places[at], len(keys))

    return elementwise(g, "search", search, held(x))


def picked(g: Builder, values: Array, places: Tensor) -> Tensor:
    table = constant("labels", values)
    return like(elementwise(g, "label", lambda place: held(table)[build.lookup(place, table.size)], places), table)


@converts(f"{ML}.LabelEncoder", f"{ML}.CategoryMapper", reads_codes=True)
def _encode_labels(g: Builder, node: Node) -> Tensor:
    if node.version > 1:
        keys, values = listed(node, "keys_{}"), listed(node, "values_{}")
    else:
        texts = listed(node, "cats_{}" if node.operator == "CategoryMapper" else "classes_{}")
        numbers = np.array(node["cats_int64s"] or range(len(texts)), np.int64)
        keys, values = (texts, numbers) if element_type(node.x) == STRING else (numbers, texts)
    if len(keys) != len(values):
        raise ProgramError(f"it has {len(keys)} keys and {len(values)} values")
    kind = "string" if values.dtype.kind in "OU" else "float" if values.dtype.kind == "f" else "int64"
    default = np.ravel(node[f"default_{kind}"] if node["default_tensor"] is None else node["default_tensor"])
    dtype = object if kind == "string" else values.dtype
    keys = keys.astype(object) if keys.dtype.kind == "U" else keys
    return picked(g, np.concatenate([values.astype(dtype), default.astype(dtype)]), _places(g, node.x, keys))


@converts(f"{ML}.OneHotEncoder", reads_codes=True)
def _one_hot(g: Builder, node: Node) -> Tensor:
    categories = listed(node, "cats_{}")
    places, count = _places(g, node.x, categories), len(categories)
    if not node["zeros"]:
        last = reductions.reduce(g, places, range(places.rank), Reducer.MAX)[[0] * places.rank]
        g.insist(apply("lt", last, count), "a value is in none of the categories")

    def is_hot(i: Shape) -> Expr:
        return build.cast(apply("eq", places[i[:-1]], build.index_value(i[-1])), DType.FLOAT32)

    return g.compute("one_hot", (*places.shape, count), is_hot)


@converts(f"{ML}.DictVectorizer")
def _vectorize_map(g: Builder, node: Node) -> Tensor:
    assert isinstance(node.x, MapValue)
    vocabulary = np.array(node["string_vocabulary"] or node["int64_vocabulary"] or [])
    keys, values, words = held(node.x.keys), held(node.x.values), held(constant("vocabulary", vocabulary))

    def term(i: Shape, k: Shape) -> Expr:
        return select(apply("eq", keys[k], build.cast(words[i[1]], keys.dtype)), values[k], 0)

    return like(g.reduce("features", [1, words.size], keys.shape, Reducer.SUM, term), node.x.values)


@converts(f"{ML}.ArrayFeatureExtractor", reads_codes=True)
def _extract(g: Builder, node: Node) -> Tensor:
    check_rank(node.x, 1)
    x, places = held(node.x), views.reshape(g, node.input(1), [node.input(1).size])
    x = x if x.rank > 1 else views.unsqueeze(g, x, [0])
    y = g.compute(
        "features", (*x.shape[:-1], places.size), lambda i: x[(*i[:-1], build.lookup(places[i[-1]], x.shape[-1]))]
    )
    return like(y, node.x)


@converts(f"{ML}.FeatureVectorizer")
def _join_features(g: Builder, node: Node) -> Tensor:
    if len(widths := node["inputdimensions"] or []) != len(node.operands):
        raise ProgramError(f"it has {len(node.operands)} inputs, but {len(widths)} widths")

    def fitted(x: Tensor, width: int) -> Tensor:
        x = matrix(g, views.reshape(g, x, [x.shape[0], product(x.shape[1:])]) if x.rank > 2 else x)
        return assembly.pad(g, x, [(ZERO, ZERO), (ZERO, width - x.shape[1])], build.const(0, x.dtype))

    return assembly.concat(g, list(map(fitted, node.operands, widths)), 1)


def _per_feature(values: Sequence[Any], x: Tensor) -> Tensor:
    """One value, or one for each place along the second axis."""
    return Constant("features", np.array(values, x.dtype.numpy).reshape([-1, *[1] * (x.rank - 2)][: x.rank]))


@converts(f"{ML}.Scaler")
def _scale(g: Builder, node: Node) -> Tensor:
    x = node.x if node.x.dtype.is_float else cast(g, node.x, DType.FLOAT32)
    parameters = _per_feature(node["offset"] or [0], x), _per_feature(node["scale"] or [1], x)
    return cast(
        g,
        elementwise_onto(g, "scale", lambda v, offset, scale: mul(sub(v, offset), scale), x, *parameters),
        DType.FLOAT32,
    )


@converts(f"{ML}.Imputer")
def _impute(g: Builder, node: Node) -> Tensor:
    kind = "float" if node.x.dtype.is_float else "int64"
    missing, values = node[f"replaced_value_{kind}"], listed(node, "imputed_value_{}")

    def imputed(value: Expr, stand_in: Expr) -> Expr:
        return select(is_nan(value) if np.isnan(missing) else apply("eq", value, missing), stand_in, value)

    return elementwise_onto(g, "impute", imputed, node.x, _per_feature(values.tolist(), node.x))


@converts(f"{ML}.Binarizer")
def _binarize(g: Builder, node: Node) -> Tensor:
    def is_above(value: Expr) -> Expr:
        real = value if value.dtype.is_float else build.cast(value, DType.FLOAT64)
        return build.cast(apply("lt", node["threshold"], real), value.dtype)

    return elementwise(g, "binarize", is_above, node.x)


@converts(f"{ML}.Normalizer")
def _normalize(g: Builder, node: Node) -> Tensor:
    check_rank(node.x, 1, 2)
    x, norm = (
        cast(g, node.x, DType.FLOAT32),
        node.choice("norm", {"MAX": None, "L1": reductions.l1_norm, "L2": reductions.l2_norm}),
    )
    norms = norm(g, x, [x.rank - 1]) if norm else reductions.reduce(g, x, [x.rank - 1], Reducer.MAX)
    return elementwise(g, "normalize", lambda value, by: select(apply("eq", by, 0), value, div(value, by)), x, norms)


@converts(f"{ML}.ZipMap")
def _zip(g: Builder, node: Node) -> Tensor:
    keys, values = listed(node, "classlabels_{}").tolist(), matrix(g, node.x)
    g.equate(values.shape[1], as_index(len(keys)), "there are {} scores for {} labels")
    return Rows(keys, values)
