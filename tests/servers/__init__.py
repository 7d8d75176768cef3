"""Real servers for the tests: MongoDB, Slurm and sshd. Each is a context manager that leaves no process behind."""

import os
import random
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
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(describe())
        time.sleep(0.05)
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
