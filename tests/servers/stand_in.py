"""What the stand-ins for PBS and LSF share: a queue that runs jobs on the nodes, and commands that ask it.

Each node has 4 CPUs and 2 GPUs. The one queue is `debug`. A command's program only passes its arguments, folder,
environment and streams to a thread of the tests' process, which answers in the method of the command's name.
"""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field

import psutil

from tests.servers import kill_all, network, wait_for

_CLIENT = """#!{python} -IS
import json, os, socket, sys
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect({address!r})
call = [os.path.basename(sys.argv[0]), sys.argv[1:], os.getcwd(), dict(os.environ)]
socket.send_fds(server, [json.dumps(call).encode()], [1, 2])
sys.exit(int(server.recv(16) or 1))
"""
_MARK = "STAND_IN_JOB"
_KILL_DELAY = 5


class Failure(Exception):
    """A command's exit code, and what it says on stderr."""


@dataclass
class Call:
    words: list
    folder: str
    environment: dict
    streams: list
    connection: socket.socket

    def say(self, text, stream=0):
        os.write(self.streams[stream], f"{text}\n".encode())


@dataclass
class Job:
    name: str
    command: list
    call: Call
    output: str
    chunks: list  # each has `cpus`, `gpus` and `memory`, and once the job runs its `host`
    spread: bool = False  # one chunk to a node
    whole: bool = False
    seconds: int | None = None
    after: str | None = None
    state: str = "queued"  # or held, running, suspended, ended
    id: str = ""
    began: float = 0
    variables: dict = field(default_factory=dict)

    @property
    def hosts(self):
        return list(dict.fromkeys(chunk["host"] for chunk in self.chunks))


class StandIn(network.Network):
    """A subclass has `commands`, a method for each, and `variables(job)`, which gives those of a job that starts."""

    id_format = "{}"

    def start(self):
        super().start()
        self.all, self.is_refusing, self._numbers, self._lock = {}, False, itertools.count(101), threading.RLock()
        address, stand_in = str(self.folder / "socket"), self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                stand_in._serve(self.request)

        class Server(socketserver.ThreadingUnixStreamServer):
            socket_type, daemon_threads, request_queue_size = socket.SOCK_SEQPACKET, True, 64

        self._server = Server(address, Handler)
        os.chown(address, network.UID, network.UID)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        for name in self.commands:
            (self.folder / "bin" / name).write_text(_CLIENT.format(python=sys.executable, address=address))
            (self.folder / "bin" / name).chmod(0o755)
        return self

    def stop(self):
        if hasattr(self, "_server"):
            self._server.shutdown()
            self._server.server_close()
        super().stop()

    def jobs(self):
        return {job.id: job.state for job in list(self.all.values()) if job.state != "ended"}

    def delete(self, job):
        """As both systems do, it sends TERM, and KILL a while later."""
        with self._lock:
            if (found := self.all[job]).state in ("queued", "held"):
                found.state = "ended"
                return
        self._signal(found, signal.SIGTERM, signal.SIGCONT)
        timer = threading.Timer(_KILL_DELAY, self._signal, (found, signal.SIGKILL))
        timer.daemon = True
        timer.start()

    @contextlib.contextmanager
    def suspended(self, job):
        self._signal(found := self.all[job], signal.SIGSTOP)
        found.state = "suspended"
        yield
        found.state = "running"
        self._signal(found, signal.SIGCONT)

    @contextlib.contextmanager
    def refusing(self):
        self.is_refusing = True
        try:
            yield
        finally:
            self.is_refusing = False

    def reset(self):
        self.kill_processes(*network.LOGINS)
        for job in self.jobs():
            self.delete(job)
        wait_for(lambda: not self.jobs(), self.jobs)

    def queue(self, job):
        with self._lock:
            job.id = self.id_format.format(next(self._numbers))
            self.all[job.id] = job
            self._schedule()
        return job.id

    def run_task(self, job, host, command, environment, call):
        """Run a further task of a job for as long as its caller lives, and give its exit code."""
        task = self._spawn(job, host, command, environment, *call.streams)
        while task.poll() is None:
            if select.select([call.connection], [], [], 0.05)[0]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(task.pid, signal.SIGTERM)
                break
        return task.wait()

    def _serve(self, connection):
        message, streams, *_ = socket.recv_fds(connection, 1 << 20, 2)
        name, *details = json.loads(message)
        call = Call(*details, streams, connection)
        try:
            code = getattr(self, name)(call) or 0
        except Failure as failure:
            code, text = failure.args
            call.say(text, 1)
        finally:
            for stream in streams:
                os.close(stream)
        with contextlib.suppress(OSError):
            connection.send(str(code).encode())

    def _schedule(self):
        for job in self.all.values():
            if job.state == "queued" and job.after not in self.jobs() and self._place(job):
                job.state, job.began = "running", time.time()
                job.variables = self.variables(job)
                threading.Thread(target=self._run, args=(job,), daemon=True).start()

    def _place(self, job):
        free = {node: {"cpus": 4, "gpus": 2} for node in network.NODES}
        for other in self.all.values():
            for chunk in other.chunks if other.state in ("running", "suspended") else ():
                free[chunk["host"]]["cpus"] -= 4 if other.whole else chunk["cpus"]
                free[chunk["host"]]["gpus"] -= chunk["gpus"]
        for chunk in job.chunks:
            needs = {"cpus": 4 if job.whole else chunk["cpus"], "gpus": chunk["gpus"]}
            chunk["host"] = next((node for node, has in free.items() if all(has[n] >= needs[n] for n in needs)), None)
            if chunk["host"] is None:
                return False
            has = free[chunk["host"]]
            chunk["devices"] = range(2 - has["gpus"], 2 - has["gpus"] + needs["gpus"])
            free[chunk["host"]] = {name: -1 if job.spread else has[name] - needs[name] for name in needs}
        return True

    def _run(self, job):
        with open(os.path.join(job.call.folder, job.output), "ab") as output:
            self._spawn(job, job.hosts[0], job.command, job.variables, output, output).wait()
        kill_all(lambda: self._processes(job))
        with self._lock:
            job.state = "ended"
            self._schedule()

    def _spawn(self, job, host, command, environment, stdout, stderr):
        devices = [str(device) for chunk in job.chunks if chunk["host"] == host for device in chunk["devices"]]
        environment = {**environment, _MARK: f"{self.folder} {job.id}"}
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}
        variables = [f"{name}={value}" for name, value in environment.items()]
        return subprocess.Popen(
            [*self.on(host, user=True), "env", *variables, *command],
            env={"PATH": os.environ["PATH"]},
            cwd=self.first_folder(job),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )

    def _processes(self, job):
        found = []
        for pid in (pid for host in job.hosts for pid in self.pids(host)):
            with contextlib.suppress(psutil.Error):
                if psutil.Process(pid).environ().get(_MARK) == f"{self.folder} {job.id}":
                    found.append(pid)
        return found

    def _signal(self, job, *numbers):
        for pid, number in itertools.product(self._processes(job) if job.state != "ended" else (), numbers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
