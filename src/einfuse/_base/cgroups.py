"""The CPU quota that Linux's control groups, of version 1 or 2, put on this process."""

import contextlib
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_VERSION_1, _VERSION_2 = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]), ("", ["cpu.max"])


def cpu_quota(root: Path = _ROOT) -> int | None:
    """In whole cores, and at least 1. The tightest of the process's group and those above it holds."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    quotas = []
    for line in filter(None, lines):
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            (mount, files), group = _VERSION_1 if controllers else _VERSION_2, PurePosixPath(name.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # a container sees only some levels; "max" is no quota
                    quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                    quotas += [max(quota // period, 1)] * (quota > 0)
    return min(quotas, default=None)
