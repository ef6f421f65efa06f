"""What each system says of its cores, read from stand-ins, and the default number of threads that follows."""

import pytest

from einfuse._target.host import worthwhile_cores
from einfuse._target.systems import linux, macos

PAIRS = {f"system/cpu/cpu{k}/topology/thread_siblings_list": f"{k - k % 2}-{k | 1}" for k in range(16)}


def capacities(*each):
    return {f"system/cpu/cpu{number}/cpu_capacity": str(capacity) for number, capacity in enumerate(each)}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(6), 6),
        (PAIRS, range(16), 8),
        (PAIRS, [0, 1, 2, 4], 3),
        (PAIRS | {"cpu_atom/cpus": "16-31"}, range(32), 24),
        (PAIRS | {"cpu_atom/cpus": "16-17"}, range(18), 8),
        (capacities(*[400] * 4, *[1024] * 4), range(8), 8),
        (capacities(*[200] * 4, *[900] * 3, 1024), range(8), 4),
        (capacities(*[200] * 4, *[900] * 3, 1024), range(4), 4),
    ],
    ids=["unknown", "pairs", "mask", "many efficient", "few efficient", "little", "very little", "only little"],
)
def test_linux(files, allowed, threads, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert worthwhile_cores(linux.core_speeds(tmp_path, set(allowed))) == threads


def test_a_mac_with_eight_performance_cores_and_two_efficient_ones(monkeypatch):
    values = {"physicalcpu": 10, "nperflevels": 2, "perflevel0.physicalcpu": 8, "perflevel1.physicalcpu": 2}
    values |= {"perflevel0.l1dcachesize": 128 << 10, "perflevel0.l2cachesize": 12 << 20, "perflevel0.cpusperl2": 4}
    values |= {"l1dcachesize": 64 << 10, "optional.arm64": 1, "optional.arm.FEAT_I8MM": 1}
    monkeypatch.setattr(macos, "sysctl", lambda name: values.get(name.decode().removeprefix("hw."), 0))
    assert worthwhile_cores(macos.core_speeds()) == 8
    assert (macos.cache_bytes(1), macos.cache_bytes(2)) == (128 << 10, 3 << 20)
    assert macos.arm_features() == {"dotprod", "i8mm"}
