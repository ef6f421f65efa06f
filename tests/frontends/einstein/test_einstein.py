"""The einstein_v2 front end, run through the interpreter and compared with NumPy."""

import json
import math
import runpy

import numpy as np
import pytest
from support import SHARED

from einfuse._base.errors import InputError, ProgramError
from einfuse._expr.scalar import Op, When
from einfuse._frontends.einstein import parse
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Stage

x = np.float32([-2.5, -0.75, 0.0, 0.5, 1.25, 2.5])
a = np.arange(12, dtype=np.float32).reshape(3, 4) - 5
i = np.int32([-7, -2, 0, 1, 5, 2**31 - 1])
p = np.int32([2, 0, 2, 5])
b = np.int8([0, 3, 0, -1, 100, 1])
h, d, w, u = x.astype(np.float16), x.astype(np.float64), i.astype(np.int64) << 20, i.astype(np.uint64)
FEEDS = {"x": x, "a": a, "i": i, "p": p, "b": b, "h": h, "d": d, "w": w, "u": u}
N = np.arange(6, dtype=np.int32)
erf = np.vectorize(math.erf, otypes=[np.float32])


def program(text, inputs=None, **keywords):
    inputs = {name: f"{v.dtype}{list(v.shape)}" for name, v in FEEDS.items()} if inputs is None else inputs
    return f"- einstein_v2({text!r}, {inputs!r}{''.join(f', {k}={v!r}' for k, v in keywords.items())})"


def run(text):
    (result,) = interpret(parse(program(text)), FEEDS).values()
    return result


def assert_equal(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo(want.dtype).eps, atol=1e-7)
    else:
        np.testing.assert_array_equal(got, want)


