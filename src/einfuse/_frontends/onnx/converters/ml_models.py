"""The predictors of `ai.onnx.ml`. Where the standard is silent, as on two classes, they do what ONNX Runtime does."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.converters.ml_features import listed, matrix, picked
from einfuse._frontends.onnx.forests import Ensemble, linked_by_ids, linked_by_places
from einfuse._frontends.onnx.node import ML, Node, converts
from einfuse._ops import contractions, normalization, reductions, scalars, trees, views
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder
from einfuse._ops.coupling import coupled
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._tensor.ir import Constant, Reducer, Tensor

_TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
_AGGREGATES = {"AVERAGE": Reducer.SUM, "SUM": Reducer.SUM, "MIN": Reducer.MIN, "MAX": Reducer.MAX}
_WINITZKI = 0.147


def _floats(node: Node, name: str, rows: int = 1) -> Array:
    values = np.array(node[name] or [], np.float32)
    if rows < 1 or not values.size or values.size % rows:
        raise ProgramError(f"the {values.size} entries of {name} do not fill {rows} row(s)")
    return values.reshape(rows, -1)


def _affine(g: Builder, x: Tensor, weights: Array, offsets: Array | None) -> Tensor:
    bias = None if offsets is None else Constant("intercepts", offsets)
    return contractions.gemm(g, x, Constant("coefficients", weights.T), bias)


def _probit(p: Expr) -> Expr:
    """By Winitzki's approximation of the inverse of erf, which is good to three digits."""
    x = sub(mul(p, 2), 1)
    log = apply("log", mul(sub(1, x), add(1, x)))
    middle = add(mul(log, 0.5), 2 / (math.pi * _WINITZKI))
    root = apply("sqrt", sub(apply("sqrt", sub(mul(middle, middle), div(log, _WINITZKI))), middle))
    return mul(root, select(apply("lt", x, 0), build.const(-math.sqrt(2), x.dtype), math.sqrt(2)))


def _transform(node: Node) -> str:
    return node.choice("post_transform", dict(enumerate(_TRANSFORMS)) | {name: name for name in _TRANSFORMS})


def _transformed(g: Builder, node: Node, scores: Tensor) -> Tensor:
    """Only the probit applies to a single score."""
    name = _transform(node)
    if name == "PROBIT":
        return elementwise(g, "probit", _probit, scores)
    if name == "NONE" or scores.shape[1].value == 1:
        return scores
    if name == "LOGISTIC":
        return elementwise(g, "logistic", scalars.sigmoid, scores)
    if name == "SOFTMAX_ZERO":
        scores = elementwise(g, "nonzero", lambda x: select(apply("le", apply("abs", x), 1e-7), -math.inf, x), scores)
    return normalization.softmax(g, scores, [1])


def _both_classes(g: Builder, node: Node, score: Tensor, is_probability: bool) -> Tensor:
    if _transform(node) == "PROBIT":
        raise UnsupportedError("the probit of one score for two classes is not defined")
    other: Callable[[Expr], Expr] = (lambda x: sub(1, x)) if is_probability else (lambda x: apply("neg", x))
    pair = g.compute(
        "scores", [score.shape[0], 2], lambda i: select(build.less(i[1], 1), other(score[i[0], 0]), score[i[0], 0])
    )
    return _transformed(g, node, pair) if _transform(node) == "LOGISTIC" and not is_probability else pair


def _best(g: Builder, labels: Array, scores: Tensor) -> Tensor:
    g.equate(scores.shape[1], len(labels), "there are {} scores for {} labels")
    return picked(g, labels, views.squeeze(g, reductions.arg_extreme(g, scores, 1, Reducer.MAX, False), [1]))


def _either(g: Builder, labels: Array, scores: Tensor, threshold: float, column: int = 0) -> Tensor:
    labels = labels if len(labels) == 2 else np.array(["0", "1"] if labels.dtype == object else [0, 1], labels.dtype)
    return picked(
        g, labels, g.compute("class", scores.shape[:1], lambda i: apply("lt", threshold, scores[i[0], column]))
    )


