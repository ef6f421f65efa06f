"""The search proposes only right schedules, outlives bad ones, and keeps only what it has checked."""

import contextlib
import itertools
import math
import os
import random
import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import EFFORT, assert_close, assert_same, compile_scheduled, onnx_model, onnx_runtime
from support.random_programs import RandomProgram
from support.random_schedules import kernels_of

import einfuse
from einfuse._api.compile import compile_module, settings_for
from einfuse._api.sources import open_source
from einfuse._api.tune import tune_watched
from einfuse._build.tuning import Tuning
from einfuse._expr import build
from einfuse._expr.index import Axis, as_index
from einfuse._schedule.keys import sizes_in
from einfuse._schedule.records import read_records
from einfuse._search import decisions, machine, reference, tuner
from einfuse._search.cost_model import CostModel
from einfuse._search.evolution import Evolution
from einfuse._search.task import Status, Task, is_tunable
from einfuse._target.host import host_target
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Stage

MATMUL = '- einstein_v2("y[N, M] +=! a[N, K] * b[K, M]", input_dict={"a": "float32[n:8, 40]", "b": "float32[40, 48]"})'
PINNED = {"a": (30, 40)}


def task_of(kernel):
    return Task(kernel, host_target(), 2, (dict.fromkeys(sizes_in(kernel), 11),))


@pytest.fixture(scope="module")
def local():
    with contextlib.closing(machine.LocalMachine()) as started:
        yield started


@pytest.fixture
def slow_default(monkeypatch):
    """Plain loops in place of the analytic schedule, in workers too, so that there is surely something to find."""
    monkeypatch.setattr("einfuse._search.builds.compile_kernel", plainly_by_default)
    monkeypatch.setattr("einfuse._search.trials.prepare", prepare_plainly)


def plainly_by_default(kernel, target, threads, steps=None):
    from einfuse._build.kernels import compile_kernel

    return compile_kernel(kernel, target, threads, steps or ())


def prepare_plainly(task):
    from einfuse._search import trials

    trials.compile_kernel = plainly_by_default
    return trials.prepare(task)


def test_sketches_and_their_mutants_compute_what_the_interpreter_does():
    used = Counter()
    for seed in range(30 * EFFORT):
        case, rng = RandomProgram(seed), random.Random(seed)

        def schedule(kernel, rng=rng):
            if not is_tunable(kernel):
                return []
            evolution = Evolution(task_of(kernel), CostModel(), rng, analytic=rng.random() < 0.3)
            chosen = []
            for generation in range(3):
                for candidate in evolution.propose(2):
                    evolution.observe(candidate, 0.5 / (1 + generation), learn=False)
                    chosen = candidate.steps
            used.update(type(step).__name__ for step in chosen)
            return chosen

        run = compile_scheduled(case.program, schedule, rewrite=seed % 2)
        for feeds in case.trials():
            assert_same(run(feeds), interpret(case.program, feeds), f"seed {seed}")
    assert {"Split", "Reorder", "Annotate", "ComputeAt", "Inline"} <= set(used)


@pytest.mark.parametrize(
    ("text", "shapes", "rules"),
    [
        (MATMUL, PINNED, {"CacheWrite", "ComputeAt", "Pack"}),
        ('- einstein_v2("y[] +=! x[K]", input_dict={"x": "float32[5003]"})', None, {"Rfactor"}),
    ],
)
def test_sketch_rules_follow_from_the_program_and_give_right_results(local, text, shapes, rules):
    task = task_of(*kernels_of(text, shapes))
    sample = Evolution(task, CostModel(), random.Random(0), analytic=False).sample(12)
    assert rules <= {type(step).__name__ for candidate in sample for step in candidate.steps}
    assert {outcome.status for outcome in local.try_all(task, [x.steps for x in sample])} == {Status.OK}


def test_the_cost_model_learns_what_its_estimate_gets_wrong_on_other_kernels():
    rng, model = np.random.default_rng(0), CostModel()
    rows = rng.uniform(0, 1, (400, 8))
    times = 2 ** (2 * rows[:, 3] - rows[:, 0])
    for place in range(300):
        model.add(f"kernel {place % 5}", rows[place], math.inf if place < 5 else times[place] * (1 + place % 5))
    pairs = itertools.combinations(zip(model.scores(rows[300:]), times[300:], strict=True), 2)
    assert np.mean([(a > b) == (s < t) for (a, s), (b, t) in pairs]) > 0.85


