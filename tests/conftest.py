import contextlib
import gc
import os
import re
import signal
import uuid

import pytest

from pilot import PilotException, Session
from pilot.client.api.session import open_sessions
from tests.servers import apptainer, require, sshd
from tests.servers.mongo import Mongod
from tests.support import end_processes_of, manager_with

os.environ["NO_ET"] = "1"  # nipype would ask its makers' server for the latest version.
signal.signal(signal.SIGINT, signal.default_int_handler)  # In a shell's background job, all scripts would ignore it.
SERVER_FIXTURES = {"mongod", "serve_ssh", "_slurm", "site", "chromium", "images"}
# Each group runs in one process, which starts its server once. Groups start first, so the tests of clusters and
# faults, which mostly wait, run beside those that need the cores. The first pattern that matches counts.
GROUPS = {
    "clusters-1": "clusters/test_(autoscale|batch_systems|handover)",
    "clusters-2": "clusters/",
    "dashboard": "dashboard/",
    "faults": "faults/|test_managed",
    "layout": "core/test_layout",
}


def pytest_itemcollected(item):
    """Marks the tests that need a server. A fixture that runs on both stores asks for mongod only as it starts."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    on_mongod = any(isinstance(each, str) and re.search(r"\bmongod?\b", each) for each in parameters)
    if on_mongod or SERVER_FIXTURES.intersection(item.fixturenames):
        item.add_marker("server")
    if group := next((name for name, path in GROUPS.items() if re.match(f"tests/({path})", item.nodeid)), None):
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection():
    gc.disable()  # Imports leave little garbage.


def pytest_collection_finish():
    gc.freeze()  # Each full garbage collection would otherwise walk all the libraries that the tests import.
    gc.enable()


@pytest.fixture(autouse=True)
def pilot_home(tmp_path_factory, monkeypatch):
    """A state folder for this test alone. Every process that the test leaves under it is ended."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PILOT_HOME", str(folder))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.setenv("PILOT_BOOKINGS", str(folder / "bookings"))  # Tests that run at once name the same GPUs.
    for name in ("PILOT_DB_URL", "RADICAL_PILOT_DBURL", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    yield folder
    for session in list(open_sessions):
        with contextlib.suppress(PilotException), session._connection.giving_up_after(0):
            session._disconnect()
    end_processes_of(folder)


@pytest.fixture(scope="session")
def mongod(tmp_path_factory):
    """Shared by all tests. One that kills a server starts its own."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:  # or it would end with the test that first asked for it
            patch.delenv("PILOT_HOME", raising=False)
            server = stack.enter_context(Mongod(tmp_path_factory.mktemp("mongod")))
        yield server


@pytest.fixture
def mongo_url(mongod):
    # One database for all, since setting one up takes a second. Session names must differ: see `name`.
    return f"{mongod.url.rstrip('/')}/tests"


@pytest.fixture
def name():
    """A Session name that no other test uses."""
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["sqlite", "mongo"])
def url(request, pilot_home, monkeypatch):
    """Runs the test on both stores. The store is also the default of this process and its scripts."""
    chosen = request.getfixturevalue("mongo_url") if request.param == "mongo" else f"sqlite:///{pilot_home}/pilot.db"
    monkeypatch.setenv("PILOT_DB_URL", chosen)
    return chosen


@pytest.fixture
def session(request):
    """An open Session: on SQLite, or on both stores if the test asks for `url` too."""
    if "url" in request.fixturenames:
        request.getfixturevalue("url")
    opened = Session()
    yield opened
    with opened._connection.giving_up_after(20):
        opened.close()


@pytest.fixture
def manager(session):
    """A backfilling UnitManager with a local pilot of two cores."""
    return manager_with(session)


@pytest.fixture
def images(monkeypatch):
    """The folder of the container images. Pilots that start from now on find Apptainer."""
    require(apptainer.missing())
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{apptainer.BIN}")
    return apptainer.IMAGES


@pytest.fixture
def serve_ssh(tmp_path, monkeypatch):
    """Starts an sshd, and makes `ssh testhost` lead to it."""
    require(sshd.missing())
    servers = []

    def start(**options):
        servers.append(server := sshd.Sshd(tmp_path / "sshd", **options))
        monkeypatch.setenv("PATH", f"{server.bin}:{os.environ['PATH']}")
        return server.start()

    yield start
    for server in servers:
        server.stop()
