"""Hosts on a private bridge. They share the file system, and have no route to anything else."""

import contextlib
import functools
import os
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from pilot.managed_db.fetch import find_mongod
from pilot.model.errors import PilotException
from tests.servers import Server, kill_all, lacking, program

LOGINS = ("login", "login2")
NODES = ("n1", "n2", "n3")
# `head` holds the bridge and a batch system's controller, so that any other host can die alone.
ADDRESSES = {"head": "10.77.0.3", "login": "10.77.0.1", "login2": "10.77.0.2"}
ADDRESSES |= {node: f"10.77.0.1{node[1]}" for node in NODES}
USER, UID = "ada", 42077

_CHECKOUT = Path(__file__).parents[2]
_BECOME_HOST = 'hostname "$0"; mount --no-mtab --all --fstab "$1"; shift; exec "$@"'


@functools.cache
def missing():
    """Why this machine cannot make the hosts, or None."""
    if problem := lacking(["ip", "nft", "nsenter", "unshare", "setpriv"], "iproute2 nftables util-linux"):
        return problem
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "Network namespaces need root (in a container, a privileged one)"
    return None


class Network(Server):
    """The hosts of ADDRESSES. Stopping it kills every process on them and removes `folder`.

    The hosts also know USER, who is not root, owns `home`, and can run this checkout's Python and `mongod`.
    """

    def __init__(self):
        self._name = f"pilot-{secrets.token_hex(4)}"
        # Not pytest's folder: socket paths must be short, and munge wants every parent searchable by all.
        self.folder = Path(tempfile.gettempdir()) / self._name
        self.home = self.folder / "home"
        self.environment = {}
        self._made = []

    def start(self):
        self.folder.mkdir()
        self.folder.chmod(0o755)
        self._write_mounts()
        for host in ADDRESSES:
            _ip("netns", "add", self._namespace(host))
            self._made.append(host)
        head = ["link add lan type bridge"]
        for host in (*LOGINS, *NODES):
            head.append(f"link add to-{host} type veth peer name lan netns {self._namespace(host)}")
            head.append(f"link set to-{host} master lan up")
        for host, address in ADDRESSES.items():
            steps = [f"address add {address}/24 dev lan", "link set lan up", "link set lo up"]
            _ip("-n", self._namespace(host), "-batch", "-", lines=head + steps if host == "head" else steps)
        return self

    def on(self, host, user=False):
        """The prefix that runs a command on `host`. The command keeps the pid, folder and environment.

        With `user` it runs as USER, with the HOME, PATH and default state folder of that account. That user cannot
        enter pytest's folders: use `user_folder()`.
        """
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        account = []
        if user:
            account = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
            dropped = ["PILOT_HOME", *(name for name in os.environ if name.startswith("XDG_"))]
            path = f"{Path(sys.executable).parent}:{self.folder}/bin:/usr/local/bin:/usr/bin:/bin"
            own = [f"HOME={self.home}", f"USER={USER}", f"LOGNAME={USER}", f"PATH={path}"]
            own.append(f"PILOT_BOOKINGS={self.home}/bookings")
            variables = [*(f"--unset={name}" for name in dropped), *own, *variables]
        return [
            *("nsenter", f"--net=/run/netns/{self._namespace(host)}", "unshare", "--uts", "--mount"),
            *("sh", "-ec", _BECOME_HOST, host, str(self.folder / "fstab")),
            *(*account, "env", *variables),
        ]

    def run(self, host, *command, timeout=60, user=False, **options):
        """Run a command on `host` and give its output. If it fails, the error holds what it said."""
        options.setdefault("cwd", self.home if user else None)
        command_there = [*self.on(host, user), *command]
        done = subprocess.run(command_there, capture_output=True, text=True, timeout=timeout, **options)
        if done.returncode:
            raise RuntimeError(f"{command[0]} on {host} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def user_folder(self):
        """A new folder in `home`, which USER owns."""
        folder = Path(tempfile.mkdtemp(dir=self.home))
        os.chown(folder, UID, UID)
        return folder

    def cut(self, node, port):
        """Silently drop all traffic between `node` and one TCP port of `login`, on open connections too."""
        rules = f"""table ip cut_{node}_{port} {{
            chain inbound {{ type filter hook input priority 0; ip saddr {ADDRESSES[node]} tcp dport {port} drop; }}
            chain outbound {{ type filter hook output priority 0; ip daddr {ADDRESSES[node]} tcp sport {port} drop; }}
        }}"""
        self.run("login", program("nft"), rules)

    def restore(self, node, port):
        self.run("login", program("nft"), f"delete table ip cut_{node}_{port}")

    @contextlib.contextmanager
    def firewall(self, host="login", ports="1-65535"):
        """Within the block, `host` silently drops what nodes send to its ports. It can still connect to theirs."""
        nodes = ", ".join(ADDRESSES[node] for node in NODES)
        rules = f"""table ip firewall {{ chain inbound {{
            type filter hook input priority 0; ip saddr {{ {nodes} }} tcp dport {ports} ct direction original drop;
        }}; }}"""
        self.run(host, program("nft"), rules)
        try:
            yield
        finally:
            self.run(host, program("nft"), "delete table ip firewall")

    def pids(self, host):
        """The live processes on `host`."""
        return [int(pid) for pid in _ip("netns", "pids", self._namespace(host)).split()]

    def kill_processes(self, *hosts):
        """KILL every process on these hosts, as a site's reaper or a reboot does. The hosts stay usable."""
        kill_all(lambda: [pid for host in hosts for pid in self.pids(host)])

    def stop(self):
        self.kill_processes(*self._made)
        while self._made:
            _ip("netns", "delete", self._namespace(self._made.pop()))
        shutil.rmtree(self.folder, ignore_errors=True)

    def _namespace(self, host):
        return f"{self._name}-{host}"

    def _write_mounts(self):
        """Each command's own mount namespace gets these mounts, so the machine's files stay as they are."""
        folder, names = self.folder, {"localhost": "127.0.0.1", **ADDRESSES}
        files = {
            "hosts": "".join(f"{address} {host}\n" for host, address in names.items()),
            "passwd": f"{Path('/etc/passwd').read_text()}{USER}:*:{UID}:{UID}::{self.home}:/bin/bash\n",
            "group": f"{Path('/etc/group').read_text()}{USER}:*:{UID}:\n",
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        for name in ("home", "bin", "view"):
            (folder / name).mkdir()
        os.chown(self.home, UID, UID)
        needed = [_CHECKOUT, _CHECKOUT / ".tools", sys.prefix, sys.base_prefix, *sys.path]
        with contextlib.suppress(PilotException):
            (folder / "bin/mongod").symlink_to(mongod := find_mongod(fetch=False))
            needed.append(mongod.parents[1])
        lines = [f"{folder / name} /etc/{name} none bind" for name in files] + _opened(needed, folder / "view")
        (folder / "fstab").write_text("".join(f"{line}\n" for line in lines))


def _opened(needed, view):
    """fstab lines that cover each closed folder above the `needed` ones, such as /root, and show just those."""
    paths = {Path(each).resolve() for each in needed if os.path.isdir(each)}
    below = {}
    for path in sorted(path for path in paths if not paths.intersection(path.parents)):
        if closed := next((each for each in reversed(path.parents) if not each.stat().st_mode & stat.S_IXOTH), None):
            below.setdefault(closed, []).append(path)
    lines = []
    for index, (closed, inside) in enumerate(below.items()):
        lines.append(f"view{index} {view} tmpfs mode=755")
        lines += [f"{path} {view / path.relative_to(closed)} none bind,X-mount.mkdir" for path in inside]
        lines += [f"{view} {closed} none rbind", f"cover{index} {view} tmpfs mode=755"]
    return lines


def _ip(*arguments, lines=()):
    script = "".join(f"{line}\n" for line in lines)
    return subprocess.run(
        [program("ip"), *arguments], input=script, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
