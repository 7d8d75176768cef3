import pytest

from .kernel import Kernel


@pytest.fixture
def kernel(request, tmp_path):
    """A Jupyter kernel that works in `tmp_path`: on SQLite, or on both stores if the test asks for `url` too."""
    if "url" in request.fixturenames:
        request.getfixturevalue("url")
    started = Kernel(tmp_path)
    yield started
    started.stop()
