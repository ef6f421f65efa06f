"""Models that need the host program: sizes from data, branches, loops and recurrent layers, against ONNX Runtime."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import assert_close, guarded_runs, onnx_model, onnx_runtime
from typer.testing import CliRunner

import einfuse
from einfuse._build import pipeline
from einfuse._cli.main import app
from einfuse._frontends.onnx import load
from einfuse._tensor.interpreter import interpret

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def check(model, *feeds):
    """One compile must serve all the feeds, which are given in the model's order."""
    module, judge, program = einfuse.compile(model), onnx_runtime(model), load(model)
    types = {x.name: x.dtype.numpy for x in program.inputs}
    for values in feeds:
        named = {name: np.asarray(value, types[name]) for name, value in zip(types, values, strict=True)}
        for actual in (*guarded_runs(module.run, named), interpret(program, named)):
            assert_close(actual, judge(named), values)
    return module


def test_slices_with_bounds_from_data():
    model = onnx_model(
        """(float[n,7] x, int64[2] a, int64[2] b) => (float[?,?] y, float[?,?] z)
        <int64[2] axes = {0, 1}, int64[2] on = {1, 3}, int64[2] back = {-2, -1}> {
            y = Slice(x, a, b, axes, on) z = Slice(x, b, a, axes, back) }"""
    )
    bounds = [-(2**63), -9, -3, 0, 2, 7, 2**62]
    check(
        model, *((floats(5, 7), [a, b], [b, a][:: 1 if a % 2 else -1]) for a, b in itertools.product(bounds, repeat=2))
    )
    check(
        model,
        *((floats(5, 7), [a, a], [b, b]) for a, b in itertools.combinations(bounds, 2)),
        (floats(0, 7), [0, 0], [3, 3]),
    )


def test_shapes_from_data():
    model = onnx_model(
        """(float[n,6] x, int64[2] shape, int64[4] pads, int64 end, int64 step)
        => (float[?,?] r, float[?,?] p, int64[?] c) <int64 one = {1}> {
            r = Reshape(x, shape) p = Pad(x, pads) c = Range(one, end, step) }"""
    )
    x = floats(4, 6)
    module = check(
        model, (x, [3, 8], [1, 0, 0, 2], 9, 3), (x, [-1, 2], [0, -1, 2, -2], -4, -2), (x, [0, -1], [0] * 4, 0, 1)
    )
    for shape, step, message in [
        ([5, 5], 1, "holds 24 elements"),
        ([-1, -1], 1, "holds"),
        ([-2, -12], 1, "negative"),
        ([4, 6], 0, "step"),
    ]:
        with pytest.raises(einfuse.Error, match=message):
            module(x, shape, [0] * 4, 1, step)


def test_a_length_from_data_is_an_ordinary_size_after_it():
    model = onnx_model(
        """(float[n] durations) => (float[?,?] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
            total = ReduceSum<keepdims=0>(durations) length = Cast<to=7>(total) steps = Range(zero, length, one)
            real = Cast<to=1>(steps) column = Unsqueeze(real, last) wide = Mul(column, row) y = MatMul(wide, w) }""",
        row=floats(24),
        w=floats(24, 40),
    )
    module = check(model, ([1.5, 2],), ([70, 3, 4],), ([-3],))
    with pytest.raises(einfuse.Error, match="come from the data"):
        _ = einfuse.compile(model, {"durations": [2]}).workspace_bytes
    assert all(kernel.binary and kernel.source for kernel in module.kernels)


def test_a_count_that_must_equal_another_size_is_checked():
    text = "(float[n] x, bool[n] keep, float[m,2] w) => (float[2] y) { kept = Compress(x, keep) y = MatMul(kept, w) }"
    module = check(onnx_model(text), (floats(3), [1, 0, 1], floats(2, 2)))
    for rows in (1, 3, 500):
        with pytest.raises(einfuse.Error, match=r"cannot multiply|cannot be chosen"):
            module(floats(3), [True, False, True], floats(rows, 2))


def test_only_the_branch_that_is_taken_runs_or_is_checked():
    model = onnx_model(
        """(bool c, float[n] x, float[m] y, int64[1] i) => (float[?] z, float[?] twice) { outer = Abs(x)
            z = If<then_branch = a () => (float[?] p) { p = Concat<axis=0>(outer, y) },
                   else_branch = b () => (float[?] q) { s = MatMul(outer, y) g = Gather(x, i) q = Add(s, g) }>(c)
            twice = Add(z, z) }"""
    )
    module = check(model, (True, floats(3), floats(5), [99]), (False, floats(4), floats(4), [-1]))
    with pytest.raises(einfuse.Error, match="cannot multiply"):
        module(False, floats(3), floats(5), [0])


