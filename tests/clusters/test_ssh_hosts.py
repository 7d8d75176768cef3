"""Hosts and ssh configs as users have them: limits, forwardings, login scripts and broken links."""

import contextlib
import os
import re
import resource
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pilot import ACTIVE, Session
from pilot.client.describe.resources import Resources
from pilot.launchers.ssh.routes import Endpoint
from pilot.launchers.ssh.shell import Refused, Shell, ssh_prefix
from pilot.launchers.ssh.tunnel import Tunnel, relay_command
from pilot.model.records import PilotSpec
from pilot.store.address import Address
from tests.servers import free_port, lacking, require
from tests.servers.sshd import missing_bash
from tests.support import eventually, is_running, manager_with

pytestmark = pytest.mark.filterwarnings("ignore:.*has no password")
SSH = ssh_prefix(PilotSpec("ssh://testhost"))


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                self.request.sendall(data)


@pytest.fixture
def echo():
    """A server that stands where the store would."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.daemon_threads = True
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield Endpoint(*server.server_address)
        server.shutdown()


@pytest.fixture
def tunnel(pilot_home):
    """Makes one pilot's Tunnel to testhost."""
    with contextlib.ExitStack() as made:
        yield lambda uid: made.enter_context(contextlib.closing(Tunnel(SSH, dict(os.environ), pilot_home / uid)))


def answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1) as client:
        client.sendall(b"?")
        return client.recv(1) == b"?"


def configure(sshd, *lines):
    with open(sshd.config, "a") as config:
        config.writelines(f"{line}\n" for line in lines)


def log_in_once(sshd, pilot_home):
    configure(sshd, "ControlMaster auto", "ControlPersist 100", f"ControlPath {pilot_home}/ssh")
    sshd.run("true")
    (sshd.folder / "user_key").unlink()  # as after a second factor, there is no other way in


def test_many_pilots_share_one_tunnel_and_one_login(serve_ssh, echo, tunnel, pilot_home):
    sshd = serve_ssh()
    log_in_once(sshd, pilot_home)
    *early, last = tunnels = [tunnel(f"pilot-{number}") for number in range(15)]

    def launch(each):
        return each.open(echo, relayed=False), Shell(os.environ, SSH).run("sleep 0.2; echo submitted")

    with ThreadPoolExecutor(len(tunnels)) as pool:
        ((port, said),) = set(pool.map(launch, tunnels))
    assert said == "submitted" and "no more sessions" not in (sshd.folder / "sshd.log").read_text()
    with socket.create_connection(("127.0.0.1", port)) as client:
        for each in early:
            each.close()
        for each in early:
            each._thread.join()
        client.sendall(b"?")
        assert client.recv(1) == b"?"
    last.close()
    eventually(lambda: not answers(port))


def test_a_command_waits_while_others_use_up_the_shared_connection(serve_ssh, pilot_home):
    sshd = serve_ssh()
    log_in_once(sshd, pilot_home)
    command, pipe = ["ssh", "testhost", "echo; cat"], subprocess.PIPE
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as others:
        for _ in range(10):
            others.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe)).stdout.readline()
        waiting = pool.submit(Shell(os.environ, SSH).run, "echo ran")
        eventually(lambda: "no more sessions" in (sshd.folder / "sshd.log").read_text())
    assert waiting.result() == "ran"


def test_the_users_forwardings_and_login_shell_play_no_part(serve_ssh, mongo_url, name, tmp_path):
    require(lacking(["zsh"], "zsh"))
    sshd = serve_ssh()
    (sshd.home / ".bash_profile").write_text("export SITE=north\nexec zsh -l\n")
    (tmp_path / "in").write_text("staged")
    with socket.create_server(("127.0.0.1", 0)) as taken, Session(mongo_url, name=name) as session:
        port = taken.getsockname()[1]
        forwardings = [f"{kind}Forward {port} 127.0.0.1:{free_port()}" for kind in ("Local", "Remote")]
        configure(sshd, *forwardings, f"DynamicForward {port}", "ExitOnForwardFailure yes", "RemoteCommand zsh")
        manager = manager_with(session, *[{"resource": "ssh://testhost", "cores": 1}] * 2)
        assert [pilot.wait(ACTIVE) for pilot in manager.get_pilots()] == [ACTIVE] * 2
        unit = manager.submit_units({"command": "echo $SITE $(cat in)", "input_staging": [str(tmp_path / "in")]})
        assert unit.result() == "north staged\n"


