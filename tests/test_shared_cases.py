"""The acceptance cases of ../shared, compiled."""

import json

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import SHARED, assert_close, guarded_runs, onnx_runtime, shared_module

import einfuse

if not SHARED.is_dir():
    pytest.skip("../shared is absent", allow_module_level=True)

CHECKER = shared_module("check_einstein.py")
EINSTEIN = {
    case["name"]: case for case in map(json.loads, (SHARED / "cases/einstein.jsonl").read_text("utf-8").splitlines())
}
FUSION, REPORTS = shared_module("cases/fusion.py").CASES, shared_module("cases/reports.py").CASES
EXPORTS = shared_module("cases/exports.py").CASES


def judge(name):
    """Over a million terms, ONNX Runtime's float32 sum is itself off by 2e-4 on AVX2."""
    model = FUSION[name].model
    if name != "softmax_long_row":
        return onnx_runtime(model)
    return lambda feeds: {"y": ReferenceEvaluator(model).run(None, feeds)[0]}


def test_no_case_is_missing():
    assert (len(EINSTEIN), len(FUSION)) == (98, 31)


@pytest.mark.parametrize("name", EINSTEIN)
def test_einstein_case(name):
    assert CHECKER.problems(EINSTEIN[name]) == []


@pytest.mark.parametrize("name", FUSION)
def test_one_compile_of_a_fusion_case_serves_every_size(name):
    case = FUSION[name]
    module, reference = einfuse.compile(case.model, threads=2), judge(name)
    for sizes in (*case.odd, case.bench):
        feeds = case.feeds(sizes)
        for actual in guarded_runs(module.run, feeds):
            assert_close(actual, reference(feeds), sizes)


@pytest.mark.parametrize("name", FUSION)
def test_a_pinned_fusion_case_is_right_in_few_kernels(name):
    case = FUSION[name]
    feeds = case.feeds(case.bench)
    module = einfuse.compile(case.model, {key: feed.shape for key, feed in feeds.items()}, threads=2)
    assert_close(module.run(feeds), judge(name)(feeds))
    assert len(module.kernels) <= case.kernels


@pytest.mark.parametrize("name", REPORTS)
def test_reported_fault(name):
    model, feeds = REPORTS[name].build()
    actual, expected = einfuse.compile(model).run(feeds), onnx_runtime(model)(feeds)
    assert list(actual) == list(expected)
    for key, wanted in expected.items():
        np.testing.assert_allclose(actual[key], wanted, rtol=1e-4, atol=1e-5, strict=True)
        np.testing.assert_array_equal(np.signbit(actual[key][wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_model(name):
    model, feeds = EXPORTS[name].build()
    expected, session = onnx_runtime(model)(feeds), einfuse.InferenceSession(model.SerializeToString())
    assert_close(einfuse.compile(model).run(feeds), expected)
    assert_close(dict(zip(expected, session.run(None, feeds), strict=True)), expected)


def test_nasnet():
    stored = np.load(SHARED / "cases/nasnet_cifar.npz")
    module = einfuse.compile(SHARED / "cases/nasnet_cifar.onnx", {"image:0": stored["image"].shape})
    assert_close({"logits": module(stored["image"])}, {"logits": stored["logits"]})
