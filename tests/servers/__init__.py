"""Real servers for the tests: MongoDB, Slurm and sshd. Each is a context manager that leaves no process behind."""

import contextlib
import os
import random
import shutil
import signal
import socket
import time

import pytest


def require(problem):
    """Skip the test with the advice in `problem`, if there is one. In CI, fail instead."""
    if problem and os.environ.get("CI"):
        pytest.fail(problem, pytrace=False)
    if problem:
        pytest.skip(problem)


def free_port():
    """An unused loopback port below the ephemeral range, so that no client takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_for(condition, describe, timeout=60):
    """The first true value of `condition()`. At the deadline, an error that says `describe()`."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(describe())
        time.sleep(min(0.05 + waited / 20, 0.25))
    return value


class Server:
    """`start()` and `stop()` as a context manager. A start that fails half way is cleaned up."""

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()


def lacking(programs, packages):
    """Advice to install Debian's `packages` if any of `programs` is absent, else None."""
    absent = [name for name in programs if not program(name)]
    return f"No {', '.join(absent)} here: apt-get install {packages}" if absent else None


def program(name):
    """The path of a program, which may be in an sbin folder that is not on PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def kill_all(find):
    """KILL the processes that `find()` gives, until it gives none: they may fork meanwhile."""

    def none_left():
        pids = set(find()) - {os.getpid()}
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    wait_for(none_left, lambda: f"These processes outlive KILL: {find()}")
