"""ONNX's own backend node tests. Each passes, or is refused as unsupported and listed as such.

All run in the interpreter, and a fixed quarter of them compiled; `EINFUSE_TEST_EFFORT=4` compiles them all.
"""

import re
import warnings
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests
from support import EFFORT

import einfuse
from einfuse._base.errors import UnsupportedError
from einfuse._frontends.boundary import Boundary
from einfuse._frontends.onnx import NeedsValues, load
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.verify import Level, Verifier

# Take a name off this list when its case starts to pass; never add one, except for a new release of onnx.
REFUSED = set(Path(__file__).with_name("test_onnx_nodes_refused.txt").read_text().split())

# These ask for more digits than their own arithmetic has, so they get a few roundings of their largest value, or of 1.
ROUNDED = re.compile(r"fp16|small_log_probability.*expanded|dft_inverse")

# The standard leaves a cast that is out of range undefined, and the reference's changes with the release of ml_dtypes.
UNDEFINED_OUTSIDE = re.compile(r"FLOAT(16)?_to_U?INT[24]")

# The reference counts what overhangs the padding in the average. The specification, ONNX Runtime and PyTorch do not.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}


def compiled(model, feeds):
    """The model's outputs, in order."""
    return list(einfuse.compile(model).run(feeds).values())


def interpreted(model, feeds):
    texts = {}
    try:
        program = load(model)
        feeds = Boundary(x.name for x in program.inputs).encode(feeds, texts)
    except NeedsValues as error:
        feeds = Boundary(name for name, *_ in error.inputs).encode(feeds, texts)
        program = load(model, values={name: feeds[name] for name in error.names})
    assert not Verifier(program).fault_in(program, Level.WRITTEN)
    results = interpret(program, feeds)
    return list(Boundary(results).decode(results, texts).values())


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(as_array, value))
    return np.asarray(value) if isinstance(value, np.generic) else value


def compare(case, actual, expected):
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        for pair in zip(actual or (), expected or (), strict=True):
            compare(case, *pair)
        return
    expected = expected.astype(object) if expected.dtype.kind == "U" else expected
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if case.name.startswith("test_bernoulli"):  # random, so test_onnx_random.py judges its distribution
        assert np.isin(actual, [0, 1]).all()
    elif expected.dtype.name == "bfloat16":  # as in ONNX's own runner
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2**-6, atol=case.atol)
    elif expected.dtype.name.startswith(("float8", "float4")):
        np.testing.assert_array_equal(actual.astype(float), expected.astype(float))
    elif expected.dtype.kind == "f":
        atol = case.atol
        if ROUNDED.search(case.name) or case.name in DISPUTED:
            atol += 2 * np.finfo(expected.dtype).eps * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def check(case, execute):
    for inputs, outputs in case.data_sets:
        feeds = {info.name: as_array(value) for info, value in zip(case.model.graph.input, inputs, strict=False)}
        if case.name in DISPUTED:
            outputs = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds)
        for actual, expected in zip(execute(case.model, feeds), map(as_array, outputs), strict=True):
            if UNDEFINED_OUTSIDE.search(case.name):
                limits, x = ml_dtypes.iinfo(expected.dtype), as_array(inputs[0])
                actual, expected = (y[(limits.min <= x) & (x <= limits.max)] for y in (actual, expected))
            compare(case, actual, expected)


@pytest.mark.parametrize(
    ("name", "execute"),
    [(name, interpreted) for name in sorted(CASES)]
    + [(name, compiled) for name in sorted(CASES) if zlib.crc32(name.encode()) % 4 < EFFORT],
)
def test_node(name, execute):
    if name in REFUSED:
        with pytest.raises(UnsupportedError):
            check(CASES[name], execute)
    else:
        check(CASES[name], execute)
