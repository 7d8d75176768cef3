import os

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
def far_host(tmp_path, monkeypatch):
    """An ssh host whose folder `hidden` this process cannot see into."""
    require(sshd.missing(private=True))
    with sshd.Sshd(tmp_path / "sshd", private=tmp_path / "hidden") as server:
        server.hidden = tmp_path / "hidden"
        monkeypatch.setenv("PATH", f"{server.bin}{os.pathsep}{os.environ['PATH']}")
        yield server