def test_branches_of_different_ranks():
    text = """(float[n,k] x) => (float[] y) <int64 one = {1}, int64[1] axes = {1}> {
        shape = Shape(x) extent = Gather(shape, one) c = Equal(extent, one)
        y = If<then_branch = a () => (float[] p) { p = Squeeze(x, axes) },
               else_branch = b () => (float[] q) { q = Neg(x) }>(c) }"""
    check(onnx_model(text), (floats(2, 3),), (floats(2, 1),))
    assert einfuse.compile(onnx_model(text), {"x": [2, 1]})(floats(2, 1)).shape == (2,)


HALVING = """(int64 most, bool go, float[n] x, float floor) => (float[n] last, float[?,n] all, int64[?] trips) {
    last, all, trips = Loop<body = b (int64 i, bool c, float[n] v)
        => (bool more, float[n] next, float[n] seen, int64 trip)
        <float factor = {0.99}> { next = Mul(v, factor) top = ReduceMax<keepdims=0>(next) more = Less(floor, top)
        seen = Neg(v) trip = Identity(i) }>(most, go, x) }"""


def test_a_loop_ends_at_its_count_or_its_condition():
    x = np.array([1, 0.5, -2])
    module = check(onnx_model(HALVING), (5, True, x, 0), (2**63 - 1, True, x, 0.1), (1, True, x, 9), (64, True, x, 0))
    for most, go in [(0, True), (-1, True), (3, False)]:
        last, every, trips = module(most, go, x.astype(np.float32), 0.0)
        assert (last.tolist(), every.shape, trips.shape) == (x.tolist(), (0, 3), (0,))


def test_threads_run_one_loop_at_once():
    module, x = einfuse.compile(onnx_model(HALVING)), np.abs(floats(50_000))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda most: module(most, True, x, 0.0), range(1, 13)))
    for most, (last, _, trips) in enumerate(results, 1):
        np.testing.assert_allclose(last, x * 0.99**most, rtol=1e-5)
        assert trips.tolist() == list(range(most))


def test_nested_loops_whose_states_grow():
    model = onnx_model(
        """(int64 most, float[n] x) => (float[?] grown, float[?] sums) <int64 two = {2}, int64 zero = {0}> {
        grown, sums = Loop<body = outer (int64 i, bool c, float[?] v) => (bool d, float[?] w, float s) {
            d = Identity(c) parity = Mod(i, two) is_even = Equal(parity, zero)
            piece = If<then_branch = a () => (float[?] p) { p = Neg(x) }, else_branch = b () => (float[?] q) {
                q = Loop<body = inner (int64 j, bool e, float[?] u) => (bool f, float[?] t) {
                    f = Identity(e) t = Add(u, v) }>(i, "", v)
            }>(is_even)
            w = Concat<axis=0>(v, piece) s = ReduceSum<keepdims=0>(w) }>(most, "", x) }"""
    )
    check(model, (4, floats(3)), (1, floats(1)))


def test_a_bad_index_inside_a_loop_is_an_error():
    text = """(int64 most, float[3] x) => (float[?] y) {
        y = Loop<body = b (int64 i, bool c) => (bool d, float e) { d = Identity(c) e = Gather(x, i) }>(most, "") }"""
    module = check(onnx_model(text), (3, floats(3)))
    with pytest.raises(einfuse.Error, match="out of range"):
        module(4, floats(3))


def test_scan_in_either_direction_along_any_axis():
    model = onnx_model(
        """(float[b,5] h, float[b,t,5] x, int32[t] k) => (float[b,5] last, float[b,5,t] all, int32[t] ks) {
        last, all, ks = Scan<num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[1, 0],
            scan_output_axes=[-1, 0], scan_output_directions=[0, 1],
            body = f (float[b,5] s, float[b,5] row, int32 n) => (float[b,5] next, float[b,5] seen, int32 m) {
                mixed = MatMul(s, w) sum = Add(mixed, row) next = Tanh(sum)
                seen = Identity(next) m = Neg(n) }>(h, x, k) }""",
        w=floats(5, 5),
    )
    check(model, (floats(2, 5), floats(2, 7, 5), range(7)), (floats(1, 5), floats(1, 1, 5), [4]))