EXPRESSIONS = {
    "x[N] * 2 + 1 / 4 - 2 ** 3": x * 2 + 0.25 - 8,
    "-x[N] // 2": -x / 2,
    "h[N] * 2": h * 2,
    "h[N] * 2.0": x * 2,
    "d[N] * 0.1 + const(0.1, `float64`)": d * np.float32(0.1) + 0.1,
    "b[N] + 100": b.astype(np.int32) + 100,
    "b[N] + b[N]": b + b,
    "w[N] + 1": w + 1,
    "w[N] - const(5000000000).cast(`int64`)": w - 5_000_000_000,
    "i[N] + 1": i + 1,
    "i[N] // 2": np.int32([-3, -1, 0, 0, 2, 2**30 - 1]),
    "i[N] % 3": i % 3,
    "i[N] % -3": i % -3,
    "b[N] % 200": (b.astype(np.int32) % 200).astype(np.int8),
    "x[N] % 2": x % 2,
    "(N - 4) / 3 where N in 6": np.int32([-1, -1, 0, 0, 0, 0]),
    "(N - 4) / -3 where N in 6": np.int32([1, 1, 0, 0, 0, 0]),
    "(N - 4) % 3 + (N << 2) + (N - 3 >> 1) where N in 6": (N - 4) % 3 + (N << 2) + (N - 3 >> 1),
    "(N * 1103515245 + 12345) % 7 where N in 6": (N * 1103515245 + 12345) % 7,
    "N * 1103515245 < 0 where N in 6": np.int8(N * 1103515245 < 0),
    "(N * 1103515245).cast(`int64`) where N in 6": np.int64(N * 1103515245),
    "N.cast(`int64`) * 1103515245 where N in 6": np.int64(N) * 1103515245,
    "(i[N] >> 1) + (b[N] << 2)": (i >> 1) + (b << 2),
    "(x[N] > 0) + (i[N] <= 0.5) * 2": np.int32((x > 0) + (i <= 0.5) * 2),
    "b[N] < 300": np.ones(6, np.int8),
    "(u[N] > -1) & (u[N] != i[N])": np.int8(i < 0),
    "b[N] & ~(N == 1) | (x[N] < -1)": np.int8((b != 0) & (N != 1) | (x < -1)),
    "x[N].cast('int8')": np.int8([-2, 0, 0, 0, 1, 2]),
    "N.val() * 10 + a.val(1) + x[N]": x + 64,
    "const(3).cast(a[].dtype()) + const(1, h.dtype()) + const(1, x[N].dtype())": np.full(6, 5, np.float32),
    "x[N].when([N > 0, N < 4], 9.0)": np.where((N > 0) & (N < 4), x, 9),
    "x[N].when([N == 0, b[N]], -x[N], merge_op=`any`)": np.where((N == 0) | (b != 0), x, -x),
    "(x[N] > 0).when(N, b[N] == 0)": np.int8(np.where(N, x > 0, b == 0)),
    "x[N].when(N < 6, a[1, N - 6]) where N in 10": np.concatenate([x, a[1]]),
    "x[(N - 3) / 2].when([N >= 3, (N - 3) / 2 < 2], 0.0) where N in 8": np.float32([0, 0, 0, *x[[0, 0, 1, 1]], 0]),
    "x[(N - 1) / 2] where N in 4": x[[0, 0, 0, 1]],
    "x[(N + 2) % N.val()] where N in 6": np.roll(x, -2),
    "x[(N - 1).call(`max`, [0]).call(`min`, [5])] where N in 8": np.pad(x, 1, "edge"),
    "x[p[N]] + x[]": x[p] + x[0],
    "x[i[N]].when([i[N] >= 0, i[N] < 6], 7.0)": np.float32([7, 7, x[0], x[1], x[5], 7]),
    "x[1 * (N + 0) // 1 - -0]": x,
    "x[N] where N in 2": x[:2],
    "x[N] where N in 0": x[:0],
    "p[N] + x[N]": np.float32(p) + x[:4],
    "x[N + K] where N in 6 , K in 1": x,
    "x[N].call(`floor`)": np.int32(np.floor(x)),
    "d[N].call(`ceil`)": np.int64(np.ceil(x)),
    "x[N].call(`rfloor`) * x[N].call(`rceil`)": np.floor(x) * np.ceil(x),
    "x[N].call(`round`)": np.float32([-3, -1, 0, 1, 1, 3]),
    "x[N].call(`remainder`)": x - np.floor(x),
    "x[N].call(`sigmoid`)": 1 / (1 + np.exp(-x)),
    "x[N].call(`normcdf`)": (1 + erf(x / np.float32(2**0.5))) / 2,
    "(x[N] + 3).call(`rsqrt`)": 1 / np.sqrt(x + 3),
    "h[N].call(`tanh`)": np.tanh(x).astype(np.float16),
    "h[N].call(`max`, 0.0)": np.maximum(h, 0),
    "b[N].call(`min`, (300,))": b,
    "b[N].call(`abs`) + (N - 3).call(`abs`)": np.abs(b) + np.abs(N - 3),
    "i[N].call(`pow`, [3])": i**3,
    "const(3).call(`pow`, [N - 1]) where N in 6": np.int32([0, 1, 3, 9, 27, 81]),
    "N.call(`sqrt`, output_dtype=`float32`) where N in 6": np.sqrt(np.float32(N)),
    "x[N].call(`exp`, [], dtype=`int32`)": np.int32(np.exp(x)),
    "f_op(`pow`, x[N], 2)": x * x,
    "x[N] * alter(`scale:0.5`) + const(3).alter(`k`)": x * 0.5 + 3,
}


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expression(text):
    assert_equal(run(f"y[N] = {text}"), EXPRESSIONS[text])


STATEMENTS = {
    "y[N, M] +=! a[N, K] * a[M, K]": a @ a.T,
    "y[M] += a[N, M] + x[M]": a.sum(0) + 3 * x[:4],
    "y[N] >=! a[N, K] - 9": a.max(1) - 9,
    "y[N] <=! a[N, K]": a.min(1),
    "y[N] *=! a[N, K]": a.prod(1),
    "y[N] &=! a[N, K]": np.float32(a.all(1)),
    "y[N] |=! a[N, K] > 1": np.int8((a > 1).any(1)),
    "y[] &=! p[N] + 2": np.int32([1]),
    "y[N] max=! a[N, K]": np.maximum(a.max(1), 0),
    "y[N] fmin(1)=! a[N, K]": np.minimum(a.min(1), 1),
    "y[ ] +=! x[N]": x.sum(keepdims=True),
    "y[N] +=! x[N]": x,
    "y[N] +=! x[N] where K in 3": x * 3,
    "y[N] >=! x[N] where K in 0": np.full(6, -np.inf, np.float32),
    "x[N] = x[N] + 1;; x[N] = x[N]\n * 2;": (x + 1) * 2,
    "x[N * 2] =. a[0, N] where N in 3": np.float32([-5, x[1], -4, x[3], -3, x[5]]),
    "x[p[N]] +=. const(1)": x + np.float32(np.bincount(p)),
    "x[p[N]] >=. a[1, N]": np.float32([0, x[1], 1, x[3], x[4], x[5]]),
    "x[(N >= 1) + 0] =. const(9.0) where N in 2; y[N] = x[N]": np.float32([9, 9, *x[2:]]),
}


