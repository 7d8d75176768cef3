import pytest

from tests.servers import require, sshd


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The submitter's folder."""
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def far_host(tmp_path, serve_ssh):
    """An ssh host whose folder `hidden` this process cannot see into."""
    require(sshd.missing(private=True))
    server = serve_ssh(private=tmp_path / "hidden")
    server.hidden = tmp_path / "hidden"
    return server
