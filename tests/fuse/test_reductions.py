"""Reductions over any axes fuse with what feeds and follows them. ONNX Runtime is the judge."""

import numpy as np
import pytest
from support import assert_close, guarded_runs, onnx_model, onnx_runtime

import einfuse

NORM = "m = ReduceMean(t, a) d = Sub(t, m) q = Mul(d, d) v = ReduceMean(q, a) s = Sqrt(v) o = Div(d, s)"
POOLS = "t = Tanh(x) p = ReduceMean(t, a) q = ReduceMax(t, a) u = ReduceMin(t, a)"
# The nodes, the axes that they reduce, and the shape of the groups.
CASES = {
    "softmax over a middle axis": ("t = Mul(x, x) y = Softmax<axis=1>(t)", [1], None),
    "log-softmax over the first axis": ("y = LogSoftmax<axis=0>(x)", [0], None),
    "norm over channels": (f"t = Relu(x) {NORM} y = Tanh(o)", [1], None),
    "rows into a concat": (f"{POOLS} y = Concat<axis=1>(p, q, u)", [2], None),
    "columns into a concat": (f"{POOLS} y = Concat<axis=2>(p, q, u)", [1], None),
    "columns into a stack": (f"{POOLS} y = Concat<axis=1>(p, q, u)", [1], None),
    "norm over groups": (f"t = Reshape(x, g) {NORM} z = Shape(x) r = Reshape(o, z) y = Tanh(r)", [2], [0, 4, -1]),
    "norm over last groups": (f"t = Reshape(x, g) {NORM} z = Shape(x) y = Reshape(o, z)", [1, 3], [0, 0, -1, 8]),
}


@pytest.mark.parametrize("is_pinned", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_one_kernel(name, is_pinned):
    nodes, axes, groups = CASES[name]
    graph = f"(float[b,{40 if groups else 'c'},{1120 if groups else 'n'}] x) => (float[?,?,?] y) {{ {nodes} }}"
    model, rng = onnx_model(graph, a=np.array(axes), g=np.array(groups or [0])), np.random.default_rng(0)
    shapes = [(3, 40, 1120)] + ([] if is_pinned else [(1, 40, 1120)] if groups else [(2, 3, 37), (2, 9000, 70)])
    module = einfuse.compile(model, {"x": shapes[0]} if is_pinned else None, threads=2)
    for shape in shapes:
        feeds = {"x": rng.standard_normal(shape, np.float32)}
        for actual in guarded_runs(module.run, feeds):
            assert_close(actual, onnx_runtime(model)(feeds))
    assert not is_pinned or len(module.kernels) == 1
