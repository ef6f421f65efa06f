"""What each operating system says about the processor. One file for each defines:

core_speeds() -> list[float]       for each physical core that the process may use, relative to the fastest
cache_bytes(level) -> int | None   the data cache of a fast core, or its share of one
arm_features() -> set[str]         by LLVM's names, which LLVM's own query does not all report
"""

import importlib
import sys
from types import ModuleType

HOST = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
EFFICIENT_SPEED = 0.3  # of an efficiency core, where the system gives no figure: half the vector units, a lower clock


def host_system() -> ModuleType:
    return importlib.import_module(f"{__name__}.{HOST}")
