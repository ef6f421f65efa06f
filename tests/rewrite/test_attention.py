"""Long attention is taken in blocks of keys, however it is written. NumPy in float64 is the judge."""

import numpy as np
import pytest
from support import guarded_runs, onnx_model

import einfuse
from einfuse import ops
from einfuse._api.compile import settings_for
from einfuse._api.sources import open_source
from einfuse._backends.registry import backend_for
from einfuse._build.passes import rewrite
from einfuse._build.pipeline import fuse
from einfuse._build.settings import Settings
from einfuse._schedule.steps import replay
from einfuse._target.cpu import AVX2
from einfuse._tensor.interpreter import interpret

# The condition under which a key is seen, the logit of the others, and whether their blocks can be skipped.
MASKS = {
    "none": (None, None, False),
    "causal": ("J <= I", -1e30, True),
    "sliding": ("J <= I and J > I - 150", -1e9, True),
    "one row hidden": ("J < I", -1e30, False),
    "mild": ("J <= I", -3.0, False),
}


def attention(tokens, mask, heads=2, width=16):
    q, k, v = (ops.input(name, [heads, tokens, width]) for name in "qkv")
    logits, (seen, fill, _) = ops.einstein("s[H, I, J] +=! q[H, I, D] * k[H, J, D]", q=q, k=k), MASKS[mask]
    if seen:
        logits = ops.einstein(f"m[H, I, J] = (s[H, I, J] * 0.5).when([{seen.replace(' and', ',')}], {fill})", s=logits)
    return ops.softmax(logits) @ v


