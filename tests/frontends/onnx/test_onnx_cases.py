"""The importer on the fusion and fault cases of ../shared, through the interpreter."""

import numpy as np
import onnxruntime
import pytest
from support import SHARED, shared_module

from einfuse._frontends.onnx import load
from einfuse._tensor.interpreter import interpret

FOLDER = SHARED / "cases"
if not FOLDER.is_dir():
    pytest.skip("../shared is absent", allow_module_level=True)


def cases_in(name):
    return shared_module(f"cases/{name}.py").CASES


FUSION, REPORTS = cases_in("fusion"), cases_in("reports")


def check(model, program, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for actual, expected in zip(interpret(program, feeds).values(), results, strict=True):
        rtol = 2e-3 if expected.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", FUSION)
def test_fusion_case(name):
    case = FUSION[name]
    symbolic = load(case.model)
    for feeds in map(case.feeds, case.odd):
        check(case.model, symbolic, feeds)
        check(case.model, load(case.model, {key: feed.shape for key, feed in feeds.items()}), feeds)


@pytest.mark.parametrize("name", REPORTS)
def test_reported_fault(name):
    model, feeds = REPORTS[name].build()
    check(model, load(model), feeds)
