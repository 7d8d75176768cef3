"""The managed MongoDB, with a real mongod. It is exposed only inside the tests' own network namespaces."""

import os
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pymongo
import pytest
from pymongo.errors import OperationFailure, ServerSelectionTimeoutError

from pilot.managed_db import control, fetch, site
from pilot.managed_db.seeking import Search
from pilot.managed_db.server import Server
from pilot.managed_db.tls import make_certificates
from pilot.model.errors import DatabaseError, IncorrectState, PilotException
from tests.servers import network, program, require, sshd, wait_for
from tests.support import is_running

PRELUDE = "import pymongo, sys; from pilot.managed_db import control as managed\n"
DROP_LOGIN = "table ip f { chain c { type filter hook input priority 0; ip saddr 10.77.0.1 drop; }; }"
COUNT = "print(pymongo.MongoClient(input(), timeoutMS=int(sys.argv[1])).work.notes.count_documents({}))"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    home = tmp_path.resolve() / "a home & more+"
    monkeypatch.setenv("PILOT_HOME", str(home))
    yield home / "mongodb"
    Server(home / "mongodb").end()


@pytest.fixture
def hosts(folder):
    require(network.missing())
    with network.Network() as hosts:
        yield hosts


def python(hosts, host, code, *arguments, **options):
    return hosts.run(host, sys.executable, "-c", PRELUDE + code, *arguments, **options).strip()


def count_from(hosts, host, url, timeout=20):
    return int(python(hosts, host, COUNT, str(timeout * 1000), input=url))


def add_note(url):
    """Write one durable document, and give the number that there are."""
    with pymongo.MongoClient(url, journal=True, timeoutMS=60_000) as client:
        client.work.notes.insert_one({})
        return client.work.notes.count_documents({})


def test_data_and_url_outlive_a_stop(folder):
    assert control.status().state == "stopped"
    assert not control.stop()
    url = control.start()
    running = control.status()
    assert (running.state, running.exposed, running.port) == ("running", False, urlsplit(url).port)
    assert add_note(url) == 1
    assert control.start() == control.url() == url
    assert control.status() == running

    assert control.stop()
    assert Server(folder).processes() == ([], [])
    assert control.status().state == "stopped"
    with pytest.raises(IncorrectState, match="pilot db start"):
        control.url()
    assert control.start() == url
    assert add_note(url) == 2


def test_it_is_private(folder):
    url = control.start()
    parts = urlsplit(url)
    add_note(url)
    holders, [server] = Server(folder).processes()
    assert [c.laddr for c in server.net_connections() if c.status == "LISTEN"] == [("127.0.0.1", parts.port)]
    assert not server.net_connections("unix")
    with pytest.raises(OperationFailure, match="auth"):
        add_note(url.replace(f"pilot:{parts.password}@", ""))
    plain = pymongo.MongoClient(url.partition("?")[0], timeoutMS=300)
    with plain, pytest.raises(ServerSelectionTimeoutError):
        plain.admin.command("ping")

    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE((folder / name).stat().st_mode) for name in ("password", "key", "server.pem")} == {0o600}
    shown = [(folder / "mongod.log").read_text(), control.status(), control.remote_access(expose=False)]
    shown += [(process.cmdline(), process.environ()) for process in (*holders, server)]
    assert parts.password not in repr(shown)
    assert (folder / "key").read_text().strip() not in repr(shown)


def test_a_new_server_admits_nobody_before_its_user_exists(folder):
    server, search = Server(folder), Search(folder)
    search.files.create()
    search.step()
    stranger = pymongo.MongoClient("127.0.0.1", server.port, tlsCAFile=str(server.authority), timeoutMS=60_000)
    with stranger, pytest.raises(OperationFailure, match="auth"):
        stranger.admin.command("createUser", "first", pwd="comer", roles=["root"])


def test_racing_starts_share_one_server_that_outlives_them(folder):
    command = [sys.executable, "-c", PRELUDE + "print(managed.start())"]
    with ThreadPoolExecutor() as pool:
        [url] = set(pool.map(lambda _: subprocess.check_output(command, text=True).strip(), range(4)))
    [server] = Server(folder).processes()[1]
    assert os.getsid(server.pid) != os.getsid(0)
    assert add_note(url) == 1


def test_it_comes_back_from_kills_with_its_data(folder):
    url = control.start()
    add_note(url)
    first = control.status().pid
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: (now := control.status()).state == "running" and now.pid != first, control.status)
    assert add_note(url) == 2

    [server] = Server(folder).processes()[1]
    server.parent().kill()  # The server dies with its holder, and the supervisor replaces both.
    wait_for(lambda: (now := control.status()).state == "running" and now.pid != server.pid, control.status)

    [server] = Server(folder).processes()[1]
    holder, supervisor = server.parents()[:2]
    supervisor.kill()
    assert control.start() == url
    assert control.status().pid == server.pid

    holder.kill()  # as when the host goes down
    wait_for(lambda: control.status().state == "stopped", control.status)
    assert control.start() == url
    assert add_note(url) == 3