@pytest.mark.parametrize("text", STATEMENTS)
def test_statement(text):
    assert_equal(run(text), STATEMENTS[text])


def test_inputs_and_outputs_are_those_needed_sorted_by_name():
    text = "z[N] = x[N].cast(h.dtype()); dead[N] = i[N]; b2[N] = z[N] + b[N]; b10[N] = z[N]"
    parsed = parse(program(text, extra_outputs=["z", "b2"], comments="ignored"))
    assert [tensor.name for tensor in parsed.inputs] == ["b", "x"]
    assert [output.name for output in parsed.outputs] == ["b10", "b2", "z"]


def test_stages_have_the_forms_that_the_back_end_looks_for():
    text = "y[H] +=! x[H + K - 1].when([H + K >= 1, H + K < 7], 0.0) * a[J, K] where H in 6, K in 3"
    stage = parse(program(text)).outputs[0].tensor
    assert [(axis.name, axis.extent.value) for axis in stage.all_axes] == [("i0", 6), ("k0", 3), ("k1", 3)]
    assert stage.body.name == "mul"
    assert isinstance(stage.body.args[0], When)
    assert str(stage.body.args[0].args[0]) == "and((i0 + k0 - 1 >= 0), (-i0 - k0 + 6 >= 0))"
    assert isinstance(parse(program("y[N] = x[N].when(x[N] > 0, 0.0)")).outputs[0].tensor.body, Op)


