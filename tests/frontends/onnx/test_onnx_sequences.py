"""Sequences and optionals against ONNX Runtime, with lengths that only the run can tell."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import onnx_model, onnx_runtime

import einfuse

NUMBERS = {name: np.array(value) for name, value in {"zero": 0, "one": 1, "three": 3, "last": -1}.items()}
GROWING = """
    none = SequenceEmpty()
    all = Loop(count, "", none) <body = b (int64 i, bool c, seq(float[]) list) => (bool d, seq(float[]) more) {
        d = Identity(c)
        end = Unsqueeze(i, first)
        piece = Slice(x, first, end, axis)
        more = SequenceInsert(list, piece)
    }>
"""


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def check(graph, *all_feeds, **weights):
    model = onnx_model(graph, first=np.array([0]), **NUMBERS, **weights)
    module, reference = einfuse.compile(model), onnx_runtime(model)
    for feeds in all_feeds:
        for actual, expected in zip(module.run(feeds).values(), reference(feeds).values(), strict=True):
            assert type(actual) is type(expected)
            for pair in zip(actual, expected, strict=True) if isinstance(expected, list) else [(actual, expected)]:
                assert_array_equal(*pair, strict=True)
    return module


def test_a_list_of_known_length_costs_nothing():
    graph = """(float[n,2] x) => (float[n] y) {
        parts = SplitToSequence<axis=-1, keepdims=0>(x)
        a = SequenceAt(parts, zero)  b = SequenceAt(parts, last)  y = Sub(a, b) }"""
    assert len(check(graph, {"x": numbered(5, 2) ** 2}).kernels) == 1


def test_unbind_as_pytorch_writes_it_drops_the_axis():
    check("(float[n,2] x) => (seq(float[]) rows) { rows = SplitToSequence<keepdims=0>(x, one) }", {"x": numbered(3, 2)})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_pieces_of_any_length_are_appended_in_a_loop(axis):
    graph = f"""(float[a,b,c] x, int64 count) => (seq(float[]) all, float[?,?,?] y, float[?,?,?] z, int64 n) {{
        {GROWING}  y = ConcatFromSequence<axis={axis}>(all)  z = SequenceAt(all, last)  n = SequenceLength(all) }}"""
    check(graph, *({"x": numbered(4, 5, 6), "count": np.array(n)} for n in (1, 4, 50)), axis=np.array([axis]))


@pytest.mark.parametrize("split", ["<axis=1, keepdims=0>(x)", "<axis=1>(x, three)"])
def test_a_symbolic_axis_is_split(split):
    graph = f"""(float[2,n,2] x, int64 at) => (seq(float[]) parts, float[] y, float[] z, float[] w) {{
        parts = SplitToSequence{split}
        y = SequenceAt(parts, last)  z = SequenceAt(parts, at)  w = ConcatFromSequence<axis=1>(parts) }}"""
    check(graph, *({"x": numbered(2, n, 2), "at": np.array(at)} for n, at in ((1, 0), (7, 1), (6, -2))))


def test_positions_that_come_from_data():
    graph = """(seq(float[?,2]) list, float[n,2] x, int64 at) => (seq(float[]) more, seq(float[]) fewer) {
        more = SequenceInsert(list, x, at)  fewer = SequenceErase(list, at) }"""
    feeds = {"list": [numbered(2, 2), numbered(0, 2), numbered(3, 2)], "x": -numbered(1, 2)}
    module = check(graph, *(feeds | {"at": np.array(at)} for at in (0, 2, -2)))
    with pytest.raises(einfuse.Error, match="position 3 is out of range for a sequence of 3"):
        module.run(feeds | {"at": 3})
    for wrong, message in (
        ([numbered(2, 3)], "must have the shape"),
        ([np.zeros((1, 2))], "not float64"),
        (1, "a list"),
    ):
        with pytest.raises(einfuse.Error, match=f"input 'list' cannot be read: .*{message}"):
            module.run(feeds | {"list": wrong, "at": 0})


def test_a_branch_chooses_a_list():
    graph = """(float[n] x, bool c) => (float[?,?] y) {
        list = If(c) <then_branch = t () => (seq(float[]) a) { a = SequenceConstruct(x) },
                      else_branch = e () => (seq(float[]) b) { m = Neg(x)  b = SequenceConstruct(x, m, x) }>
        y = ConcatFromSequence<axis=1, new_axis=1>(list) }"""
    check(graph, *({"x": numbered(4), "c": np.array(c)} for c in (True, False)))


def test_elements_that_differ_cannot_be_stacked():
    graph = (
        f"(float[a] x, int64 count) => (float[?,?] y) {{ {GROWING} y = ConcatFromSequence<axis=0, new_axis=1>(all) }}"
    )
    module = einfuse.compile(onnx_model(graph, first=np.array([0]), axis=np.array([0])))
    for count, message in ((3, "differ along axis 0"), (0, "the sequence is empty")):
        with pytest.raises(einfuse.Error, match=message):
            module(numbered(4), count)


def test_an_optional_input_may_be_left_out():
    graph = """(float[n] x, optional(float[n]) bias) => (float[n] y) {
        has = OptionalHasElement(bias)
        y = If(has) <then_branch = t () => (float[n] a) { v = OptionalGetElement(bias)  a = Add(x, v) },
                     else_branch = e () => (float[n] b) { b = Neg(x) }> }"""
    check(graph, {"x": numbered(3), "bias": numbered(3)}, {"x": numbered(3)}, {"x": numbered(2), "bias": None})