def test_a_server_behind_a_site_s_script_stops_and_dies_with_its_holder(folder, tmp_path, monkeypatch):
    (tmp_path / "mongod").write_text(f'#!/bin/sh\n{fetch.find_mongod()} "$@"\nexit\n')
    (tmp_path / "mongod").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    add_note(control.start())
    holders, servers = Server(folder).processes()
    assert len(servers) == 2
    for process in sorted(holders, key=lambda each: each.parent() in holders):  # The supervisor is first.
        process.kill()
    wait_for(lambda: Server(folder).processes() == ([], []), Server(folder).processes)

    # A compute node need not have that PATH, and cannot fetch a mongod.
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert add_note(control.start()) == 2
    assert len(Server(folder).processes()[1]) == 2
    assert control.stop()
    assert Server(folder).processes() == ([], [])
    assert '"msg":"Now exiting"' in (folder / "mongod.log").read_text()


def test_a_deleted_password_is_replaced(folder):
    old = control.start()
    add_note(old)
    control.stop()
    (folder / "password").unlink()
    assert add_note(control.start()) == 2
    with pytest.raises(OperationFailure, match="Authentication failed"):
        add_note(old)


def test_a_taken_port_is_explained(folder):
    server = Server(folder)
    server.prepare()
    with socket.create_server(("127.0.0.1", server.port)), pytest.raises(DatabaseError, match=r"is taken.*delete"):
        control.start()
    wait_for(lambda: server.processes() == ([], []), server.processes)
    (folder / "port").unlink()
    assert add_note(control.start()) == 1


def test_a_broken_mongod_is_quoted(folder, tmp_path, monkeypatch):
    (tmp_path / "mongod").write_text("#!/bin/sh\necho libssl is absent >&2; exit 127\n")
    (tmp_path / "mongod").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DatabaseError, match="code 127: libssl is absent"):
        control.start()
    assert control.status().state == "stopped"


def test_exposing_admits_other_hosts_and_keeps_local_urls(hosts, tmp_path):
    local = python(
        hosts, "login", "url = managed.start(); pymongo.MongoClient(url).work.notes.insert_one({}); print(url)"
    )
    knock = f"import socket; print(socket.socket().connect_ex(('login', {urlsplit(local).port})) == 0)"
    assert python(hosts, "n1", knock) == "False"

    copy = tmp_path / "copy.pem"
    export = "a = managed.remote_access(); open(sys.argv[1], 'w').write(a.certificate); print(a.url_for(sys.argv[1]))"
    remote = python(hosts, "login", export, copy)
    assert urlsplit(remote).hostname == "login"
    assert python(hosts, "login", "print(managed.start(), managed.status().exposed)") == f"{local} True"
    assert count_from(hosts, "n1", remote) == count_from(hosts, "login", local) == 1

    with pytest.raises(RuntimeError, match="ServerSelectionTimeoutError"):
        count_from(hosts, "n1", remote.partition("?")[0], timeout=1)
    copy.write_bytes(make_certificates()[0])
    with pytest.raises(RuntimeError, match="CERTIFICATE_VERIFY_FAILED"):
        count_from(hosts, "n1", remote, timeout=2)


def test_a_second_host_on_the_same_home_has_it_exposed_or_stopped_and_never_starts_another(hosts, folder):
    python(hosts, "login", "pymongo.MongoClient(managed.start()).work.notes.insert_one({})")
    assert count_from(hosts, "n1", python(hosts, "n1", "print(managed.start())")) == 1
    assert hosts.pids("n1") == []
    assert python(hosts, "n1", "s = managed.status(); print(s.host, s.exposed)") == "login True"

    assert python(hosts, "n1", "print(managed.stop())") == "True"
    assert Server(folder).processes()[1] == []
    assert count_from(hosts, "n1", python(hosts, "n1", "print(managed.start())")) == 1
    assert python(hosts, "n1", "s = managed.status(); print(s.host, s.exposed)") == "n1 False"


