"""The names of dimensions are hints: extents must be equal only where an operator needs that."""

import numpy as np
import pytest
from support import assert_close, onnx_model, onnx_runtime

import einfuse
from einfuse._build import split

RNG = np.random.default_rng(0)


def agrees(module, model, *shapes):
    names = [info.name for info in model.graph.input]
    feeds = {name: RNG.standard_normal(shape, np.float32) for name, shape in zip(names, shapes, strict=True)}
    assert_close(module.run(feeds), onnx_runtime(model)(feeds))


def test_one_compile_serves_extents_of_one_name_that_differ_and_refuses_a_bad_call(monkeypatch):
    model = onnx_model(
        """(float[b,s,4] new, float[b,s,4] past, float[b,s,4] gain) => (float[b,?,4] y) {
        t = Mul(new, gain) y = Concat<axis=1>(past, t) }"""
    )
    module = einfuse.compile(model)
    monkeypatch.delattr(split, "build")
    assert len(module._executable.program.sizes) == 3
    agrees(module, model, (2, 1, 4), (2, 5, 4), (2, 1, 4))
    for past, gain, message in [(2, 4, "3 in axis 1 of 'new', but 4 in axis 1 of 'gain'"), (1, 3, "size b is 2")]:
        with pytest.raises(einfuse.Error, match=message):
            agrees(module, model, (2, 3, 4), (past, 5, 4), (2, gain, 4))


def test_an_extent_of_one_broadcasts_whatever_its_name():
    model = onnx_model("(float[n,m] a, float[n,m] b) => (float[n,m] y, float[n,m] z) { y = Add(a, b) z = Neg(b) }")
    module = einfuse.compile(model)
    for shape in [(3, 5), (1, 5), (3, 1)]:
        agrees(module, model, (3, 5), shape)
    with pytest.raises(einfuse.Error, match="size m is 5"):
        agrees(module, model, (3, 5), (3, 4))


def test_one_compile_serves_broadcasts_between_different_names(monkeypatch):
    model = onnx_model("(float[n,m] a, float[p,q] b) => (float[?,?] y) { y = Add(a, b) }")
    module = einfuse.compile(model)
    monkeypatch.delattr(split, "build")
    for shape in [(3, 5), (1, 5), (3, 1)]:
        agrees(module, model, (3, 5), shape)


def test_pins_of_one_name_may_differ():
    model = onnx_model("(float[n] a, float[n] b, float[n] c) => (float[?] y) { y = Concat<axis=0>(a, b, c) }")
    module = einfuse.compile(model, {"a": [2], "b": [3]})
    assert not module._executable.program.sizes
    agrees(module, model, (2,), (3,), (2,))


def test_layers_whose_sizes_differ_only_in_name_share_their_kernels():
    layers = " ".join(
        f"s{k} = MatMul(x{k}, k{k}) p{k} = Softmax(s{k}) t{k} = Transpose(k{k}) x{k + 1} = MatMul(p{k}, t{k})"
        for k in range(4)
    )
    model = onnx_model(
        f"(float[n,8] x0, {', '.join(f'float[8,p] k{k}' for k in range(4))}) => (float[n,8] x4) {{ {layers} }}"
    )
    module, alike = einfuse.compile(model), einfuse.compile(model, {"k0": (8, 50)})
    for info in model.graph.input[1:]:  # ONNX Runtime would reuse a buffer for tensors of one named shape
        info.type.tensor_type.shape.dim[1].Clear()
    agrees(module, model, (3, 8), (8, 5), (8, 40), (8, 1), (8, 17))
    assert module.records.misses <= alike.records.misses + 1
