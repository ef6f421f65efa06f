"""Ansor's logs replay: those for a CPU to the right values, those for a GPU to legal loop nests."""

import json

import numpy as np
import pytest
from support import assert_close
from support.ansor_logs import (
    CPU,
    GPU,
    line_of,
    lines_of,
    matmul,
    needs_logs,
    pool,
)

import einfuse


def record(*steps):
    return json.dumps({"i": [["[]", "llvm"], [[], steps]], "r": [[1.0], 0, 1.0, 0], "v": "v0.6"})


def assert_computes(schedule, shapes, expected):
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    (actual,) = einfuse.compile(schedule).run(feeds).values()
    assert_close({"out": actual}, {"out": expected(**feeds)})


def assert_round_trips(schedule, program):
    scope = {"einfuse": einfuse, "program": program}
    exec(schedule.to_python(), scope)
    assert [x.nest.text({}) for x in scope["schedule"]._parts] == [x.nest.text({}) for x in schedule._parts]
    assert einfuse.Schedule.from_record(program, schedule.to_record()).to_python() == schedule.to_python()


@needs_logs
@lines_of(CPU)
def test_a_record_for_a_cpu_computes_the_right_values(log, place):
    program, shapes, expected = CPU[log][place]
    schedule = einfuse.Schedule.from_ansor(program, line_of(log, place))
    assert "parallel" in str(schedule)
    assert_computes(schedule, shapes, expected)


@needs_logs
@lines_of(GPU)
def test_a_record_for_a_gpu_replays_and_is_refused_on_a_cpu(log, place):
    program, _, _ = GPU[log][place]
    schedule = einfuse.Schedule.from_ansor(program, line_of(log, place))
    assert "blockIdx.x" in str(schedule) and "threadIdx.x" in str(schedule)
    assert_round_trips(schedule, program)
    with pytest.raises(einfuse.Error, match=r"is bound to .*which a CPU does not have"):
        einfuse.compile(schedule)


def test_the_loops_are_those_that_ansor_would_run():
    program, shapes, expected = matmul(48, 20, 64, add=True)
    line = record(
        *(["SP", 2, 0, 48, [2, 4], 1], ["SP", 2, 3, 0, [2, 8], 1], ["SP", 2, 6, 20, [5], 1]),
        *(["RE", 2, [0, 3, 6, 1, 4, 7, 2, 5]], ["FSP", 4, 0, 0, 1], ["FSP", 4, 2, 1, 1], ["RE", 4, [0, 2, 1, 3]]),
        *(["CA", 2, 4, 1], ["CHR", 1, "local", [2]], ["CA", 2, 3, 2], ["SA", 2, 0, 32, 3], ["FU", 5, [0, 1]]),
        *(["AN", 5, 0, 3], ["AN", 3, 7, 2], ["PR", 3, 0, "auto_unroll_max_step$4"]),
    )
    schedule = einfuse.Schedule.from_ansor(program, line)
    assert [text.strip() for text in str(schedule).splitlines()] == [
        *("parallel out.i0o_i1o in 24", "for matmul.i0o in 1", "for matmul.i1o in 1", "for matmul.k0o in 4"),
        *("for b_local.i0 in 5", "for b_local.i1 in 16", "b_local = ..."),
        *("for matmul.i0io in 2", "for matmul.i1io in 2", "for matmul.k0i in 5", "for matmul.i0ii in 4"),
        *("vectorize matmul.i1ii in 8", "matmul += ...", "for out.i0i in 8", "for out.i1i in 16", "out = ..."),
    ]
    assert "unroll matmul.i0ii" in einfuse.compile(schedule).kernels[0].schedule
    assert_computes(schedule, shapes, expected)
    assert_round_trips(schedule, program)


@pytest.mark.parametrize(
    "steps",
    [
        [["FU", 1, [4, 5]], ["SP", 1, 4, 49, [5], 1], ["RF", 1, 4, 4], ["CA", 2, 3, 3]],
        [["FU", 1, [4, 5]], ["SP", 1, 4, 49, [7], 1], ["RF", 1, 5, 4], ["RE", 1, [0, 1, 2, 3, 5, 4]], ["AN", 1, 5, 2]],
        [["SP", 1, 3, 300, [7, 4], 0], ["SA", 1, 2, 64, 1], ["FU", 2, [0, 1, 2, 3]], ["AN", 2, 0, 2]],
        [["SP", 2, 3, 300, [9], 1], ["CA", 1, 2, 3], ["FU", 1, [2, 3]], ["RE", 1, [0, 1, 3, 4, 2]], ["AN", 1, 4, 2]],
        [["CHW", 1, "local"], ["CA", 1, 2, 3], ["CR", 1], ["CI", 2], ["FU", 3, [1]]],
    ],
)
def test_steps_that_the_real_logs_lack(steps):
    program, shapes, expected = pool(300)
    assert_computes(einfuse.Schedule.from_ansor(program, "\ufeff" + record(*steps) + "\r\n"), shapes, expected)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("", "one line of JSON"),
        ('{"r": []}', "not an Ansor record"),
        (record(["SP", 9, 0, 8, [2], 1]), "step 0 .* there is no stage 9"),
        (record(["CI", 2], ["CR", 0]), "step 0 .* cannot be inlined"),
        (record(["CR", 2], ["AN", 2, -1, 3]), "step 1 .* none has the number -1"),
        (record(["AN", 2, 0, 11]), "cannot be replayed"),
        (record(["SP", 2, 0, 8, [None], 1]), "malformed"),
        (record(["FSP", 2, 0, 0, 1]), "not an earlier split"),
        (record(["PR", 2, 0, "debug_skip_region"]), "the only pragma"),
        (record(["RF", 2, 2, 0]), "must follow the split"),
    ],
)
def test_a_bad_record_is_refused_with_the_place(line, reason):
    with pytest.raises(einfuse.Error, match=reason):
        einfuse.Schedule.from_ansor(matmul(8, 8, 8)[0], line)