def softmax(logits):
    with np.errstate(invalid="ignore"):
        terms = np.exp(logits - logits.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def judged(feeds, mask):
    q, k, v = (np.float64(feeds[name]) for name in "qkv")
    logits, (seen, fill, _) = q @ k.mT, MASKS[mask]
    if seen:
        rows, keys = np.indices(logits.shape[1:])
        holds = np.all([eval(part, {"I": rows, "J": keys}) for part in seen.split(" and ")], 0)
        logits = np.where(holds, logits * 0.5, fill)
    return softmax(logits) @ v


def noise(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def rewritten(source):
    return rewrite(open_source(source).load({}, {}), Settings(AVX2, 1))


@pytest.mark.parametrize("mask", MASKS)
def test_masks_are_derived_and_values_kept(mask):
    program, feeds = rewritten(attention(1100, mask, heads=1)), noise(**dict.fromkeys("qkv", (1, 1100, 16)))
    assert "scaled_sum" in repr(program)
    assert ("skippable" in repr(program)) == MASKS[mask][2]
    np.testing.assert_allclose(*interpret(program, feeds).values(), judged(feeds, mask), atol=2e-5)


@pytest.mark.parametrize(("tokens", "mask"), [(1100, "causal"), ("n", "none"), ("n", "sliding")])
def test_every_length_is_right_in_one_kernel(tokens, mask):
    module = einfuse.compile(attention(tokens, mask))
    for length in [1, 2, 37, 512, 513, 1100, 1537] if tokens == "n" else [tokens]:
        feeds = noise(**dict.fromkeys("qkv", (2, length, 16)))
        feeds["q"][:, ::7] *= 30  # so that the greatest logit differs widely from block to block
        for actual in guarded_runs(module.run, feeds):
            np.testing.assert_allclose(*actual.values(), judged(feeds, mask), atol=1e-4)


@pytest.mark.parametrize(
    ("ending", "clears"),
    [
        ("p = Softmax(l) y = MatMul(p, v)", False),
        ("p = Softmax(l) bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)", True),
        (
            "m = ReduceMax(l, last) d = Sub(l, m) e = Exp(d) z = ReduceSum(e, last) o = MatMul(e, v) y = Div(o, z)",
            False,
        ),
    ],
)
def test_masks_from_data_keep_their_special_rows(ending, clears):
    graph = f"""(float[m,8] q, float[8,n] k, float[n,24] v, float[m,n] mask) => (float[m,24] y) {{
        s = MatMul(q, k) l = Add(s, mask) {ending} }}"""
    model = onnx_model(graph, zero=np.float32(0), last=np.array([-1]))
    assert "scaled_sum" in repr(rewritten(model))
    feeds = noise(q=(6, 8), k=(8, 1300), v=(1300, 24), mask=(6, 1300))
    mask = feeds["mask"]
    mask[0], mask[1], mask[2, :900], mask[3, 5], mask[4, 400:] = (
        -np.inf,
        np.finfo(np.float32).min,
        -np.inf,
        np.nan,
        -np.inf,
    )
    weights = softmax(np.float64(feeds["q"] @ feeds["k"] + mask))
    wanted = (np.nan_to_num(weights) if clears else weights) @ feeds["v"]
    np.testing.assert_allclose(einfuse.compile(model).run(feeds)["y"], wanted, atol=1e-5)


def test_weights_that_are_also_a_result_are_left_whole():
    weights = ops.softmax(ops.input("s", ["m", "n"]))
    assert "scaled_sum" not in repr(rewritten([weights, weights @ ops.input("v", ["n", 8])]))


@pytest.mark.parametrize("target", ["cpu:znver3", "cpu:sapphirerapids", "cuda:sm_90"])
@pytest.mark.parametrize("tokens", [4096, "n"])
def test_no_scores_are_stored(target, tokens):
    settings = settings_for(target, 2)
    program = rewrite(open_source(attention(tokens, "causal", 8, 64)).load({}, {}), settings)
    (instance,) = fuse(program, settings)[1]
    for variant in backend_for(settings.target).schedules(instance.kernel, 2):
        assert sum(block.site is None for block in replay(instance.kernel, variant.steps, settings.target).blocks) == 1


@pytest.mark.parametrize(("dtype", "target"), [("float", "cpu"), ("float16", "cuda:sm_90")])
def test_the_operator_with_shared_heads(dtype, target):
    graph = f"""({dtype}[1,4,1100,16] q, {dtype}[1,2,1100,16] k, {dtype}[1,2,1100,16] v) => ({dtype}[1,4,1100,16] y) {{
        y = Attention<is_causal=1, scale=0.5>(q, k, v) }}"""
    model, feeds = onnx_model(graph), noise(q=(1, 4, 1100, 16), k=(1, 2, 1100, 16), v=(1, 2, 1100, 16))
    model.opset_import[0].version, feeds = 23, {name: np.float16(x) for name, x in feeds.items()}
    program = rewrite(open_source(model).load({}, {}), settings_for(target, 1))
    assert "scaled_sum of skippable" in repr(program)
    wanted = judged({name: x[0].repeat(4 // x.shape[1], 0) for name, x in feeds.items()}, "causal")
    actual = interpret(program, {name: x.astype(program.inputs[0].dtype.numpy) for name, x in feeds.items()})["y"]
    np.testing.assert_allclose(actual[0], wanted, atol=2e-5 if dtype == "float" else 2e-2)


@pytest.mark.parametrize(("below", "above", "is_band"), [(300, 0, True), (40, 7, True), (300, 0, False)])
def test_a_constant_mask_is_recognised(below, above, is_band):
    seen, feeds = np.triu(np.tril(np.ones((200, 230), bool), above), -below), noise(s=(200, 230), v=(230, 8))
    seen[100, 200] = not is_band
    mask = np.where(seen, np.float32(0), np.float32(-np.inf))
    y = ops.softmax(ops.input("s", mask.shape) + mask) @ ops.input("v", (230, 8))
    assert ("skippable" in repr(rewritten(y))) == is_band
    np.testing.assert_allclose(einfuse.compile(y)(*feeds.values()), softmax(feeds["s"] + mask) @ feeds["v"], atol=1e-5)
