"""`ai.onnx.ml` against ONNX Runtime: what skl2onnx and onnxmltools write, and trees with every kind of test."""

import warnings

import numpy as np
import onnx
import pytest
from support import EFFORT, onnx_runtime

import einfuse

RNG = np.random.default_rng(0)
X = RNG.standard_normal((400, 6)).astype(np.float32)
VALUES = X[:, 0] * X[:, 1] + X[:, 2] + RNG.standard_normal(400) / 3
TARGETS = {
    "two": (VALUES > 0) * 3 + 2,
    "words": np.array(["a <b>", "caf\u00e9", "", "d"])[np.digitize(VALUES, [-1, 0, 1])],
}
TARGETS |= {"real": VALUES, "pair": np.stack([VALUES, X[:, 3]], 1), "none": None}


def agree(actual, expected):
    if isinstance(expected, list):
        assert [list(row) for row in actual] == [sorted(row, key=list(actual[0]).index) for row in expected]
        actual, expected = (np.array([[row[key] for key in actual[0]] for row in x]) for x in (actual, expected))
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(model, *all_feeds):
    module, reference = einfuse.compile(model), onnx_runtime(model)
    for feeds in all_feeds:
        actual, expected = module.run(feeds), reference(feeds)
        assert list(actual) == list(expected)
        for name in expected:
            agree(actual[name], expected[name])
    return module


def estimator(path, **options):
    module, _, name = path.rpartition(".")
    return getattr(pytest.importorskip(f"sklearn.{module}"), name)(**options)


@pytest.fixture(autouse=True)
def quietly():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize(
    ("path", "target", "options"),
    [
        ("linear_model.LogisticRegression", "two", {}),
        ("linear_model.LogisticRegression", "words", {}),
        ("linear_model.Ridge", "pair", {}),
        ("svm.LinearSVC", "words", {}),
        ("svm.SVC", "two", {}),
        ("svm.SVC", "words", {"kernel": "poly"}),
        ("svm.SVC", "words", {"probability": True}),
        ("svm.SVR", "real", {"kernel": "sigmoid", "gamma": 0.01}),
        ("svm.OneClassSVM", "none", {}),
        ("tree.DecisionTreeRegressor", "pair", {}),
        ("ensemble.RandomForestClassifier", "two", {"n_estimators": 5}),
        ("ensemble.ExtraTreesClassifier", "words", {"n_estimators": 5}),
        ("ensemble.GradientBoostingClassifier", "two", {"n_estimators": 5}),
        ("ensemble.GradientBoostingClassifier", "words", {"n_estimators": 5}),
        ("preprocessing.StandardScaler", "none", {}),
        ("preprocessing.Normalizer", "none", {"norm": "l1"}),
        ("preprocessing.Binarizer", "none", {"threshold": 0.3}),
    ],
)
def test_scikit_learn(path, target, options):
    fitted = estimator(path, **options).fit(X[:300], None if target == "none" else TARGETS[target][:300])
    check(pytest.importorskip("skl2onnx").to_onnx(fitted, X[:1]), {"X": X[300:]}, {"X": X[:1]})


def test_a_pipeline_over_text_and_gaps_is_saved_with_its_labels(tmp_path):
    types = pytest.importorskip("skl2onnx.common.data_types")
    towns, numbers = RNG.choice(["Oslo", "Li\u00e8ge", "Pune"], (400, 1)).astype(object), np.where(X > 1.5, np.nan, X)
    columns = [("towns", estimator("preprocessing.OneHotEncoder", handle_unknown="ignore"), [0])]
    columns += [("numbers", estimator("impute.SimpleImputer"), list(range(1, 7)))]
    steps = [("columns", estimator("compose.ColumnTransformer", transformers=columns))]
    steps += [("model", estimator("linear_model.LogisticRegression"))]
    fitted = estimator("pipeline.Pipeline", steps=steps).fit(np.hstack([towns, numbers]), TARGETS["words"])
    declared = [("town", types.StringTensorType([None, 1])), ("numbers", types.FloatTensorType([None, 6]))]
    model = pytest.importorskip("skl2onnx").convert_sklearn(fitted, initial_types=declared)
    towns[0] = "Lima"
    module = check(model, {"town": towns, "numbers": numbers})
    module.save(tmp_path / "model.efm")
    for loaded, wanted in zip(
        einfuse.load(tmp_path / "model.efm")(towns, numbers), module(towns, numbers), strict=True
    ):
        agree(loaded, wanted)
    with pytest.raises(einfuse.Error, match="input 'town' cannot be read: 1 is not a string"):
        module([[1]], numbers[:1])


