import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's compile cache, and every program is verified after each pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EINFUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("EINFUSE_VERIFY", "1")
        yield
