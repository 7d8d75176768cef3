import contextlib
import http.client
import json
import socket
import sys
from pathlib import Path

import psutil
import pytest

from pilot import DONE, BadParameter, Overview, PilotException
from pilot.dashboard import serve
from tests.support import eventually

from .conftest import Dashboard
from .stored import store_session, stored_unit


def request(dashboard, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", dashboard.port, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def test_only_the_token_on_loopback_gets_an_answer(dashboard, tmp_path):
    store_session("secret", [stored_unit(1, DONE, (0, 1))], tmp_path, seconds=2)
    bearer = {"Authorization": f"Bearer {dashboard.token}"}
    sockets = psutil.Process(dashboard.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]

    for path in ("/", "/?token=", "/?token=%C3%A9", "/api/sessions", f"/api/sessions?token={dashboard.token}"):
        assert request(dashboard, path)[0] == 403
    assert request(dashboard, "/api/sessions", Authorization=bearer["Authorization"][:-1])[0] == 403
    assert request(dashboard, "/api/retry?session=secret&unit=unit.000001", "POST")[0] == 403
    assert request(dashboard, "/api/retry?session=secret&unit=unit.000001", **bearer)[0] == 405
    assert request(dashboard, "/api/sessions", Host="example.org", **bearer)[0] == 400
    assert request(dashboard, "/static/../app.py")[0] == 404

    status, body, _ = request(dashboard, "/api/sessions", Host="localhost:9999", **bearer)  # as through a tunnel
    assert (status, json.loads(body)["sessions"][0]["uid"]) == (200, "secret")
    status, _, headers = request(dashboard, f"/?token={dashboard.token}")
    assert status == 200
    assert "default-src 'none'" in headers["Content-Security-Policy"]

    refusals = {"units?session=secret&page=x": 400, "units?session=secret&state=x": 400, "unit?session=secret": 404}
    for question, wanted in refusals.items():
        status, body, _ = request(dashboard, f"/api/{question}", **bearer)
        assert (status, list(json.loads(body))) == (wanted, ["error"])
    with Overview() as overview:
        assert overview.session("secret")["units"] == {"Done": 1}


def test_the_browser_gets_the_token_from_a_private_file(tmp_path):
    seen, browser = tmp_path / "seen", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$@" > {seen}\n')
    browser.chmod(0o700)
    dashboard = Dashboard(BROWSER=str(browser))
    arguments = eventually(lambda: seen.exists() and seen.read_text().strip())
    page = Path(arguments.removeprefix("file://"))
    assert dashboard.token not in arguments
    assert dashboard.url in page.read_text()
    assert page.stat().st_mode & 0o077 == 0
    assert dashboard.stop() == (0, "")
    assert not page.exists()


def test_it_says_why_it_cannot_start(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadParameter, match="already in use"):
        serve(port=taken.getsockname()[1])
    with pytest.raises(BadParameter, match="0 to 65535"):
        serve(port=70000)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(PilotException, match=r"pilot-jobs\[dashboard\]"):
        serve()