def test_a_paused_holder_is_dead_before_another_host_takes_over(hosts, folder, monkeypatch):
    monkeypatch.setenv("PILOT_LEASE", "8")
    python(hosts, "login", "pymongo.MongoClient(managed.start(True), journal=True).work.notes.insert_one({})")
    [old] = Server(folder).processes()[1]
    holder, supervisor = old.parents()[:2]
    for process in (supervisor, holder, old):
        process.suspend()
    monkeypatch.setenv("PATH", f"{folder.parent}:{os.environ['PATH']}")
    (folder.parent / "squeue").symlink_to(program("true"))  # The job below is made up.
    code = PRELUDE + "managed.start(); print(flush=True); input()"
    command = [*hosts.on("n1"), "env", "SLURM_JOB_ID=7", "SLURMD_NODENAME=n1", sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"\n"
        assert not is_running(old.pid)
        supervisor.resume()
        wait_for(lambda: not hosts.pids("login"), lambda: "The old supervisor has not given up")
        assert count_from(hosts, "login2", python(hosts, "login2", "print(managed.start())")) == 1

        hosts.run("n1", program("nft"), DROP_LOGIN)
        with pytest.raises(RuntimeError, match=r"'n1', in the job 7\. This host cannot connect.*srun --jobid=7"):
            python(hosts, "login", "managed.start()")
        job.communicate(b"\n")
    wait_for(lambda: not hosts.pids("n1"), lambda: "The holder has outlived its job")
    assert count_from(hosts, "login", python(hosts, "login", "print(managed.start())")) == 1


def test_a_host_is_reached_by_its_address_if_its_name_is_unknown_or_misleads(hosts, monkeypatch):
    monkeypatch.setenv("PILOT_DB_HOST", "n2")
    python(hosts, "login", "import socket; socket.sethostname('unknown'); managed.start(True)")
    assert urlsplit(python(hosts, "n1", "print(managed.start())")).hostname == network.ADDRESSES["login"]

    first = "from pilot.managed_db import site; print(site.addresses(False)[0], site.addresses(True)[0])"
    for chosen, expected in (("lan", "10.77.0.11 10.77.0.11"), ("login", "login n1"), ("", "n1 n1")):
        monkeypatch.setenv("PILOT_DB_HOST", chosen)
        assert python(hosts, "n1", first) == expected


@pytest.mark.parametrize(
    ("kind", "options", "shared"),
    [
        ("nfs4", "rw,hard,local_lock=none", True),
        ("nfs", "rw,nolock,local_lock=all", False),
        ("lustre", "rw,flock", True),
        ("lustre", "rw,localflock", False),
        ("fuse.sshfs", "rw", False),
    ],
)
def test_the_mount_says_whether_locks_reach_other_hosts(kind, options, shared, monkeypatch):
    mounts = [("/", "ext4", "rw"), ("/home", "autofs", "rw"), ("/home", kind, options), ("/home/a", "fuse", "rw")]
    listed = [SimpleNamespace(mountpoint=path, fstype=kind, opts=options) for path, kind, options in mounts]
    monkeypatch.setattr(site.psutil, "disk_partitions", lambda all: listed)
    assert site.locks_are_shared(Path("/home/ada/mongodb")) == shared


def test_a_tunnel_needs_no_exposure(hosts, tmp_path):
    require(sshd.missing())
    add_note(control.start())
    access = control.remote_access(expose=False)
    (tmp_path / "copy.pem").write_text(access.certificate)
    with sshd.Sshd(tmp_path / "sshd", cluster=hosts) as server:
        forward = ["-R", f"127.0.0.1:4000:127.0.0.1:{access.port}"]
        command = [
            server.bin / "ssh",
            *forward,
            server.host,
            f"{sys.executable} -c 'import pymongo, sys; {COUNT}' 20000",
        ]
        url = access.url_for(tmp_path / "copy.pem", tunnel_port=4000)
        assert subprocess.check_output(command, input=url, text=True) == "1\n"
    assert not control.status().exposed


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No mongod anywhere. Gives the folder that one would be fetched into."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "pilot" / f"mongodb-8.0-{os.uname().machine}"


def test_a_missing_extra_is_named(bare_machine, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(PilotException, match=r"mongodb.*pilot-jobs\[managed\]"):
        fetch.find_mongod()
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(PilotException, match=r"managed database.*pilot-jobs\[managed\]"):
        control.start()


def test_a_fetch_is_made_once_and_a_broken_one_is_never_used(bare_machine, tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text(
        "import os\n"
        "Gateway = dict\n"
        "class VirtualPackage: detect = list\n"
        "async def solve(*_, **__): pass\n"
        "async def install(records, prefix, cache_dir, **_):\n"
        "    cache_dir.mkdir(parents=True)\n"
        "    (prefix / 'bin').mkdir()\n"
        "    (prefix / 'bin' / 'mongod').touch()\n"
        "    with open(prefix.parent / 'fetches', 'a') as log: log.write('.')\n"
        "    if 'CUT' in os.environ: raise OSError('the line dropped')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUT", "1")
    with pytest.raises(PilotException, match="the line dropped"):
        fetch.find_mongod()
    with pytest.raises(PilotException, match="no mongod on PATH"):
        fetch.find_mongod(fetch=False)

    monkeypatch.delenv("CUT")
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(fetch.find_mongod, [True] * 3)) == {bare_machine / "bin" / "mongod"}
    assert (bare_machine.parent / "fetches").read_text() == ".."