def test_an_index_from_data_is_checked_when_it_runs():
    with pytest.raises(InputError, match="index -7 is out of range"):
        run("y[N] = x[i[N]]")


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff - einstein_v2(" y[N] = x[N] * 2; ", input_dict={ "x" : {"dtype" : "float32", "shape" : [6]} }) ## @:',
        "- einstein_v2(input_dict=[('x', 'float32[6]')], exprss='y[N] = x[N] * 2', defines=f());",
        '- A, (B, S) = 2, (3, "x[N]"); \\\r\n einstein_v2(f"""y[N] =\r\n {S} * {A:.1f}""", {"x": f"float[{A*B}]"})',
        '- S = [2, 6]; einstein_v2("y[N] = %s" % "x[N]" + " * %d" % min(S[0], 4), {"x": "float32[%d]" % S[1]})',
    ],
)
def test_wrapper_forms(text):
    assert_equal(interpret(parse(text), FEEDS)["y"], x * 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('einstein_v2("y[N] = x[N]", {})', "begins with"),
        ("- A = 1", "never calls"),
        ("- import os", "only assignments"),
        ('- einstein_v2(open("f").read(), {})', "not allowed"),
        ('- einstein_v2("y[N] = N" {})', "syntax error"),
        ('- einstein_v2("y[N] = N\0", {})', "syntax error"),
        ('- einstein_v2("y[N] = N")', "lacks its argument input_dict"),
        ('- einstein_v2(" ; ", {})', "no statements"),
        ("- einstein_v2(S, {})", "S is not defined"),
        ("- A, B = 1, 2, 3", "need 2 values"),
        ("- A = 1 // 0", "division"),
        ("- A = 9**9**9", "too large"),
        ("- A = 1 << 10**12", "too large"),
        ('- A = "ab" * 10**12', "too long"),
        ('- A = f"{1:99999999999}"', "too long"),
        ('- A = "%99999999999d" % 1', "too long"),
        ('- A = "ab"' + "; A = A + A" * 40, "too long"),
        ('- einstein_v2("y[N] = x[N]", {"x": "bool[2]"})', "unknown type bool"),
        ('- einstein_v2("y[N] = x[N]", {"x": "half2@32[2]"})', "opaque"),
        ('- einstein_v2("y[N] = x[N]", {"x": {"dtype": "int8", "shape": [4 / 2]}})', "input x: an extent must"),
        ('- einstein_v2("y[N] = x[N]", {"x": "int8[2]"}, ["z"])', "extra output z"),
    ],
)
def test_bad_wrappers_are_refused(text, message):
    with pytest.raises(ProgramError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("y[N]§=x[N]", "needs a blank"),
        ("§Y[N] = x[N]", "lower-case"),
        ("y[N] §argmax(0, N)=! a[N, K]", "unknown reduction"),
        ("x[N] §(=. x[N]", "unknown scatter"),
        ("y[N] §= a[N, K]", "K is not on the left"),
        ("y[N, §N] = x[N]", "twice"),
        ("y[§0] = x[0]", "only axes"),
        ("y[§N] = x[N + 1]", "axis N an extent"),
        ("y[N] = x[N] + §* 2", "syntax error"),
        ("y[N] = §(x[N] + 1", "never closed"),
        ("y[N] = x[N] §# note", "character"),
        ("y[N] = x[N] where N in 2 §/ 3", "whole numbers"),
        ("y[N] = x[N] where N in §m - 1", "sizes .here: none"),
        ("y[N] = x[N] where N in 2 §- 3", "cannot be -1"),
        ("y[N] = x[N] where N in 2, §n in 3", "where item"),
        ("y[N] = x[N] + §z[N]", "undefined tensor z"),
        ("y[N] = §a[N]", "rank 2, not 1"),
        ("y[N] = x[N] + §a[]", "rank 2"),
        ("y[N] = §1.0 where N in 2", r"const\(1.0\)"),
        ("y[N] = x[§x[N]]", "must be an integer"),
        ("y[N] = x[N] + x[§0:2]", "slices"),
        ("y[N] = x[N] §** 2", "pow"),
        ("y[N] = 7 §% i[N]", r"const\(7\)"),
        ("y[N] = x[N] §% 2.0", "must be an integer"),
        ("y[N] = x[N] §<< 1", "needs integers"),
        ("y[N] = x[N].when(0 §< N < 4, 0.0)", "chained"),
        ("y[N] = x[N] §and x[N]", "not available"),
        ("y[N] = x[N] §if N else 0.0", "not available"),
        ("y[N] = h[N].§when(N > 1, 0.0)", "float16 and float32"),
        ("y[N] = x[N].§when(x[N], 0.0)", "condition must be an integer"),
        ("y[N] = x[N].§when([], 0.0)", "at least one"),
        ("y[N] = x[N].§when(N > 1)", "missing a required argument"),
        ("y[N] = x[N].§call(`dot4a`)", "unknown call dot4a"),
        ("y[N] = x[N].§call(`max`)", "takes 2"),
        ("y[N] = x[N].§cast(`complex`)", "unknown type"),
        ("y[N] = x[N].§exp()", "unknown method"),
        ("y[N] = x[N] + §const(300, `int8`)", "does not fit"),
        ("y[N] = x[N] + §_id", "_id"),
        ("y[N] = x[N] + §x[N + 1]", "index 6 at N=5"),
        ("y[N] = x[N] + §p[N]", "index 5 at N=5 in dimension 0 of p"),
        ("§x[N + 3] =. x[K] where N in 4", "index 6 at N=3"),
    ],
)
def test_errors_point_at_their_place(marked, message):
    text = marked.replace("§", "")
    with pytest.raises(ProgramError, match=message) as caught:
        parse(program(f"t[N] = x[N]; {text}"))
    assert str(caught.value).splitlines()[-2:] == [f"    {text}", f"    {' ' * marked.index('§')}^"]


def test_the_suggested_guard_mends_an_unpadded_window():
    text = "y[N, HO, WO] +=! x[N, HO*1+KH-1, WO*1+KW-1]{} where HO in 16, WO in 16, KH in 3, KW in 3"
    inputs = {"x": "float32[1, 16, 16]"}
    with pytest.raises(ProgramError, match="index -1 at HO=0, KH=0") as caught:
        parse(program(text.format(""), inputs))
    guard = str(caught.value).splitlines()[0].partition("guard it with ")[2]
    y = interpret(parse(program(text.format(guard), inputs)), {"x": np.ones((1, 16, 16), np.float32)})["y"]
    assert y[0, :2, :2].tolist() == [[4, 6], [6, 9]]


def test_long_programs_work():
    assert_equal(run("y[N] = " + " + ".join(["x[N]"] * 2000)), x * 2000)
    chain = "".join(f"p[N - {4 * part}].when(N < {4 * part + 4}, " for part in range(150))
    assert_equal(run(f"y[N] = {chain}p[N - 600]{')' * 150} where N in 604"), np.tile(p, 151))
    want = N
    for step in range(100):
        want = (want * 5 + step) % 11 // 2
    steps = "".join(f" * 5 + {step}) % 11 / 2" for step in range(100))
    assert_equal(run(f"y[N] = {'(' * 100}N{steps} where N in 6"), want)


