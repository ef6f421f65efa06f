"""Small ONNX graphs with symbolic dimensions that einfuse must fuse.

A kernel is one parallel loop nest that may keep per-tile scratch; a two-phase reduction counts as two, and arithmetic
on shapes as none. Graphs are in ONNX text syntax, plus literals: `$0.5` is a float scalar, `$[0,2]` an int64 vector.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnx.parser

from benchmarks.engines import Feeds

Sizes = dict[str, int]
Source = Callable[[], str]
HEADER = '<ir_version: 8, opset_import: ["": 18{}]>'
ODD = ((1, 1, 1, 1, 1), (67, 5, 3, 7, 2), (1, 131, 2, 1, 3))  # Dealt to a case's symbols, last symbol first.


@dataclass(frozen=True)
class Case:
    """A graph, the most kernels it may take at its `bench` sizes, and `odd` sizes at which it must still be right."""

    model: onnx.ModelProto
    kernels: int
    bench: Sizes
    odd: tuple[Sizes, ...]

    def feeds(self, sizes: Sizes) -> Feeds:
        """Return seeded inputs: normal floats, integers in [-100, 100), and in an input `into_n` indices in [-n, n)."""
        rng, arrays = np.random.default_rng(0), {}
        for value in self.model.graph.input:
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
            bound = sizes[value.name.removeprefix("into_")] if value.name.startswith("into_") else 100
            data = rng.standard_normal(shape, np.float32) if dtype.kind == "f" else rng.integers(-bound, bound, shape)
            arrays[value.name] = np.asarray(data, dtype)
        return arrays


def register(cases: dict[str, Case], kernels: int, *odd: Sizes, **bench: int) -> Callable[[Source], Source]:
    """Return a decorator that adds to `cases` the graph whose text a function returns; `odd` defaults to `ODD`."""

    def add(source: Source) -> Source:
        names: dict[str, str] = {}
        text = re.sub(r"\$(\[.*?\]|[-\d.e]+)", lambda found: names.setdefault(found[1], f"k{len(names)}_"), source())
        header = HEADER.format(', "local": 1' if "local." in text else "")
        model = onnx.parser.parse_model(f"{header} {source.__name__} {text}")
        model.doc_string = source.__doc__ or ""
        for literal, name in names.items():
            array = np.array(json.loads(literal), np.int64 if literal.startswith("[") else np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        dealt = tuple(dict(zip(reversed(bench), row, strict=False)) for row in ODD)
        cases[source.__name__] = Case(model, kernels, bench, odd or dealt)
        return source

    return add


def function(text: str) -> str:
    """Return the text of a local function, to follow the text of the graph that calls it."""
    return f' <domain: "local", opset_import: ["": 18, "local": 1]> {text}'


CASES: dict[str, Case] = {}
case = partial(register, CASES)


@case(1, m=512, n=1024)
def shared_loads() -> str:
    """Each input is read once, the repeated sum is computed once, and a stored value is still usable afterwards."""
    return """(float[m,n] a, float[m,n] b) => (float[m,n] s, float[m,n] twin, float[m,n] y, float[m,n] z) {
        s = Add(a, b) twin = Add(a, b) g = Sigmoid(s) y = Mul(g, a) d = Sub(twin, y) z = Max(d, b) }"""


@case(1, m=1024, n=1024)
def nested_functions() -> str:
    """Nested calls are inlined, and neither a flattened view nor a change of element type ends the kernel."""
    graph = """(int8[m,n] q, float[m,n] x) => (float16[m,n] y, float[m,n] s) {
        f = Cast<to=1>(q) u = Mul(f, $0.03125) s, p = local.pair(u, x) flat = Reshape(p, $[-1])
        g = local.gate(flat, flat) dims = Shape(x) r = Reshape(g, dims) t = Sub(r, s) y = Cast<to=10>(t) }"""
    pair = function("pair (a, b) => (s, p) { s = Add(a, b) p = local.gate(s, b) }")
    return graph + function("gate (a, b) => (y) { t = Tanh(a) y = Mul(t, b) }") + pair


@case(1, b=16, m=64, n=1024)
def scalar_broadcasts() -> str:
    """Scalars stay scalars on either side of an operator, in comparisons, in both arms of a select and in a power."""
    return """(float[b,m,n] x, float[1,1,1] s, float t) => (float[b,m,n] y, bool[b,m,n] below) {
        row = Shape<start=2>(x) dims = Shape(x) r = Expand(s, row) u = Expand(r, dims) v = Expand(t, dims)
        twice = Add(u, u) size = Abs(twice) p = Pow(size, v) a = Add(u, x) below = LessOrEqual(v, a)
        same = Equal(u, x) differs = Not(same) over = Greater(u, x) c = And(differs, over) w = Where(c, p, v)
        y = Mul(w, a) }"""


@case(1, b=32, m=128, n=257)
def chained_broadcasts() -> str:
    """Consecutive and redundant half-precision broadcasts become strides of zero, even where one is an output."""
    return """(float16[b,m,n] x, float16[1,m,1] c, float16[b,1,n] r) => (float16[b,m,n] y, float16[b,m,n] spread) {
        plane = Shape<start=1>(x) dims = Shape(x) a = Abs(c) p = Expand(a, plane) spread = Expand(p, dims)
        again = Expand(spread, dims) e = Expand(r, dims) s = Add(again, e) t = Mul(x, spread) y = Max(s, t) }"""


@case(2, m=1024, n=1024)
def hoisted_broadcast() -> str:
    """Costly terms run once per row or column, not per element; the per-column one may take a small kernel first."""
    return """(float[m,n] x, float[m,1] c, float[n] r) => (float[m,n] y) {
        dims = Shape(x) cs = Expand(c, dims) a = Sin(cs) gain = Exp(a) rs = Expand(r, dims) b = Erf(rs)
        d = Softplus(b) bias = Log(d) t = Mul(x, gain) y = Add(t, bias) }"""


@case(2, m=4, n=262144)
def recomputed_producer() -> str:
    """One kernel for each of the two iteration spaces: both redo the cheap producer, which is never stored."""
    return """(float[1,n] v, float[m,n] x) => (float[1,n] small, float[m,n] large) {
        a = Abs(v) p = Add(a, $1) small = Sqrt(p) large = Mul(x, p) }"""


@case(1, n=1048576)
def powers() -> str:
    """Constant exponents become products, quotients and a square root; no general power is called."""
    return """(float[n] x) => (float[n] y) {
        s = Abs(x) p = Add(s, $0.5) a = Pow(p, $-0.5) b = Pow(p, $-1) c = Pow(p, $-2) d = Pow(x, $3) e = Pow(x, $4)
        y = Sum(a, b, c, d, e) }"""


@case(2, m=1024, n=1024)
def constant_output() -> str:
    """A folded constant fills an output of run-time shape; the unrelated copy of an input may be a second kernel."""
    return """(float[m,n] x) => (float[m,n] filled, float[m,n] copy) {
        dims = Shape(x) p = Pow($-1.5, $3) a = Abs(p) filled = Expand(a, dims) copy = Identity(x) }"""


@case(5, m=1024, n=1024)
def buffer_reuse() -> str:
    """Five passes alternate rows and columns, so none merge; all full-size intermediates share one buffer in place."""
    return """(float[m,n] x) => (float[m,n] y) {
        a = Sigmoid(x) ra = ReduceMean(a, $[1]) b = Div(a, ra) cb = ReduceMean(b, $[0]) c = Div(b, cb) d = Tanh(c)
        rd = ReduceMean(d, $[1]) e = Div(d, rd) ce = ReduceMax(e, $[0]) f = Div(e, ce) rf = ReduceMax(f, $[1])
        y = Div(f, rf) }"""


@case(1, b=8, m=256, n=512)
def softmax() -> str:
    """Both reductions and the division run on a row while it is in cache."""
    return """(float[b,m,n] x) => (float[b,m,n] y) {
        top = ReduceMax(x, $[-1]) d = Sub(x, top) e = Exp(d) total = ReduceSum(e, $[-1]) y = Div(e, total) }"""


@case(5, {"m": 1, "n": 1}, {"m": 3, "n": 67}, {"m": 1, "n": 65537}, m=1, n=1048576)
def softmax_long_row() -> str:
    """All cores share one row: at worst two two-phase reductions and a pass that divides."""
    return "(float[m,n] x) => (float[m,n] y) { s = Mul(x, $4) y = Softmax<axis=-1>(s) }"


@case(1, m=256, n=4096)
def reduce_first() -> str:
    """Cores take strips of columns and read them contiguously, with the producer and the consumer inside."""
    return """(float[m,n] a, float[m,n] b) => (float[n] y) {
        d = Sub(a, b) q = Mul(d, d) s = ReduceSum<keepdims=0>(q, $[0]) y = Sqrt(s) }"""


@case(1, b=128, m=3001, n=4)
def reduce_middle() -> str:
    """The axis kept is narrower than a vector, and the broadcast operand is loaded outside the reduction."""
    return """(float[b,m,n] x, float[b,1,n] c) => (float[b,1,n] y) {
        d = Add(x, c) a = Abs(d) s = ReduceMean(a, $[1]) y = Mul(s, c) }"""


@case(1, m=2048, n=1021)
def reduce_last() -> str:
    """Two reductions share one pass over a strided view of each row, and feed one consumer."""
    return """(float[m,n] x) => (float[m] y) {
        end = Shape<start=1>(x) v = Slice(x, $[0], end, $[1], $[3]) a = Abs(v)
        hi = ReduceMax<keepdims=0>(a, $[1]) lo = ReduceMin<keepdims=0>(v, $[1]) y = Sub(hi, lo) }"""


@case(1, a=32, b=64, c=63, d=10)
def reduce_alternate() -> str:
    """Reduced and kept axes alternate, and no transposed copy is made to bring them together."""
    return "(float[a,b,c,d] x) => (float[1,b,1,d] y) { v = Abs(x) top = ReduceMax(v, $[0,2]) y = Sqrt(top) }"


@case(2, {"m": 1, "n": 1}, {"m": 5, "n": 67}, {"m": 257, "n": 263}, m=1024, n=1024)
def reduce_all() -> str:
    """Each core sums a share with the producer inside; the second phase adds the shares and runs the consumer."""
    return """(float[m,n] a, float[m,n] b) => (float y) {
        d = Sub(a, b) q = Mul(d, d) s = ReduceMean<keepdims=0>(q) y = Sqrt(s) }"""


@case(2, {"m": 1, "n": 1}, {"m": 5, "n": 67}, {"m": 3, "n": 65537}, m=3, n=699053)
def reduce_long_rows() -> str:
    """Three rows cannot keep the cores evenly busy, so each row is split and reduced in two phases."""
    return "(float[m,n] x) => (float[m] y) { e = Exp(x) s = ReduceSum<keepdims=0>(e, $[1]) y = Log(s) }"


@case(3, i=300, j=513, k=11, n=1024)
def concat_first() -> str:
    """At most a kernel per piece, each running producer and consumer and storing at a symbolic offset of the output."""
    return """(float[i,n] a, float[i,n] b, float[j,n] c, float[k,n] d, float[n] w) => (float[?,n] y) {
        s = Add(a, b) t = Abs(c) joined = Concat<axis=0>(s, t, d) y = Mul(joined, w) }"""


@case(1, m=131072)
def concat_narrow() -> str:
    """Integer pieces one or two wide are interleaved in one pass along the rows, which also stores a piece itself."""
    return """(int64[m,1] a, int64[m,1] b, int64[m,2] c) => (int64[m,5] y, int64[m,1] s) {
        s = Add(a, b) t = Abs(c) y = Concat<axis=1>(a, s, t, b) }"""


@case(1, {"m": 1, "p": 1, "q": 1, "w": 43}, {"m": 7, "p": 13, "q": 3, "w": 59}, m=2048, p=211, q=16, w=283)
def concat_ragged() -> str:
    """Unaligned fixed and symbolic widths, one piece used twice, fuse with a consumer whose w is p + 2q + 40."""
    return """(float[m,p] a, float[m,q] b, float[m,33] c, float[m,6] d, float[m,1] e, float[m,w] r) => (float[m,w] y) {
        s = Mul(a, e) t = Exp(b) u = Neg(c) joined = Concat<axis=1>(s, e, t, d, t, u) v = Add(joined, r)
        y = Relu(v) }"""


@case(1, m=2048)
def concat_many() -> str:
    """420 inputs, nearly all one wide, take one kernel, a bounded compile time and no limit on arguments."""
    widths = [(17, 3, 32)[i % 3] if i % 100 == 50 else 1 for i in range(420)]
    inputs = ", ".join(f"float[m,{width}] x{i}" for i, width in enumerate(widths))
    pieces = ", ".join(f"x{i}" for i in range(len(widths)))
    return f"({inputs}) => (float[m,{sum(widths)}] y) {{ joined = Concat<axis=1>({pieces}) y = Abs(joined) }}"


@case(1, m=1024, n=513)
def stack_reduced() -> str:
    """A broadcast input and a broadcast row maximum are stacked on a new middle axis, row by row."""
    return """(float[m,n] x, float[m,1] c) => (float[m,2,n] y) {
        dims = Shape(x) top = ReduceMax(x, $[1]) a = Expand(top, dims) e = Expand(c, dims) b = Abs(e)
        u = Unsqueeze(a, $[1]) v = Unsqueeze(b, $[1]) y = Concat<axis=1>(u, v) }"""


@case(1, m=2048, p=61, q=29)
def concat_slices() -> str:
    """Slices, and a slice of a slice, become offsets and strides of the loads that feed the concatenation."""
    return """(float[m,p,7] a, float[m,q,13] b) => (float[m,?,1] y) {
        u = Slice(a, $[2], $[3], $[2]) t = Slice(b, $[1], $[12], $[2], $[2]) v = Slice(t, $[-2], $[-1], $[2])
        y = Concat<axis=1>(u, v) }"""


@case(1, b=8, m=64, n=2048, i=32, j=48)
def gather() -> str:
    """A last-axis lookup by a matrix of indices, some negative, is an indexed load inside the elementwise kernel."""
    return """(float[b,m,n] x, int64[i,j] into_n, float[j] w) => (float[b,m,i,j] y) {
        g = Gather<axis=2>(x, into_n) a = Abs(g) y = Mul(a, w) }"""


@case(1, a=64, b=86, c=130)
def transpose_branches() -> str:
    """Three layouts, one of which keeps its last axis, meet in one tiled kernel without a transposed copy."""
    return """(float[b,a,c] u, float[c,b,a] v, float[a,b,c] w) => (float[a,b,c] y) {
        p = Transpose<perm=[1,0,2]>(u) q = Transpose<perm=[2,1,0]>(v) t = Mul(p, q) y = Add(t, w) }"""


@case(1, a=32, b=33, c=31, d=32)
def transpose_cast() -> str:
    """Axes that move together merge into a tiled matrix transpose, whose stores are wider than its loads."""
    return """(float[a,b,c,d] x) => (int64[c,d,a,b] y) {
        s = Mul(x, $64) t = Transpose<perm=[2,3,0,1]>(s) y = Cast<to=7>(t) }"""


@case(1, a=64, b=128, c=256)
def reduce_transposed() -> str:
    """The input is summed in the order it lies in memory; only the small result is permuted."""
    return """(float[a,b,c] x) => (float[b,a] y) {
        t = Transpose<perm=[2,1,0]>(x) q = Mul(t, t) y = ReduceSum<keepdims=0>(q, $[0]) }"""


@case(1, b=4, s=256, n=768)
def residual_layernorm() -> str:
    """The residual sum is stored, and its mean, variance and normalisation follow while the row is in cache."""
    return """(float[b,s,n] x, float[b,s,n] skip, float[n] gain, float[n] bias) => (float[b,s,n] y, float[b,s,n] h) {
        h = Add(x, skip) mean = ReduceMean(h, $[-1]) d = Sub(h, mean) q = Pow(d, $2) var = ReduceMean(q, $[-1])
        v = Add(var, $1e-5) sd = Sqrt(v) z = Div(d, sd) t = Mul(z, gain) y = Add(t, bias) }"""


@case(1, {"m": 1, "n": 2}, {"m": 5, "n": 134}, {"m": 131, "n": 6}, m=512, n=2816)
def rmsnorm_swiglu() -> str:
    """A row of even length is normalised and one half gates the other, without the normalised row being stored."""
    return """(float[m,n] x, float[n] gain) => (float[m,?] y) {
        q = Mul(x, x) ms = ReduceMean(q, $[-1]) v = Add(ms, $1e-6) r = Pow(v, $-0.5) z = Mul(x, r) h = Mul(z, gain)
        gate, up = Split<axis=1, num_outputs=2>(h) s = Sigmoid(gate) silu = Mul(gate, s) y = Mul(silu, up) }"""


@case(1, {"b": 1, "s": 1, "h": 1, "d": 2}, {"b": 2, "s": 7, "h": 3, "d": 26}, b=2, s=512, h=16, d=64)
def rotary() -> str:
    """Moving the heads forward, swapping the halves of each and rotating them is all indexing within one kernel."""
    return """(float[b,s,h,d] x, float[s,d] cos, float[s,d] sin) => (float[b,h,s,d] y) {
        t = Transpose<perm=[0,2,1,3]>(x) end = Shape<start=3>(x) mid = Div(end, $[2]) lo = Slice(t, $[0], mid, $[3])
        hi = Slice(t, mid, end, $[3]) neg = Neg(hi) r = Concat<axis=3>(neg, lo) u = Mul(t, cos) v = Mul(r, sin)
        y = Add(u, v) }"""


@case(1, b=2, c=32, h=56, w=56)
def im2col() -> str:
    """Index ranges fold into affine loads and padding into a bounds test, so no padded or gathered copy is made."""
    return """(float[b,c,h,w] x) => (float[b,?,?] y) <int64 zero = {0}, int64 one = {1}, int64[3,1] taps = {0,1,2}> {
        hs = Shape<start=2, end=3>(x) ws = Shape<start=3>(x) rows = Squeeze(hs) cols = Squeeze(ws)
        i = Range(zero, rows, one) j = Range(zero, cols, one) it = Add(taps, i) jt = Add(taps, j)
        p = Pad(x, $[0,0,1,1,0,0,1,1]) g = Gather<axis=2>(p, it) k = Gather<axis=4>(g, jt)
        t = Transpose<perm=[0,1,2,4,3,5]>(k) area = Mul(hs, ws) dims = Concat<axis=0>($[0,-1], area)
        patches = Reshape(t, dims) s = Add(patches, $0.25) y = Relu(s) }"""