@converts(f"{ML}.LinearRegressor")
def _linear_regressor(g: Builder, node: Node) -> Tensor:
    offsets = _floats(node, "intercepts") if node["intercepts"] else None
    return _transformed(g, node, _affine(g, matrix(g, node.x), _floats(node, "coefficients", node["targets"]), offsets))


@converts(f"{ML}.LinearClassifier")
def _linear_classifier(g: Builder, node: Node) -> Sequence[Tensor]:
    labels, offsets = listed(node, "classlabels_{}"), _floats(node, "intercepts")
    scores = _affine(g, matrix(g, node.x), _floats(node, "coefficients", offsets.size), offsets)
    if offsets.size > 1:
        return _best(g, labels, scores), _transformed(g, node, scores)
    shown = _both_classes(g, node, scores, True) if len(labels) == 2 else _transformed(g, node, scores)
    return _either(g, labels, scores, 0), shown


def _kernels(g: Builder, node: Node, count: int) -> Tensor:
    """[row, support vector]."""
    x, vectors = matrix(g, node.x), _floats(node, "support_vectors", count)
    gamma, offset, degree = [*(node["kernel_params"] or ()), 0, 0, 0][:3]
    kernels: dict[str, Callable[[Expr], Expr]] = {
        "LINEAR": lambda dot: dot,
        "POLY": lambda dot: apply("pow", add(mul(dot, gamma), offset), degree),
        "SIGMOID": lambda dot: apply("tanh", add(mul(dot, gamma), offset)),
        "RBF": lambda square: apply("exp", mul(square, -gamma)),
    }
    is_radial = node["kernel_type"] == "RBF"
    pairs = (
        contractions.squared_distances(g, x, Constant("vectors", vectors))
        if is_radial
        else _affine(g, x, vectors, None)
    )
    return elementwise(g, "kernel", node.choice("kernel_type", kernels), pairs)


@converts(f"{ML}.SVMRegressor")
def _svm_regressor(g: Builder, node: Node) -> Tensor:
    features = _kernels(g, node, node["n_supports"]) if node["n_supports"] > 0 else matrix(g, node.x)
    y = _affine(g, features, _floats(node, "coefficients"), _floats(node, "rho")[:, :1])
    if node["one_class"]:
        return elementwise(g, "inlier", lambda score: select(apply("lt", 0, score), build.const(1, y.dtype), -1), y)
    return y


@converts(f"{ML}.SVMClassifier")
def _svm_classifier(g: Builder, node: Node) -> Sequence[Tensor]:
    """With support vectors, each pair of classes has a score, and votes."""
    labels, counts = listed(node, "classlabels_{}"), node["vectors_per_class"] or []
    if not sum(counts):
        scores = _affine(g, matrix(g, node.x), _floats(node, "coefficients", len(labels)), _floats(node, "rho")[:, :1])
        if len(labels) == 2:
            raise UnsupportedError("two classes need support vectors; use LinearClassifier")
        return _best(g, labels, scores), _transformed(g, node, scores)
    coefficients, pairs = (
        _floats(node, "coefficients", len(labels) - 1),
        list(itertools.combinations(range(len(labels)), 2)),
    )
    if len(counts) != len(labels) or min(counts) < 0 or coefficients.shape[1] != sum(counts):
        raise ProgramError("vectors_per_class does not agree with the labels and the coefficients")
    classes = np.repeat(np.arange(len(labels)), counts)
    weights = np.array([coefficients[j - 1] * (classes == i) + coefficients[i] * (classes == j) for i, j in pairs])
    scores = _affine(g, _kernels(g, node, sum(counts)), weights, _floats(node, "rho"))
    wins = elementwise(g, "wins", lambda score: build.cast(apply("lt", 0, score), score.dtype), scores)
    firsts, seconds = np.eye(len(labels), dtype=np.float32)[np.transpose(pairs)]
    label = _best(g, labels, _affine(g, wins, (firsts - seconds).T, seconds.sum(0)))
    if node["prob_a"]:

        def chance(score: Expr, slope: Expr, offset: Expr) -> Expr:
            return scalars.clip(scalars.sigmoid(apply("neg", add(mul(score, slope), offset))), 1e-7, 1 - 1e-7)

        fitted = (Constant(name, _floats(node, name)) for name in ("prob_a", "prob_b"))
        scores = coupled(g, elementwise(g, "chances", chance, scores, *fitted), len(labels))
    elif len(labels) == 2:
        return label, _both_classes(g, node, scores, _transform(node) != "NONE")
    return label, _transformed(g, node, scores)