@pytest.mark.parametrize(
    ("operator", "direction", "attributes", "is_full"),
    [
        ("LSTM", "forward", "", False),
        ("LSTM", "bidirectional", ", clip=0.7", True),
        (
            "LSTM",
            "reverse",
            ', input_forget=1, activations=["HardSigmoid", "Softsign", "LeakyRelu"],'
            " activation_alpha=[0.3, 0.1], activation_beta=[0.4]",
            True,
        ),
        ("GRU", "bidirectional", ", linear_before_reset=1", False),
        ("GRU", "reverse", ", clip=1.5", True),
        ("RNN", "bidirectional", ', activations=["Relu", "Tanh"]', True),
    ],
)
def test_recurrent_layers(operator, direction, attributes, is_full):
    sides, units, is_lstm = 1 + (direction == "bidirectional"), 11, operator == "LSTM"
    width, states = units * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator], ["h", "c"][: 1 + is_lstm]
    weights = {"w": floats(sides, width, 5) / 2, "r": floats(sides, width, units) / 4, "bias": floats(sides, 2 * width)}
    inputs, operands = "float[t,b,5] x", "x, w, r, bias"
    if is_full:
        inputs += ", int32[b] lengths" + "".join(f", float[{sides},b,{units}] {state}" for state in states)
        operands += f", lengths, {', '.join(states)}" + ", p" * is_lstm
        weights |= {"p": floats(sides, 3 * units)} if is_lstm else {}
    model = onnx_model(
        f"""({inputs}) => (float[?,?,?,?] y, {", ".join(f"float[?,?,?] last_{state}" for state in states)}) {{
        y, {", ".join(f"last_{state}" for state in states)} =
            {operator}<hidden_size={units}, direction="{direction}"{attributes}>({operands}) }}""",
        **weights,
    )

    def feeds(lengths):
        given = [lengths, *(floats(sides, len(lengths), units) for _ in states)]
        return [floats(max(lengths), len(lengths), 5), *given[: len(given) * is_full]]

    check(model, feeds([1]), feeds([6, 2, 0, 5]))


def test_a_recurrent_layer_comes_from_the_cache(monkeypatch, tmp_path):
    text = '(float[t,1,5] x) => (float[?,?,?] h) { "", h = GRU<hidden_size=4>(x, w, r) }'
    model, x = onnx_model(text, w=floats(1, 12, 5), r=floats(1, 12, 4)), floats(9, 1, 5)
    einfuse.compile(model)
    monkeypatch.delattr(pipeline, "build")
    assert_close(einfuse.compile(model).run({"x": x}), onnx_runtime(model)({"x": x}))


@pytest.mark.parametrize(
    "command",
    [
        "run",
        "bench --seconds 0 --profile",
        "explain",
        *(f"explain --ir {x}" for x in ("imported", "rewritten", "loops")),
    ],
)
def test_the_command_line(command, tmp_path):
    onnx.save(onnx_model(HALVING), tmp_path / "loop.onnx")
    np.savez(tmp_path / "in.npz", most=np.int64(7), go=True, x=np.ones(3, np.float32), floor=np.float32(0))
    result = CliRunner().invoke(
        app, [*command.split(), str(tmp_path / "loop.onnx"), "--inputs", str(tmp_path / "in.npz"), "--json"]
    )
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["kernel_count"] > 1
    assert command != "run" or report["outputs"]["all"]["shape"] == [7, 3]


@pytest.mark.parametrize("condition", ["Identity(c)", "Less(i, last)"])
def test_a_counter_and_a_condition_that_are_declared_as_vectors(condition):
    model = onnx_model(
        f"""(float[4,3] x) => (float[a,b,c] y, bool[a,b] seen) <int64[1] trips = {{4}}, bool[1] go = {{1}}> {{
        y, seen = Loop(trips, go) <body = b (int64[1] i, bool[1] c) => (bool[1] d, float[1,3] row, bool[1] e)
            <int64 last = {{2}}> {{ d = {condition} row = Gather(x, i) e = And(c, c) }}> }}"""
    )
    check(model, (floats(4, 3),))


SQUEEZED = """extent = Shape<start=2, end=3>(x) single = Equal(extent, one)
    s = If(single) <then_branch = t () => (float[] a) { a = Squeeze(x, two) },
                    else_branch = e () => (float[] b) { b = Identity(x) }>"""
AXES = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}>"


def test_what_follows_a_branch_is_built_for_each_rank_that_it_suits():
    text = f"(float[n,4,t] x) => (float[] y) {AXES} {{ {SQUEEZED} u = Unsqueeze(s, zero) y = %s }}"
    check(onnx_model(text % "Softmax(u)"), (floats(3, 4, 1),), (floats(3, 4, 2),))
    recurrent = onnx_model(text % "RNN<hidden_size=5>(u, w, r)", w=floats(1, 5, 4), r=floats(1, 5, 5))
    with pytest.raises(einfuse.Error, match="must have 3 axes"):
        check(recurrent, (floats(3, 4, 1),))(floats(3, 4, 2))


def test_ranks_that_differ_within_a_branch_that_the_data_chooses():
    text = f"""(float[n,4,t] x, bool c) => (float[] y) {AXES} {{
        v = If(c) <then_branch = p () => (float[] s) {{ {SQUEEZED} }},
                   else_branch = q () => (float[] m) {{ m = ReduceSum<keepdims=0>(x, two) }}>
        y = ReduceSum<keepdims=0>(v, one) }}"""
    check(onnx_model(text), *((floats(3, 4, t), c) for t in (1, 2) for c in (True, False)))
