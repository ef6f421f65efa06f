"""Killed processes, rival processes and disks that refuse. `test_api.py` has the damaged entries."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from typer.testing import CliRunner

import einfuse
from einfuse._build import cache, kernels
from einfuse._cli.main import app
from einfuse._schedule.records import Record, append_records, read_records

TEXT = '- einstein_v2("y[N] = x[N] * %d.0", input_dict={"x": "float32[4]"})'
X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINFUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def check(factor):
    np.testing.assert_array_equal(einfuse.compile(TEXT % factor)(X), X * factor)


def python(script):
    return subprocess.Popen([sys.executable, "-c", f"import os, einfuse; TEXT = {TEXT!r}\n{script}"])


@contextmanager
def full_disk(room):
    """No file can grow beyond `room` bytes: as on a full disk, a write stores what fits and then fails."""
    resource = pytest.importorskip("resource", reason="POSIX only")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.posix
def test_a_compile_killed_as_it_writes_leaves_only_a_draft_which_is_later_removed(folder):
    script = """
import resource, signal, sys
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
einfuse.compile(TEXT % 2)"""
    assert python(script).wait() == -signal.SIGXFSZ
    (draft,) = folder.rglob("*draft")
    assert draft.stat().st_size == 500 and not cache.entries()
    check(2)
    assert draft.exists()  # for all that anyone knows, it is still being written
    os.utime(draft, (0, 0))
    check(3)
    assert sorted(folder.glob("*.*")) == sorted(cache.entries()) and not draft.exists() and len(cache.entries()) == 2


def test_processes_fill_evict_and_clear_one_cache_at_once():
    script = """
from einfuse._build import cache
cache.LARGEST_CACHE = 12_000
for step in range(60):
    assert einfuse.compile(TEXT % (2 + step % 7))([1, 2, 3, 4])[1] == 2 * (2 + step % 7)
    if step % 25 == 24:
        cache.clear()"""
    assert [process.wait() for process in [python(script) for _ in range(2)]] == [0, 0]
    assert 0 < sum(status.st_size for status in cache.entries().values()) <= 12_000
    for factor in range(2, 9):
        check(factor)


def test_an_entry_under_another_name_is_not_believed():
    check(2)
    (first,) = cache.entries()
    check(3)
    (second,) = cache.entries().keys() - {first}
    second.write_bytes(first.read_bytes())
    check(3)


def test_a_full_disk_costs_only_the_entry(folder):
    with full_disk(500):
        check(2)
    assert not list(folder.rglob("*.*"))


def test_a_read_only_cache_still_serves(folder, monkeypatch):
    """Permissions do not bind root, so the calls that write are made to fail."""
    check(2)
    before, open_file = cache.entries(), type(folder).open

    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    for name in ("mkdir", "touch", "unlink", "replace"):
        monkeypatch.setattr(type(folder), name, refuse)
    monkeypatch.setattr(type(folder), "open", lambda *a, **k: (refuse if "xb" in a else open_file)(*a, **k))
    check(3)
    monkeypatch.setattr("einfuse._build.pipeline.build", None)
    check(2)
    assert cache.entries().keys() == before.keys()


def test_a_full_disk_is_reported_and_loses_no_earlier_or_later_record(tmp_path):
    records = [Record("trial", f"key{number}", time=number) for number in range(3)]
    append_records(path := tmp_path / "tuning.jsonl", records[:1])
    with pytest.raises(einfuse.Error, match="cannot write the records"), full_disk(path.stat().st_size + 20):
        append_records(path, records[1:2])
    append_records(path, records[2:])
    assert read_records(path) == records[::2]


def test_the_entry_used_longest_ago_goes_first(monkeypatch):
    paths = []
    for age, factor in enumerate((2, 3)):
        check(factor)
        paths += cache.entries().keys() - set(paths)
        os.utime(paths[-1], (age, age))
    check(2)
    monkeypatch.setattr(cache, "LARGEST_CACHE", paths[0].stat().st_size * 5 // 2)
    check(5)
    assert [path.exists() for path in paths] == [True, False]


def test_info_counts_the_entries_and_clear_spares_other_files(folder):
    def command(*words):
        result = CliRunner().invoke(app, ["cache", *words])
        assert result.exit_code == 0
        return result.output

    assert "0 modules" in command("info") and "Removed 0 files" in command("clear")
    check(2)
    check(3)
    held = sum(path.stat().st_size for path in folder.rglob("*.*"))
    (folder / "kernel.module").write_text("the user's")
    report = json.loads(command("info", "--json"))
    assert (report["folder"], report["modules"], report["bytes"]) == (str(folder), 2, held)
    assert "Removed 4 files" in command("clear")
    assert list(folder.rglob("*.*")) == [folder / "kernel.module"]


def test_only_new_kernels_are_compiled(folder, monkeypatch):
    compiled, compile_kernel = [], kernels.compile_kernel
    monkeypatch.setattr(kernels, "compile_kernel", lambda *args: compiled.append(args) or compile_kernel(*args))

    def run(weight, rows="n", factor=2):
        x, y = einfuse.ops.input("x", [rows, 4]), einfuse.ops.input("y", [7])
        module = einfuse.compile(
            [x @ einfuse.ops.constant(np.full((4, 3), weight, "f") + np.eye(4, 3, dtype="f")), y * factor]
        )
        before, (product, scaled) = (
            len(compiled),
            module.run({"x": np.ones((5, 4), "f"), "y": np.ones(7, "f")}).values(),
        )
        assert (product == 4 * weight + 1).all() and (scaled == factor).all()
        return before

    assert [run(1), run(5), run(5, factor=3), run(1, rows=5)] == [2, 2, 3, 4]
    for entry in cache.entries(cache.KERNELS):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert run(2) == 6  # a new weight, or the module itself would come from the cache