def _combined(g: Builder, node: Node, ensemble: Ensemble, targets: Array, count: int, bases: Array | None) -> Tensor:
    names = dict(enumerate(_AGGREGATES)) | {name: name for name in _AGGREGATES}
    name = node.choice("aggregate_function", {None: "SUM", **names})
    if count < 1 or not 0 <= targets.min(initial=0) <= targets.max(initial=0) < count:
        raise ProgramError(f"a leaf's target is not one of the {count}")
    x, reducer = matrix(g, node.x, node.x.dtype if node.x.dtype is DType.FLOAT64 else DType.FLOAT32), _AGGREGATES[name]
    totals = trees.ensemble(
        g, x, ensemble.forest, trees.Weights(ensemble.leaves, targets, ensemble.weights, count), reducer
    )

    def score(total: Expr, base: Expr) -> Expr:
        if reducer is not Reducer.SUM:
            total = select(apply("eq", total, reducer.identity(x.dtype)), 0, total)
        return add(div(total, len(ensemble.forest.roots)) if name == "AVERAGE" else total, base)

    return elementwise(
        g, "scores", score, totals, Constant("bases", np.array([0] if bases is None else bases, x.dtype.numpy))
    )


def _bases(node: Node) -> Array | None:
    given = node["base_values"] or node["base_values_as_tensor"]
    return None if given is None or not len(given) else np.array(given)


@converts(f"{ML}.TreeEnsemble")
def _tree_ensemble(g: Builder, node: Node) -> Tensor:
    ensemble = linked_by_places(node)
    scores = _combined(g, node, ensemble, ensemble.targets, node["n_targets"] or 1, None)
    return cast(g, _transformed(g, node, scores), node.x.dtype)


@converts(f"{ML}.TreeEnsembleRegressor")
def _tree_regressor(g: Builder, node: Node) -> Tensor:
    ensemble = linked_by_ids(node, "target")
    scores = _combined(g, node, ensemble, ensemble.targets, node["n_targets"] or 1, _bases(node))
    return cast(g, _transformed(g, node, scores), DType.FLOAT32)


@converts(f"{ML}.TreeEnsembleClassifier")
def _tree_classifier(g: Builder, node: Node) -> Sequence[Tensor]:
    labels, ensemble, bases = listed(node, "classlabels_{}"), linked_by_ids(node, "class"), _bases(node)
    if len(labels) == 1 or (len(labels) == 2 and not ensemble.targets.any() and (bases is None or len(bases) == 1)):
        score = _combined(g, node, ensemble, ensemble.targets, 1, bases)
        is_probability = len(labels) == 2 and bool((ensemble.weights >= 0).all()) and _transform(node) != "LOGISTIC"
        label = _either(g, labels, score, 0.5 * is_probability) if len(labels) == 2 else _best(g, labels, score)
        scores = _both_classes(g, node, score, is_probability) if len(labels) == 2 else _transformed(g, node, score)
        return label, cast(g, scores, DType.FLOAT32)
    scores = _combined(g, node, ensemble, ensemble.targets, len(labels), bases)
    return _best(g, labels, scores), cast(g, _transformed(g, node, scores), DType.FLOAT32)