@pytest.mark.parametrize(
    ("file", "line", "works"),
    [
        (".bash_profile", "exec tcsh -l", True),
        (".profile", "exec bash --noprofile", True),
        (".bash_profile", "zsh; read answer", True),
        (".bash_profile", "exec >/dev/null 2>&1", True),
        (".bash_profile", "echo 'no tty' >&2; exit 1", False),
        (".bashrc", "exec zsh", False),
        (".bashrc", "exec tcsh", False),
    ],
)
def test_a_login_script_works_or_is_named(serve_ssh, file, line, works):
    require(lacking(["zsh", "tcsh"], "zsh tcsh") or (file == ".bashrc" and missing_bash()))
    (serve_ssh().home / file).write_text(f"export SITE=north\n{line}\n")
    if works:
        assert Shell(os.environ, SSH).run("echo $SITE ${BASH_VERSION:+bash}") == "north bash"
    else:
        with pytest.raises(Refused, match=f"login script on testhost .*{file}"):
            Shell(os.environ, SSH).run("true")


@pytest.mark.parametrize("relayed", [False, True])
def test_the_tunnel_takes_its_port_back_from_a_connection_that_sshd_thinks_alive(serve_ssh, echo, tunnel, relayed):
    sshd = serve_ssh()
    port = tunnel("pilot").open(echo, relayed)
    (stale,) = sshd.sessions()
    stale.suspend()  # So it does not hear that the client has given up, as when the link is down.
    (client,) = [each for each in psutil.Process().children(recursive=True) if each.name() == "ssh"]
    client.send_signal(signal.SIGKILL)
    eventually(lambda: answers(port))
    assert not is_running(stale.pid)


def test_the_relay_holds_a_thousand_nodes_with_few_descriptors(serve_ssh, echo, tunnel):
    require(missing_bash())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))  # sshd and ssh start with the usual limit
        sshd = serve_ssh()
        (sshd.home / ".bashrc").write_text("ulimit -n 1024\n")
        port = (opened := tunnel("pilot")).open(echo, relayed=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        clients = []
        for number in range(1600):  # A node has several connections, and each process of the relay holds about 500.
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)))
            clients[-1].sendall(b"%4d" % number)
            if number % 100 == 0:  # This keeps sshd's short queue of connections from overflowing.
                assert clients[-1].recv(4, socket.MSG_PEEK)
        assert [int(client.recv(4)) for client in clients] == list(range(1600))
        large = os.urandom(8 << 20)
        threading.Thread(target=clients[0].sendall, args=(large,)).start()
        assert clients[0].makefile("rb").read(len(large)) == large
        relays = sshd.sessions()[0].children(recursive=True)
        assert {each.rlimit(resource.RLIMIT_NOFILE) for each in relays} == {(1024, 1024)}
    opened.close()
    eventually(lambda: not any(is_running(each.pid) for each in relays))


def test_a_dozen_batch_pilots_start_through_one_login(cluster, serve_ssh, pilot_home):
    require(lacking(["zsh"], "zsh"))
    sshd = serve_ssh(cluster=cluster)
    (sshd.home / ".bash_profile").write_text("export PILOT_DB_HOST=lan\nexec zsh\n")
    log_in_once(sshd, pilot_home)
    wanted = {"resource": "slurm+ssh://testhost", "cores": 1, "python": sys.executable}
    with Session("managed") as session:
        manager = manager_with(session, *[wanted | {"batch_options": ["--hold"]}] * 11, wanted)
        assert len(cluster.jobs()) == 12
        assert manager.submit_units({"command": "echo $PILOT_DB_HOST"}).result() == "lan\n"
        tickets = [path.read_bytes() for path in sshd.home.rglob("ticket")]
        assert len(tickets) == 12 and len({re.search(rb"@10\.77\.0\.1:\d+", each)[0] for each in tickets}) == 1


def test_pilot_db_host_names_the_relay(cluster):
    def named(on_login, of_submitter):
        return cluster.run("login", *relay_command("name", on_login, of_submitter)).strip()

    assert named("lan", "") == named("", "lan") == named("", "10.77.0.1") == "10.77.0.1"
    assert named("login-ib", "lan") == "login-ib"
    assert named("", "n1") == named("", "localhost") == named("", "") == "login"


@pytest.mark.filterwarnings("always")
def test_a_store_without_a_password_is_warned_of(recwarn):
    for url in ("mongodb://ada:secret@localhost", "mongodb://db/?authMechanism=MONGODB-X509", "mongodb://localhost"):
        Resources().spec({"resource": "ssh://big"}, Address(url))
    (warning,) = recwarn
    assert "mongodb://localhost has no password, and a pilot on 'ssh://big' opens it to every user" in str(
        warning.message
    )
