"""Modules for several targets. `test_export.py` runs them on emulated processors."""

import pickle

import numpy as np
import pytest
from support import TARGETS, assert_close, assert_same, onnx_model
from support.random_models import RandomModel

import einfuse
from einfuse._api import load
from einfuse._host import fleet
from einfuse._host.saved.file import read_module
from einfuse._target.host import lacking
from einfuse._target.resolve import resolve_target

RNG = np.random.default_rng(0)
FLEET = ["cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:sapphirerapids", "cpu:neoverse-n1"]
MODELS = {
    "float32": onnx_model(
        "(float[9,256] x) => (float[9,300] y) { t = Gemm<transB=1>(x, w) y = MatMul(t, v) }",
        w=RNG.standard_normal((200, 256), np.float32),
        v=RNG.standard_normal((200, 300), np.float32),
    ),
    "int8": onnx_model(
        "(uint8[9,1024] x) => (int32[9,1000] y) { y = MatMulInteger(x, w) }",
        w=RNG.integers(-128, 128, (1024, 1000), np.int8),
    ),
    "convolution": onnx_model(
        "(float[1,96,28,28] x) => (float[1,96,28,28] y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        w=RNG.standard_normal((96, 96, 3, 3), np.float32),
    ),
}


def each_that_runs_here(path, monkeypatch):
    """The name of a target, and the module as a host loads it that has no more than that one."""
    for name in FLEET:
        if not lacking(only := resolve_target(name)):
            monkeypatch.setattr(fleet, "lacking", lambda x, only=only: set(x.features) - set(only.features))
            yield name, einfuse.load(path, 2)
            monkeypatch.undo()


@pytest.mark.parametrize("name", MODELS)
def test_each_target_gets_the_code_and_weights_of_a_module_of_its_own(name, tmp_path, monkeypatch):
    einfuse.compile(MODELS[name], target=FLEET, threads=2).save(path := tmp_path / "fleet.efm")
    for target, module in each_that_runs_here(path, monkeypatch):
        alone = einfuse.compile(MODELS[name], target=target, threads=2)
        assert [x.binary for x in module.kernels] == [x.binary for x in alone.kernels]
        if name == "convolution":  # Winograd's transform may round in another way
            feeds = {"x": RNG.standard_normal((1, 96, 28, 28), np.float32)}
            assert_close(module.run(feeds), alone.run(feeds))
        else:
            np.testing.assert_array_equal(module._compiled().weights, alone._compiled().weights)
        assert read_module(path)[1].size < 1.3 * alone._compiled().weights.size


def test_a_random_network_from_the_cache_and_pickled():
    case, targets = RandomModel(3), [TARGETS[-1], "cpu:cortex-a72"]
    expected = einfuse.compile(case.model, target=TARGETS[-1], threads=2).run(feeds := case.feeds())
    first, cached = (einfuse.compile(case.model, target=targets, threads=2) for _ in range(2))
    for module in (first, cached, pickle.loads(pickle.dumps(cached))):
        assert_same(module.run(feeds), expected)


def test_a_loaded_module_is_saved_and_pickled_with_all_its_targets_and_its_threads(tmp_path):
    targets, first, second = [TARGETS[-1], "cpu:cortex-a72"], tmp_path / "first.efm", tmp_path / "second.efm"
    einfuse.compile(onnx_model("(float[4] x) => (float[4] y) { y = Neg(x) }"), target=targets, threads=512).save(first)
    pickle.loads(pickle.dumps(einfuse.load(first))).save(second)
    assert second.read_bytes() == first.read_bytes()
    einfuse.load(first, threads=1).save(second)
    assert [(x.threads, x.takes_all_cores) for x in read_module(second)[0]] == [(1, False)] * 2


def test_a_module_takes_the_cores_of_the_host_that_loads_it_unless_it_was_given_a_number(tmp_path, monkeypatch):
    for threads in (None, 3):
        einfuse.compile(MODELS["float32"], threads=threads).save(tmp_path / str(threads))
    monkeypatch.setattr(load, "default_threads", lambda: 7)
    monkeypatch.setattr(load, "usable_cores", lambda: 14)
    modules = [einfuse.load(tmp_path / "None"), einfuse.load(tmp_path / "3"), einfuse.load(tmp_path / "3", threads=5)]
    assert [module._compiled().program.threads for module in modules] == [7, 3, 5]
    x = RNG.standard_normal((9, 256), np.float32)
    np.testing.assert_array_equal(modules[1](x), modules[2](x))


@pytest.mark.parametrize("targets", [[], ["cpu", "opencl"]])
def test_a_list_must_name_processors(targets):
    with pytest.raises(einfuse.Error, match="one or more processors"):
        einfuse.compile(MODELS["float32"], target=targets)


def test_a_fleet_has_tasks_for_larger_hosts_and_runs_on_the_threads_of_this_one(monkeypatch):
    monkeypatch.setattr("einfuse._api.compile.default_threads", lambda: 2)
    w, x = RNG.standard_normal((4096, 384), np.float32), RNG.standard_normal((128, 4096), np.float32)
    model = onnx_model("(float[128,4096] x) => (float[128,384] y) { y = MatMul(x, w) }", w=w)
    module = einfuse.compile(model, target=["cpu", "cpu:neoverse-n1"])
    assert module._compiled().program.threads == 2
    assert min(work.tasks for work in module._compiled().sized([x.shape]).works) > 4
    np.testing.assert_allclose(module(x), x.astype(float) @ w, atol=5e-4)
