"""The kernels and default schedules of a few programs, on fixed targets. `EINFUSE_UPDATE_GOLDEN=1` writes them anew.

A change here is not a fault, but it should be meant, and raced.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import TESTS, onnx_model

from einfuse._api.compile import settings_for
from einfuse._api.sources import open_source
from einfuse._backends.registry import backend_for
from einfuse._build.passes import rewrite
from einfuse._build.pipeline import fuse
from einfuse._schedule.steps import replay


def weights(*shape, dtype=np.float32):
    return (np.random.default_rng(0).standard_normal(shape) * 9).astype(dtype)


PROGRAMS = {
    "feed_forward": onnx_model(
        """(float[128,256] x) => (float[128,256] y) {
            a = MatMul(x, up) b = Relu(a) c = MatMul(b, down) d = Add(c, x) y = LayerNormalization(d, gain) }""",
        up=weights(256, 1024),
        down=weights(1024, 256),
        gain=weights(256),
    ),
    "convolutions": onnx_model(
        """(float[1,3,56,56] x) => (float[1,64,1,1] y) {
            a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, stem) b = Conv<pads=[1,1,1,1]>(a, full) r = Relu(b)
            c = Conv<pads=[1,1,1,1], group=64>(r, each) y = GlobalAveragePool(c) }""",
        stem=weights(64, 3, 3, 3),
        full=weights(64, 64, 3, 3),
        each=weights(64, 1, 3, 3),
    ),
    "attention": onnx_model(
        """(float[8,2048,64] q, float[8,64,2048] k, float[8,2048,64] v) => (float[8,2048,64] y) {
            s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    ),
    "bytes": onnx_model(
        "(uint8[96,256] x) => (int32[96,128] y) { y = MatMulInteger(x, w) }", w=weights(256, 128, dtype=np.int8)
    ),
    "symbolic_softmax": onnx_model("(float[m,n] x) => (float[m,n] y) { y = Softmax(x) }"),
}


def described(model, target):
    settings = settings_for(target, 2)
    instances = fuse(rewrite(open_source(model).load({}, {}), settings), settings)[1]
    lines = [f"# {target}: {len(instances)} kernel(s)"]
    for instance in instances:
        for variant in backend_for(settings.target).schedules(instance.kernel, settings.threads):
            nest = replay(instance.kernel, variant.steps, settings.target)
            for block in nest.blocks:
                loops = " ".join(f"{loop.kind}:{loop.name}/{loop.step}" for loop in block.visible)
                lines.append(
                    f"{block.name}{f' in {block.site.stage}.{block.site.loop}' if block.site else ''}: {loops}"
                )
            lines.append("")
    return "\n".join(lines)


@pytest.mark.parametrize("name", PROGRAMS)
def test_schedules_are_as_recorded(name):
    targets = ("cpu:znver3", "cpu:icelake-server", "cpu:neoverse-n1", "cuda:sm_90")
    text, path = "\n".join(described(PROGRAMS[name], x) for x in targets), TESTS / "backends" / "golden" / f"{name}.txt"
    if os.environ.get("EINFUSE_UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


def test_code_does_not_depend_on_the_hash_seed(tmp_path):
    paths = [tmp_path / f"{name}.onnx" for name in PROGRAMS]
    for path in paths:
        path.write_bytes(PROGRAMS[path.stem].SerializeToString())
    script = "import einfuse, sys; print(*(k.source for p in sys.argv[1:] for k in einfuse.compile(p).kernels))"
    sources = [
        subprocess.check_output(
            [sys.executable, "-c", script, *paths],
            env=os.environ | {"PYTHONHASHSEED": seed, "EINFUSE_CACHE": str(tmp_path / seed)},
        )
        for seed in "12"
    ]
    assert sources[0] == sources[1]
    assert b"define" in sources[0]
