"""Records are found by structure, survive damage and other writers, and never make a compile fail or go wrong."""

import json
import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
from support.random_programs import RandomProgram
from support.random_schedules import kernels_of

import einfuse
from einfuse._schedule.keys import family_key, kernel_key
from einfuse._schedule.records import Record, append_records, read_records
from einfuse._target.host import host_target

TEXT = '- einstein_v2("y[N, M] +=! a[N, K] * b[K, M]", input_dict={"a": "float32[p:8, q:8]", "b": "float32[q:8, 9]"})'
STEPS = [["split", "s0", "i0", "max(size0 // 7, 1)"], ["split", "s0", "i1", 3], ["annotate", "s0", "i1i", "unroll"]]


def key_of(text, key=kernel_key):
    (kernel,) = kernels_of(text)
    return key(kernel)


def choice(steps=STEPS, **changes):
    return replace(Record("choice", key_of(TEXT), host_target().key, 1, steps, time=1), **changes)


def compiled(path, content, text=TEXT):
    path.write_bytes(content.encode())
    module, a, b = einfuse.compile(text, threads=1, records=path), np.ones((15, 4), "f"), np.ones((4, 9), "f")
    assert (module(a, b) == 4).all()
    return module


def is_tuned(module):
    return "unroll s0.i1i in 3" in module.kernels[0].schedule


def test_a_key_ignores_every_name_and_nothing_else():
    renamed = TEXT.replace("y[", "out[").replace("K", "J").replace("p:", "zeta:").replace("q:", "alpha:")
    others = [TEXT.replace("9]", "10]"), TEXT.replace("+=!", ">=!"), TEXT.replace("32", "64"), TEXT.replace("p:", "q:")]
    assert key_of(renamed) == key_of(TEXT) and len({key_of(text) for text in [TEXT, *others]}) == 5
    assert key_of(others[0], family_key) == key_of(TEXT, family_key) != key_of(others[1], family_key)


def test_keys_are_stable_since_users_keep_them():
    assert (key_of(TEXT), key_of(TEXT, family_key)) == ("42469fb895326120ce52067c", "dcec1ed9d21aaf7e047f0f02")


def test_kernels_that_share_a_key_have_the_same_stages():
    seen = {}
    for kernel in (kernel for seed in range(60) for kernel in kernels_of(RandomProgram(seed).program)):
        outline = [(stage.rank, stage.reducer, len(stage.reads), stage.size.value) for stage in kernel.stages]
        assert seen.setdefault(kernel_key(kernel), outline) == outline
    assert len(seen) > 60


@pytest.mark.parametrize(
    "layout",
    [
        "{new}\n",
        "\ufeff{old}\r\n\r\n{new}",
        "{new}\n{old}\n{torn}",
        "{old}\n{torn}{new}\n",
        "{old}\n\ufeff{spaced}\n",
        "{later}\n[1]\n{new}\n{mistyped}\n",
    ],
)
def test_the_latest_whole_record_is_used(tmp_path, layout):
    new, newer = choice(time=2).line, choice(None, time=3).line
    lines = {"new": new, "old": choice(None).line, "torn": newer[:-9], "later": newer.replace('record":1', 'record":2')}
    lines |= {
        "spaced": json.dumps(json.loads(new) | {"unknown": 1}, sort_keys=True),
        "mistyped": choice(7, time=9).line,
    }
    module = compiled(tmp_path / "r.jsonl", layout.format(**lines), TEXT.replace("p:", "rows:"))
    assert is_tuned(module) and module.records == (1, 0, ())


def test_the_cache_does_not_hide_a_changed_file(tmp_path):
    contents = [choice().line, choice(None).line, choice().line]
    assert [is_tuned(compiled(tmp_path / "r.jsonl", content)) for content in contents] == [True, False, True]


@pytest.mark.parametrize("changes", [{"threads": 2}, {"target": "x86_64/other/other"}, {"key": "0"}, {"kind": "trial"}])
def test_a_record_for_something_else_is_a_reported_miss(tmp_path, changes):
    with pytest.warns(UserWarning, match="0 of 1 distinct kernels have a record"):
        assert not is_tuned(compiled(tmp_path / "r.jsonl", choice(**changes).line))


@pytest.mark.parametrize(
    "step",
    [
        *(
            ["split", "s7", "i0", 2],
            ["split", "s0", "k0", 0],
            ["split", "s0", "k0", "1 +"],
            ["split", "s0", "k0", 2**70],
        ),
        *(["annotate", "s0", "k0", "parallel"], ["annotate", "s0", "i0o", "blockIdx.x"], ["tensorize", "s0"]),
        *(["split", "s0"], [], 3, None, ["reorder", "s0", [[]]], ["follow_split", "s0", "k0", ["s0"], 1]),
        *(
            ["pack", "s0", 1, "p", [2, 1], {}],
            ["prefetch", "s0", "k0", "p0", "k0 ** 2"],
            ["compute_at", "s0", "s0", "k0"],
        ),
    ],
)
def test_a_record_that_no_longer_applies_is_a_reported_miss(tmp_path, step):
    with pytest.warns(UserWarning, match="no longer applies"):
        module = compiled(tmp_path / "r.jsonl", choice([*STEPS, step]).line)
    assert not is_tuned(module) and module.records[:2] == (0, 1) and len(module.records.stale) == 1


def test_another_kind_of_file_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "log.json").write_text('{"i": [], "r": [], "v": "v0.6"}\n')
    for use in (einfuse.compile, einfuse.tune):
        with pytest.raises(einfuse.Error, match=r"not a file of einfuse's tuning records; Schedule\.from_ansor"):
            use(TEXT, records=path)
    assert path.read_text().count("\n") == 1


def write_many(path, name):
    for number in range(100):
        append_records(path, [Record("trial", name, value=number, detail="x" * 9000)])


def test_two_writers_after_a_torn_line_lose_nothing(tmp_path):
    (path := tmp_path / "r.jsonl").write_text(choice().line[:30])
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(write_many, [(path, "a"), (path, "b")])
    assert sorted((x.key, x.value) for x in read_records(path)) == [(name, n) for name in "ab" for n in range(100)]
    assert len(path.read_text().splitlines()) == 201