def test_the_shipped_ranker_fits_the_features_and_puts_the_default_before_most_sketches():
    """If this fails after a change to the features, run `tools/train_ranker.py`."""
    (kernel,) = kernels_of(MATMUL, {"a": (500, 40)})
    evolution = Evolution(task_of(kernel), model := CostModel(pretrained=True), random.Random(0))
    candidates = [evolution.measured[0][1], evolution.space.candidate([]), *evolution.sample(20)]
    default, plain, *others = model.scores([x.features for x in candidates])
    assert plain < np.median(others) < default


def test_each_layout_that_a_search_may_choose_gives_the_same_results():
    x, w = (np.random.default_rng(0).integers(-3, 4, shape).astype("f") for shape in [(2, 5, 37), (24, 5, 3)])
    text = "y[N, F, I] +=! x[N, C, I * 2 + R] * w[F, C, R] where I in 18"
    program = einfuse.ops.einstein(text, x=einfuse.ops.input("x", x.shape), w=w)
    settings, asked = settings_for("cpu", 2), []
    compile_module(open_source(program).load({}, {}), None, replace(settings, tuning=Tuning({}, {}, asked)))
    (question,) = [question for question in asked if question.topic == "layout"]
    modules = [
        compile_module(program, None, replace(settings, tuning=Tuning({}, {question.key: n}))) for n in question.options
    ]
    assert len({tuple(kernel.schedule for kernel in module.kernels) for module in modules}) == len(modules) > 1
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, 2)[:, :, ::2]
    assert all((module(x) == np.einsum("ncir,fcr->nfi", windows, w)).all() for module in modules)


@dataclass(frozen=True)
class Sabotage:
    """A step that goes wrong, in the worker that builds it or in the code that results."""

    how: str

    def apply(self, nest):
        (block,) = nest.blocks
        stage = block.stage
        match self.how:
            case "hang":
                time.sleep(600)
            case "crash":
                os._exit(1)
            case "raise":
                raise KeyError("lost")
            case "wrong":
                return nest.replacing(stage.name, replace(block, stage=stage.with_body(build.apply("neg", stage.body))))
            case "spin":
                forever = (*stage.reduce_axes, Axis("k9", as_index(1 << 40)))
                return nest.replacing(
                    stage.name, block.of(Stage("s0", stage.axes, stage.body, forever, stage.reducer), block.store)
                )
        wild = replace(block.store, address=block.store.address + (1 << 44))
        return nest.replacing(stage.name, replace(block, store=wild))


def prepare_for_sabotage(task):
    """To call this, a worker imports this file. It would otherwise do so within the time that a build is allowed."""
    from einfuse._search import trials

    return trials.prepare(task)


def test_each_failure_is_classified_and_costs_no_other_trial(local, monkeypatch):
    monkeypatch.setattr("einfuse._search.trials.prepare", prepare_for_sabotage)
    faults = {"crash": Status.CRASH, "hang": Status.BUILD_TIMEOUT, "raise": Status.BUILD_ERROR}
    faults |= {"wrong": Status.WRONG, "spin": Status.RUN_TIMEOUT, "stray": Status.CRASH}
    outcomes = local.try_all(task_of(*kernels_of(MATMUL, PINNED)), [(), *((Sabotage(how),) for how in faults), None])
    assert [outcome.status for outcome in outcomes] == [Status.OK, *faults.values(), Status.OK]
    assert outcomes[3].detail == "KeyError: 'lost'" and 0 < outcomes[-1].ratio < math.inf


@pytest.mark.parametrize("place", [0, -1])
def test_the_reference_sees_an_error_at_either_end_of_a_large_kernel(monkeypatch, place):
    monkeypatch.setattr(reference, "_MOST_POINTS", 2000)
    (kernel,) = kernels_of(MATMUL.replace('M]",', 'M]; z[N, M] = y[N, M] + 1.0",'))
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(33, 40), (40, 48)])
    arrays, sizes = {"p0": a.ravel(), "p1": b.ravel(), "p2": (a @ b + 1).ravel()}, dict.fromkeys(sizes_in(kernel), 33)
    assert reference.matches_reference(kernel, arrays, sizes)
    arrays["p2"][place] += 0.01
    assert not reference.matches_reference(kernel, arrays, sizes)


