"""`precision=` and `tolerance=`: what each permits, how exact it is, and where it reaches."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import onnx_model
from support.gpu_model import modelled
from support.targets import compile_for, legalised
from typer.testing import CliRunner

import einfuse
from einfuse import ops
from einfuse._base.precision import Precision, error_between
from einfuse._cli.main import app
from einfuse._search import budget
from einfuse._target import cpu
from einfuse._target.host import lacking

RNG = np.random.default_rng(0)
AMX = (
    cpu.NAMED["sapphirerapids"] if not lacking(cpu.NAMED["sapphirerapids"]) else legalised(cpu.NAMED["sapphirerapids"])
)
X, W = RNG.standard_normal((96, 256), np.float32), RNG.standard_normal((256, 160), np.float32)
LARGE = RNG.standard_normal((2, 1024, 1024), np.float32) / 32
# The first product is a small part of its output, and the second is all of its own.
GEMV = onnx_model(
    """(float[1,1024] x) => (float[1,1024] y, float[1,1000] z) {
        p = MatMul(x, a) y = Add(p, large) z = MatMul(x, b) }""",
    a=LARGE[0],
    b=LARGE[1, :, :1000].copy(),
    large=np.float32(1000),
)


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(float)


def product_at(precision, x=X, w=W, target=AMX):
    run = compile_for(target, {"y": ops.input("x", x.shape) @ ops.constant(w)}, precision=precision)
    return run({"x": x})["y"], {unit for code in run.module._executable.program.codes for unit in code.units}


def test_highest_uses_no_unit_and_medium_rounds_only_the_operands():
    (exact, none), (medium, units) = product_at(Precision.HIGHEST), product_at(Precision.MEDIUM)
    assert not none and error_between([exact], [X.astype(float) @ W]) < 1e-6
    assert units == {"amx-bf16"} and error_between([medium], [rounded(X) @ rounded(W)]) < 1e-6


def test_high_keeps_sixteen_bits_and_every_infinity():
    x, w = X.copy(), W.copy()
    high, units = product_at(Precision.HIGH, x, w)
    assert units == {"amx-bf16"} and 1e-6 < error_between([high], [x.astype(float) @ w]) < 1e-5
    x[0, 0], x[1, 1], x[2, 2], x[3, 3] = np.inf, -np.inf, np.nan, np.finfo("f").max
    w[0, :4], w[1, 5], w[3] = [1, -1, 0, 1000.3], np.inf, 0.25
    with np.errstate(all="ignore"):
        expected = np.einsum("ik,kj->ij", x.astype(float), w.astype(float), optimize=False)
    np.testing.assert_allclose(product_at(Precision.HIGH, x, w)[0], expected, rtol=1e-4, atol=1e-3)


def test_without_a_unit_only_weights_that_limit_the_speed_are_narrowed():
    target = legalised(cpu.AVX2)
    row, rows = RNG.standard_normal((1, 1024), np.float32), RNG.standard_normal((100, 1024), np.float32)
    for x, precision, w in (
        (row, Precision.MEDIUM, rounded(LARGE[0])),
        (row, Precision.HIGH, LARGE[0]),
        (rows, Precision.MEDIUM, LARGE[0]),
    ):
        assert error_between([product_at(precision, x, LARGE[0], target)[0]], [x.astype(float) @ w]) < 2e-6


def test_medium_uses_a_gpus_tensor_cores():
    run = modelled(ops.input("x", [64, 64]) @ ops.constant(W[:64, :64].copy()), precision="medium")
    (y,) = run({"x": X[:64, :64]}).values()
    assert ("mma-bf16",) in [code.units for code in run.module._executable.program.codes]
    assert error_between([y], [rounded(X[:64, :64]) @ rounded(W[:64, :64])]) < 1e-6


@pytest.mark.parametrize("options", [{"precision": "low"}, {"precision": None}])
def test_an_unknown_precision_is_refused(options):
    with pytest.raises(einfuse.Error, match='"highest", "high" or "medium"'):
        einfuse.compile(GEMV, **options)


@pytest.mark.parametrize(
    "options", [{"tolerance": 0}, {"tolerance": 1e-3}, {"tolerance": 1e-3, "inputs": [{"x": X}], "precision": "high"}]
)
def test_a_tolerance_needs_inputs_and_no_precision(options, tmp_path):
    with pytest.raises(einfuse.Error, match="tolerance"):
        einfuse.tune(GEMV, records=tmp_path / "r.jsonl", **options)


def test_a_budget_narrows_what_it_can_afford_and_only_in_its_own_model(tmp_path, monkeypatch):
    def narrower_is_faster(builds, *arguments):
        """Times follow the bytes of the weights, so that no noise decides."""
        return [
            replace(
                x,
                totals=np.full_like(x.totals, built[1].size),
                instances=dict.fromkeys(x.instances, np.array([built[1].size])),
            )
            for x, built in zip(real_race(builds, *arguments), builds, strict=True)
        ]

    real_race, records, fresh = budget.race, tmp_path / "r.jsonl", {"x": RNG.standard_normal((1, 1024), np.float32)}
    monkeypatch.setattr(budget, "race", narrower_is_faster)
    monkeypatch.setattr("einfuse._search.tuner._FOR_PRECISIONS", 1e6)
    result = einfuse.tune(GEMV, 0.5, records, inputs={"x": RNG.standard_normal((1, 1024), np.float32)}, tolerance=1e-4)
    exact, tuned = (einfuse.compile(GEMV, records=x).run(fresh) for x in (None, records))
    errors = [error_between([tuned[name]], [exact[name]]) for name in "yz"]
    assert 1e-6 < errors[0] < 1e-4 and errors[1] < 2e-6 and 0 < result.error < 1e-4

    other = onnx.ModelProto.FromString(GEMV.SerializeToString())
    other.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(LARGE[1], "a"))
    assert error_between(*([einfuse.compile(other, records=x).run(fresh)["y"]] for x in (None, records))) < 5e-7


def test_the_command_line_reports_the_error_and_the_units(tmp_path):
    def report(*words):
        return json.loads(
            CliRunner().invoke(app, [*words, "--precision", "medium", "--json"], catch_exceptions=False).stdout
        )

    onnx.save(GEMV, path := tmp_path / "gemv.onnx")
    assert 1e-4 < report("bench", str(path), "--seconds", "0")["error"] < 1e-2
    onnx.save(onnx_model("(float[96,256] x) => (float[96,160] y) { y = MatMul(x, w) }", w=W), path)
    assert ["amx-bf16"] in [
        x["units"] for x in report("explain", str(path), "--target", "cpu:sapphirerapids")["kernels"]
    ]


def test_the_pytorch_back_end_follows_pytorchs_setting():
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(1024, 1024), torch.randn(1, 1024)
    compiled, errors = torch.compile(layer, backend="einfuse"), {}
    with torch.no_grad():
        exact = layer(x).numpy()
        try:
            for precision in ("medium", "high", "highest"):
                torch.set_float32_matmul_precision(precision)
                errors[precision] = error_between([compiled(x).numpy()], [exact])
        finally:
            torch.set_float32_matmul_precision("highest")
    assert errors["highest"] < 2e-6 and errors["high"] < 2e-5 and 1e-4 < errors["medium"] < 1e-2
