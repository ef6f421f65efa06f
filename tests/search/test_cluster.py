"""Tuning on a real Ray cluster."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import einfuse

TEXT = '- einstein_v2("y[N, M] +=! x[N, K] * w[K, M]", input_dict={"x": "float32[12, 16]", "w": "float32[16, 24]"})'


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the extra `cluster`")
def test_the_search_outlives_a_node(tmp_path):
    model, records = tmp_path / "model.txt", tmp_path / "tuning.jsonl"
    model.write_text(TEXT)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("ray_nodes.py"), model, records], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "no node of the cluster" in done.stderr and done.stderr.count("was left out: its processor") == 2
    assert "nodes in each round: [2, 2, 1]" in done.stderr
    report = json.loads(done.stdout)
    assert report["trials"] >= 12 and not report["failures"]
    assert sum("was lost" in note for note in report["notes"]) == 1
    module, x, w = einfuse.compile(TEXT, threads=1, records=records), np.ones((12, 16), "f"), np.ones((16, 24), "f")
    assert module.records.hits == 1 and (module.run({"x": x, "w": w})["y"] == 16).all()


def test_ray_is_needed_only_for_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(einfuse.Error, match="the extra `cluster`"):
        einfuse.tune(TEXT, 1, tmp_path / "tuning.jsonl", cluster="auto")
