"""`einfuse.Schedule`, as a user meets it."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import DOCS, assert_close, onnx_model

import einfuse

TEXT = """- einstein_v2("t[N, M] +=! x[N, K] * w[K, M]; u[N, M] = t[N, M] * 2.0; y[N, M] = u[N, M] + 1.0",
    input_dict={"x": "float32[rows:8, 20]", "w": "float32[20, 24]"})"""


def every_step():
    schedule = einfuse.Schedule(TEXT).compute_inline("u").cache_write("y", "late").compute_inline("late")
    schedule.rfactor("t", 2, 5, "part", 2, True).pack("part", 1, "panels", [2, 3, 1], 8)
    schedule.cache_read("x", ["part"], "rows").storage_align("rows", 0, 8, 1)
    schedule.split("y", "i0", ["max(rows // 4, 1)", 2]).split("y", "i1", 2, outer=True)
    schedule.reorder("y", ["i0o", "i1o", "i0io", "i0ii", "i1i"]).fuse("y", ["i0o", "i1o"])
    schedule.annotate("y", "i0o_i1o", "parallel").annotate("y", "i1i", "vectorize")
    schedule.follow_split("t", "i0", ("y", "i0"), 1).follow_fused_split("part", "i1", [("y", "i0"), ("y", "i0")], 1)
    schedule.compute_at("t", "y", "i0o_i1o").compute_at("part", "t", "i0o").compute_root("part")
    return schedule.pragma("part", "i0", "auto_unroll_max_step", 4).prefetch("part", "i1o", "panels", "i1 * 21 + 64")


def test_a_schedule_serves_every_size_and_survives_its_two_written_forms():
    schedule, scope = every_step(), {"einfuse": einfuse, "program": TEXT}
    exec(schedule.to_python(), scope)
    rebuilt = [scope["schedule"], einfuse.Schedule.from_record(TEXT, schedule.to_record() + "\r\n")]
    assert {(str(other), other.to_python()) for other in rebuilt} == {(str(schedule), schedule.to_python())}
    module, rng = einfuse.compile(rebuilt[1]), np.random.default_rng(0)
    for rows in (0, 1, 13):
        x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(rows, 20), (20, 24)])
        np.testing.assert_array_equal(module.run({"x": x, "w": w})["y"], x @ w * 2 + 1)


def test_storage_align_pads_the_buffer():
    def workspace(*alignment):
        schedule = einfuse.Schedule(TEXT, {"x": (32, 20)}).compute_inline("u")
        return einfuse.compile(schedule.storage_align("t", *alignment)).workspace_bytes

    assert (workspace(0, 8, 0), workspace(0, 32, 1)) == (32 * 24 * 4, 32 * 33 * 4)


def test_a_model_with_weights_odd_names_and_a_repeated_output():
    w = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    model = onnx_model(
        "(float[4,5] x) => (float[4,3] y, float[4,3] z, float[4,5] x) { y = MatMul(x, w) z = Identity(y) }", w=w
    )
    model.graph.node[0].name = "1st/'\n"
    schedule, x = einfuse.Schedule(model), np.ones((4, 5), np.float32)
    assert all(name.isidentifier() for name in schedule.loops)
    assert_close(einfuse.compile(schedule).run({"x": x}), {"y": x @ w, "z": x @ w, "x": x})


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_half_precision_sums_in_float32(name, dtype):
    schedule = einfuse.Schedule(onnx_model(f"({name}[4096] x) => ({name}[1] y) {{ y = ReduceSum(x) }}"))
    assert einfuse.compile(schedule)(np.ones(4096, dtype)).item() == 4096


@pytest.mark.parametrize(
    ("reason", "step"),
    [
        ("t has no loop 'k'; its loops are", lambda s: s.split("t", "k", 2)),
        ("2.5 is not valid as the factor of split", lambda s: s.split("t", "k0", 2.5)),
        ("not valid as the factor", lambda s: s.split("t", "k0", "__import__('os')")),
        ("can use rows, size0, but not n", lambda s: s.split("t", "k0", "n + 1")),
        ("not valid as the loops of fuse", lambda s: s.fuse("t", "i0")),
        ("use one of for, parallel", lambda s: s.annotate("t", "i0", "simd")),
        ("only the outermost loops", lambda s: s.annotate("y", "i1", "parallel")),
        ("outside the loop that computes it", lambda s: s.compute_at("t", "y", "i0")),
        ("only the threads of one block", lambda s: s.annotate("t", "k0", "blockIdx.x")),
        ("another loop of the stage", lambda s: s.annotate("t", "i1", "threadIdx.x")),
        ("a parallel loop for a CPU", lambda s: s.annotate("u", "i1", "vthread")),
        ("takes its shapes when it is made", lambda s: einfuse.compile(s, {"x": (8, 20)})),
        ("other stages or shapes", lambda s: s.from_record(TEXT, s.to_record(), {"x": (8, 20)})),
        ("not a line that", lambda s: s.from_record(TEXT, s.to_record()[:-1])),
        (
            "only Einstein expressions",
            lambda s: einfuse.Schedule(TEXT.replace("y[N, M] = u[N, M]", "u[0, M] +=. t[N, M]")),
        ),
    ],
)
def test_a_refusal_gives_the_reason_and_changes_nothing(reason, step):
    schedule = einfuse.Schedule(TEXT).annotate("t", "i0", "threadIdx.x").annotate("u", "i0", "parallel")
    before = schedule.to_python()
    with pytest.raises(einfuse.Error, match=reason):
        step(schedule)
    assert schedule.to_python() == before


def test_the_example_in_the_docs_prints_what_they_show():
    page = (DOCS / "schedules.md").read_text("utf-8")
    code, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    printed = []
    exec(code, {"print": lambda value: printed.append(f"{value}\n")})
    assert printed == [shown]
