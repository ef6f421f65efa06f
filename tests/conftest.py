import os
import sys

import pytest


def pytest_runtest_setup(item):
    for name, is_here in (("posix", os.name == "posix"), ("linux", sys.platform == "linux")):
        if item.get_closest_marker(name) and not is_here:
            pytest.skip(f"{name} only")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's compile cache, and every program is verified after each pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EINFUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("EINFUSE_VERIFY", "1")
        yield
