import pytest

from .kernel import Kernel


@pytest.fixture
def kernel(request, tmp_path, name, monkeypatch):
    """A Jupyter kernel that works in `tmp_path`: on SQLite, or on both stores if the test asks for `url` too."""
    if "url" in request.fixturenames and (url := request.getfixturevalue("url")).startswith("mongodb"):
        monkeypatch.setenv("PILOT_DB_URL", f"{url}-{name}")  # In the shared database, it would find others' results.
    started = Kernel(tmp_path)
    yield started
    started.stop()
