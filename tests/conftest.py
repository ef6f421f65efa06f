import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EINFUSE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
