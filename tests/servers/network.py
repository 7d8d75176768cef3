"""Three hosts on a private bridge. They share the file system, and have no route to anything else."""

import functools
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.servers import Server, kill_all, lacking, program

ADDRESSES = {"login": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12"}
NODES = ("n1", "n2")

_BECOME_HOST = 'hostname "$0"; mount --bind "$1" /etc/hosts; shift; exec "$@"'


@functools.cache
def missing():
    """Why this machine cannot make the hosts, or None."""
    if problem := lacking(["ip", "nft", "nsenter", "unshare"], "iproute2 nftables util-linux"):
        return problem
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "Network namespaces need root (in a container, a privileged one)"
    return None


class Network(Server):
    """The hosts `login`, `n1` and `n2`. Stopping it kills every process on them and removes `folder`."""

    def __init__(self):
        self._name = f"pilot-{secrets.token_hex(4)}"
        # Not pytest's folder: socket paths must be short, and munge wants every parent searchable by all.
        self.folder = Path(tempfile.gettempdir()) / self._name
        self.environment = {}
        self._made = []

    def start(self):
        self.folder.mkdir()
        self.folder.chmod(0o755)
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        (self.folder / "hosts").write_text("".join(f"{address} {host}\n" for host, address in names.items()))
        for host in ADDRESSES:
            _ip("netns", "add", self._namespace(host))
            self._made.append(host)
        login = ["link add lan type bridge"]
        for node in NODES:
            login.append(f"link add to-{node} type veth peer name lan netns {self._namespace(node)}")
            login.append(f"link set to-{node} master lan up")
        for host, address in ADDRESSES.items():
            steps = [f"address add {address}/24 dev lan", "link set lan up", "link set lo up"]
            _ip("-n", self._namespace(host), "-batch", "-", lines=login + steps if host == "login" else steps)
        return self

    def on(self, host):
        """The prefix that runs a command on `host`. The command keeps the pid, folder and environment."""
        return [
            *("nsenter", f"--net=/run/netns/{self._namespace(host)}", "unshare", "--uts", "--mount"),
            *("sh", "-ec", _BECOME_HOST, host, str(self.folder / "hosts")),
            *("env", *(f"{name}={value}" for name, value in self.environment.items())),
        ]

    def run(self, host, *command, timeout=60, **options):
        """Run a command on `host` and give its output. If it fails, the error holds what it said."""
        done = subprocess.run([*self.on(host), *command], capture_output=True, text=True, timeout=timeout, **options)
        if done.returncode:
            raise RuntimeError(f"{command[0]} on {host} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def cut(self, node, port):
        """Silently drop all traffic between `node` and one TCP port of `login`, on open connections too."""
        rules = f"""table ip cut_{node}_{port} {{
            chain inbound {{ type filter hook input priority 0; ip saddr {ADDRESSES[node]} tcp dport {port} drop; }}
            chain outbound {{ type filter hook output priority 0; ip daddr {ADDRESSES[node]} tcp sport {port} drop; }}
        }}"""
        self.run("login", program("nft"), rules)

    def restore(self, node, port):
        self.run("login", program("nft"), f"delete table ip cut_{node}_{port}")

    def pids(self, host):
        """The live processes on `host`."""
        return [int(pid) for pid in _ip("netns", "pids", self._namespace(host)).split()]

    def stop(self):
        kill_all(lambda: [pid for host in self._made for pid in self.pids(host)])
        while self._made:
            _ip("netns", "delete", self._namespace(self._made.pop()))
        shutil.rmtree(self.folder, ignore_errors=True)

    def _namespace(self, host):
        return f"{self._name}-{host}"


def _ip(*arguments, lines=()):
    script = "".join(f"{line}\n" for line in lines)
    return subprocess.run(
        [program("ip"), *arguments], input=script, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