def test_an_interrupted_search_of_symbolic_sizes_keeps_its_winner_and_resumes(tmp_path, slow_default):
    path, seen = tmp_path / "tuning.jsonl", []

    def interrupt(activity, trials, speedup):
        if trials and not seen:
            seen.append(trials)
            raise KeyboardInterrupt

    first = tune_watched(MATMUL, 1e4, path, None, "cpu", 1, None, None, interrupt)
    assert first.interrupted and first.tuned_kernels == 1 and first.tuned_seconds < first.default_seconds
    second = einfuse.tune(MATMUL, 0.01, path, threads=1)
    trials = [str(record.steps) for record in read_records(path) if record.kind == "trial"]
    assert second.kernels[0].trials == first.trials + second.trials == len(set(trials)) and second.tuned_kernels == 1
    module, b = einfuse.compile(MATMUL, threads=1, records=path), np.ones((40, 48), np.float32)
    assert module.records == (1, 0, ()) and module.kernels[0].schedule != einfuse.compile(MATMUL).kernels[0].schedule
    for rows in (0, 1, 77):
        np.testing.assert_array_equal(module(np.ones((rows, 40), np.float32), b), np.full((rows, 48), 40))

    winner = min((x for x in read_records(path) if x.seconds), key=lambda x: x.seconds / x.default_seconds)
    known = len(read_records(path))
    einfuse.tune(MATMUL.replace("48", "56"), 0.01, path, threads=1)
    assert read_records(path)[known].steps == winner.steps, "a kernel starts from the best of its family"


def test_a_round_in_which_all_fail_is_recorded_and_keeps_nothing(tmp_path, monkeypatch):
    try_all = machine.LocalMachine.try_all
    monkeypatch.setattr(tuner, "_FEWEST_ROUNDS", 2)
    monkeypatch.setattr(
        machine.LocalMachine, "try_all", lambda self, task, all: try_all(self, task, [(Sabotage("wrong"),)] * len(all))
    )
    result = einfuse.tune(MATMUL, 0.01, tmp_path / "r.jsonl", PINNED)
    assert result.failures == {"wrong answer": result.trials} and result.trials > 6 and not result.tuned_kernels
    assert result.tuned_seconds == result.default_seconds


def test_decisions_about_the_graph_are_tried_recorded_and_replayed(tmp_path, monkeypatch):
    rng, path, tried = np.random.default_rng(0), tmp_path / "r.jsonl", []
    text = "(float[1,8,12,12] x) => (float[1,8,12,12] y) { c = Conv<pads=[1,1,1,1]>(x, w) y = Softmax<axis=1>(c) }"
    model, feeds = (
        onnx_model(text, w=rng.standard_normal((8, 8, 3, 3), "f")),
        {"x": rng.standard_normal((1, 8, 12, 12), "f")},
    )

    def all_gain(changes, default, other):
        tried.append(other.is_right)
        return changes

    monkeypatch.setattr(decisions, "gainful", all_gain)
    monkeypatch.setattr(tuner, "_FOR_DECISIONS", 1e9)
    monkeypatch.setattr(tuner.Times, "ratio_to", lambda *_: 0.5)
    result = einfuse.tune(model, 0.01, path, inputs=feeds)
    assert len(tried) >= 3 and all(tried) and result.changed_decisions
    module = einfuse.compile(model, records=path)
    assert not module.records.misses and len(module.kernels) != len(einfuse.compile(model).kernels)
    assert_close(module.run(feeds), onnx_runtime(model)(feeds))


def test_a_model_with_a_loop_is_tuned_piece_by_piece(tmp_path):
    model = onnx_model(
        """(float[6,16] x) => (float[6,16] y) <int64 n = {3}, bool go = {1}> { y = Loop(n, go, x) <body =
        g (int64 i, bool c, float[6,16] h) => (bool d, float[6,16] out) { d = Identity(c) out = MatMul(h, w) }> }""",
        w=np.eye(16, dtype=np.float32) * 2,
    )
    assert einfuse.tune(model, 0.01, tmp_path / "r.jsonl").trials > 0
    module = einfuse.compile(model, records=tmp_path / "r.jsonl")
    assert module.records.hits and (module(np.ones((6, 16), np.float32)) == 8).all()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *(({"seconds": seconds}, "a positive number") for seconds in (0, "9", math.nan, math.inf)),
        ({"records": None}, "the path of a file"),
        ({"records": "missing/r.jsonl"}, "cannot write the records"),
        ({"target": "cpu:apple-m1"}, "cannot time kernels"),
        ({"threads": 1024}, "cores for 1024 threads"),
        ({"inputs": {"a": np.ones((2, 40), "f")}}, "the inputs lack 'b'"),
    ],
)
def test_refusal(tmp_path, monkeypatch, options, reason):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(einfuse.Error, match=reason):
        einfuse.tune(MATMUL, **options)
    assert not list(tmp_path.iterdir())