@pytest.mark.parametrize(
    "expression",
    [
        "(" * 1000 + "x[N]" + ")" * 1000,
        "-" * 20000 + "x[N]",
        " + ".join(["x[N]"] * 50000),
        "x[N]" + ".when(N > 1, 0.0)" * 500,
        "p[" * 100 + "N" + "]" * 100,
    ],
    ids=["parentheses", "signs", "sum", "choices", "gathers"],
)
def test_deep_nesting_is_refused(expression):
    with pytest.raises(ProgramError, match="nested") as caught:
        parse(program(f"y[N] = {expression}"))
    assert len(str(caught.value)) < 500


NAMED = {"x": "float32[n:1024]", "z": {"dtype": "float32", "shape": ["m:1024"]}, "a": "float32[n:1024, 4]"}


@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("y[N] = x[N] / N.val() + alter(`n:1024`)", lambda v: v / max(len(v), 1) + len(v)),
        ("y[N] = x[x.val(0) - 1 - N] where N in n:1024", lambda v: v[::-1]),
        ("y[N] = x[(N + 2) % N.val()] where N in n:1024", lambda v: np.roll(v, -2)),
        ("y[N] = x[N - 1].when(N > 0, 0.0) where N in n:1024", lambda v: np.pad(v, (1, 0))[:-1]),
        ("y[N] = N * 1103515245 % 7 where N in n:1024", lambda v: np.int32(v) * 1103515245 % 7),
        ("y[N] = N * 1103515245 > 0 where N in n:1024", lambda v: np.int8(np.int32(v) * 1103515245 > 0)),
        ("y[N] = N where N in unbound:3", lambda v: N[:3]),
    ],
)
def test_named_sizes_are_symbolic_unless_pinned(text, meaning, size):
    v = np.arange(size, dtype=np.float32)
    for shapes in (None, {"x": [size]}):
        parsed = parse(program(text, NAMED), shapes)
        assert not parsed.guards
        assert_equal(interpret(parsed, {"x": v})["y"], meaning(v))


def test_differently_named_sizes_are_compared_at_the_call():
    parsed = parse(program("y[N] = x[N] + z[N]", NAMED))
    assert_equal(interpret(parsed, {"x": x[:4], "z": x})["y"], x[:4] * 2)
    with pytest.raises(InputError, match=r"z\[N\] reaches index 5 in dimension 0 of z, of size 4"):
        interpret(parsed, {"x": x, "z": x[:4]})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"q": [1]}, "shapes names q"),
        ({"x": [1, 2]}, r"declared as \[n\]"),
        ({"a": [1, 5]}, r"declared as \[n, 4\]"),
        ({"x": [-1]}, "list of sizes"),
        ({"x": [2], "a": [3, 4]}, "both 2 .* and 3"),
    ],
)
def test_bad_pins_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        parse(program("y[N] = x[N]", NAMED), shapes)


@pytest.mark.skipif(not (SHARED / "cases" / "einstein.jsonl").exists(), reason="the collected programs are absent")
def test_collected_programs():
    checker, checked = runpy.run_path(str(SHARED / "check_einstein.py")), 0
    for case in map(json.loads, (SHARED / "cases" / "einstein.jsonl").read_text("utf-8").splitlines()):
        if "refused" in case:
            with pytest.raises(ProgramError):
                parse(case["text"])
            continue
        parsed = parse(case["text"])
        declared = {out.name: ([n.value for n in out.shape], str(out.tensor.dtype)) for out in parsed.outputs}
        assert declared == {name: (want["shape"], want["dtype"]) for name, want in case["outputs"].items()}
        spaces = [[axis.extent for axis in t.all_axes] if isinstance(t, Stage) else t.shape for t in parsed.tensors]
        if sum(math.prod(extent.value for extent in space) for space in spaces) < 5_000_000:
            feeds = {name: checker["make_input"](f"{case['name']}/{name}", s) for name, s in case["inputs"].items()}
            for name, got in interpret(parsed, feeds).items():
                assert not list(checker["differences"](name, got, case["outputs"][name])), case["name"]
            checked += 1
    assert checked >= 30