def test_a_map_as_input():
    types, rows = pytest.importorskip("skl2onnx.common.data_types"), [{"a": 1.0, "c": 2.0}, {"b": 3.0}]
    declared = [("x", types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1])))]
    fitted = estimator("feature_extraction.DictVectorizer").fit(rows)
    check(pytest.importorskip("skl2onnx").convert_sklearn(fitted, initial_types=declared), {"x": {"c": 5.0, "z": 1.0}})


@pytest.mark.parametrize(("target", "leaves"), [("two", 31), ("words", 7), ("real", 100)])
def test_lightgbm(target, leaves):
    import lightgbm

    tools, x = pytest.importorskip("onnxmltools"), np.where(X > 1.5, np.nan, X)
    x[:, 2] = np.digitize(X[:, 2], [-1, -0.5, 0, 0.5, 1])
    kind = lightgbm.LGBMRegressor if target == "real" else lightgbm.LGBMClassifier
    fitted = kind(n_estimators=6, num_leaves=leaves, min_child_samples=2, min_data_per_group=5, n_jobs=1, verbose=-1)
    fitted.fit(x, TARGETS[target], categorical_feature=[2])
    declared = [("x", tools.convert.common.data_types.FloatTensorType([None, 6]))]
    check(tools.convert_lightgbm(fitted, initial_types=declared), {"x": x}, {"x": x[:1]})


def one_node(operator, dtype=np.float32, outputs=("y",), **attributes):
    x = onnx.helper.make_tensor_value_info("x", onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", 3])
    node = onnx.helper.make_node(operator, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    graph = onnx.helper.make_graph([node], "graph", [x], list(map(onnx.helper.make_empty_tensor_value_info, outputs)))
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("ai.onnx.ml", 3)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def random_trees(rng, sizes, prefix="target", targets=2):
    """Each split takes one of the latest leaves, so trees are deep."""
    nodes, weights = [], []
    for tree, size in enumerate(sizes):
        leaves = [0]
        for first in range(1, 2 * size, 2):
            test = (
                f"BRANCH_{rng.choice(['LEQ', 'LT', 'GTE', 'GT', 'EQ', 'NEQ'])}",
                rng.integers(3),
                rng.integers(-2, 3) / 2,
            )
            parent = leaves.pop(-rng.integers(1, min(len(leaves), 2) + 1))
            nodes.append((tree, parent, *test, first, first + 1, rng.integers(2)))
            leaves += [first, first + 1]
        nodes += [(tree, leaf, "LEAF", 0, 0.0, 0, 0, 0) for leaf in leaves]
        weights += [(tree, leaf, target, rng.standard_normal()) for leaf in leaves for target in range(targets)]
    names = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    names = [f"nodes_{name}" for name in names.split()] + [
        f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")
    ]
    columns = [*zip(*sorted(nodes), strict=True), *zip(*weights, strict=True)]
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


@pytest.mark.parametrize("seed", range(4 * EFFORT))
def test_trees_with_every_kind_of_test(seed):
    rng, dtype = np.random.default_rng(seed), np.float64 if seed % 4 == 3 else np.float32
    trees = random_trees(rng, [0, 3, 31, rng.integers(32, 130)])
    aggregate = ["SUM", "MIN", "MAX", "AVERAGE"][seed % 4]
    model = one_node(
        "TreeEnsembleRegressor", dtype, n_targets=2, aggregate_function=aggregate, base_values=[1.0, 2.0], **trees
    )
    check(model, {"x": rng.choice([-1, -0.5, -0.0, 0, 0.5, 0.7, 1, np.nan, np.inf, -np.inf], (999, 3)).astype(dtype)})


@pytest.mark.parametrize("transform", ["LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("classes", [2, 3])
def test_scores_are_transformed(transform, classes):
    trees = random_trees(np.random.default_rng(0), [5, 5], "class", 1 if classes == 2 else 3)
    labels = list(range(5, 5 + classes))
    bases = {"base_values": [0.0] * 3} if classes == 3 else {}
    model = one_node(
        "TreeEnsembleClassifier",
        outputs=("label", "y"),
        classlabels_int64s=labels,
        post_transform=transform,
        **bases,
        **trees,
    )
    check(model, {"x": X[:, :3].copy()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [7, 0, 0]}, "does not exist"),
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_featureids": [3, 0, 0]}, "feature 3 of 3"),
        ({"nodes_values": [0.5]}, "1 entries instead of 3"),
        ({"target_ids": [0, 5, 0, 1]}, "not one of the 2"),
    ],
)
def test_malformed_trees_are_refused(change, message):
    with pytest.raises(einfuse.Error, match=message):
        einfuse.compile(one_node("TreeEnsembleRegressor", n_targets=2, **random_trees(RNG, [1]) | change))
