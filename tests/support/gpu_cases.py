"""Small programs that between them take every rule of the GPU scheduler, each with a sign of its rule."""

import numpy as np

from support import onnx_model

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return (RNG.standard_normal(shape) / 2).astype(dtype)


def case(graph, sign, weights=None, dtype=np.float32, **shapes):
    feeds = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    return onnx_model(graph, **(weights or {})), feeds, sign


ATTENTION = """(float[2,3,40,16] q, float[2,3,16,50] k, float[2,3,50,24] v, float[2,1,1,50] mask)
    => (float[2,3,40,24] y) { s = MatMul(q, k) m = Add(s, mask) p = Softmax<axis=-1>(m) y = MatMul(p, v) }"""
CASES = {
    "elementwise": case(
        "(float[64,32] x, float[32] b) => (float[64,32] y, float[64,32] z) { t = Add(x, b) y = Tanh(t) z = Erf(t) }",
        "vectorize",
        x=(64, 32),
        b=(32,),
    ),
    "product": case(
        "(float[n,70] x) => (float[n,48] y) { t = MatMul(x, w) y = Relu(t) }",
        "double buffer",
        {"w": normal(70, 48)},
        x=(37, 70),
    ),
    "half product": case(
        "(float16[45,40] x, float16[40,24] w) => (float16[45,24] y) { y = MatMul(x, w) }",
        "_tile",
        dtype=np.float16,
        x=(45, 40),
        w=(40, 24),
    ),
    "convolution": case(
        "(float[2,5,9,11] x) => (float[2,12,5,6] y) { y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) }",
        "_tile",
        {"w": normal(12, 5, 3, 3)},
        x=(2, 5, 9, 11),
    ),
    "average pool": case(
        "(float[1,6,9,9] x) => (float[1,6,9,9] y) { y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) }",
        "+=",
        x=(1, 6, 9, 9),
    ),
    "softmax": case("(float[m,n] x) => (float[m,n] y) { y = Softmax<axis=-1>(x) }", "threadIdx.x s0.k0", x=(5, 131)),
    "long sum": case(
        "(float[2,40000] x) => (float[2,1] y) { y = ReduceL2(x, a) }", "", {"a": np.array([1])}, x=(2, 40000)
    ),
    "column sum": case(
        "(float[90,33] x) => (float[1,33] y) { y = ReduceMax(x, a) }", "", {"a": np.array([0])}, x=(90, 33)
    ),
    "transpose": case(
        "(float[3,35,50] x) => (float[3,50,35] y) { y = Transpose<perm=[0,2,1]>(x) }", "_tile", x=(3, 35, 50)
    ),
    "attention": case(ATTENTION, "", q=(2, 3, 40, 16), k=(2, 3, 16, 50), v=(2, 3, 50, 24), mask=(2, 1, 1, 50)),
    "long attention": case(
        """(float[1,m,2,8] q, float[1,n,2,8] k, float[1,n,2,20] v) => (float[1,m,2,20] y) {
            s = Einsum<equation="bihd,bjhd->bhij">(q, k) shape = Shape(s) ones = Expand(yes, shape)
            seen = Trilu<upper=0>(ones, past) l = Where(seen, s, hidden) p = Softmax(l)
            y = Einsum<equation="bhij,bjhd->bihd">(p, v) }""",
        "s6.k0",
        {"yes": np.array(True), "past": np.array(30), "hidden": np.float32(-np.inf)},
        q=(1, 37, 2, 8),
        k=(1, 150, 2, 8),
        v=(1, 150, 2, 20),
    ),
    "scatter": case(
        '(float[6,5] x, float[4,5] u) => (float[6,5] y) { y = ScatterElements<reduction="add">(x, i, u) }',
        "",
        {"i": RNG.integers(0, 6, (4, 5))},
        x=(6, 5),
        u=(4, 5),
    ),
}
GATHER = onnx_model("(float[n,3] x, int64[m] i) => (float[m,3] y) { y = Gather(x, i) }")
LOOP = onnx_model("(float[n] x) => (int64[1,?] y) { y = NonZero(x) }")
