"""The user's own module, with every function that runs as a unit.

The script imports a copy and then spoils that file, so workers can get this code only from its snapshot.
"""

import contextlib
import hashlib
import os
import random
import subprocess
import sys
import time

from pilot import shell, task

FOLDER = SEED = None  # The script sets these, so they must travel with each call.
PAUSE = 0.2  # Each try lasts at least so many seconds, so that faults meet running units.

# A try's tag is its pilot, number, node and process. Appends are atomic, so the log is in the order of events.
_NOTE = """read -r node </proc/sys/kernel/hostname; log=$0 tag="$PILOT_ID/$PILOT_ATTEMPT/$node/$$"
note() { echo "$1 $PILOT_UNIT_ID $tag" >>"$log"; }"""
# This process leaves its session, ignores TERM and never ends, so it shows in the log if it outlives its try.
DAEMON = """setsid sh -c 'trap "" TERM; while echo "alive $1 $2" >>"$0"; do sleep 0.1; done' \
"$log" "$PILOT_UNIT_ID" "$tag" >/dev/null 2>&1 &"""


def logged_command(folder, lines, tag_to=1):
    """The program and arguments that run shell lines between a start and an end in the log, and print the tag."""
    return ["sh", "-ec", f'{_NOTE}; note start\n{lines}\nnote end; echo "$tag" >&{tag_to}', f"{folder}/log"]


def tag():
    return f"{os.environ['PILOT_ID']}/{os.environ['PILOT_ATTEMPT']}/{os.uname().nodename}/{os.getpid()}"


def note(event):
    with open(f"{FOLDER}/log", "a") as log:
        log.write(f"{event} {os.environ['PILOT_UNIT_ID']} {tag()}\n")


@contextlib.contextmanager
def logged(tag_to=1):
    note("start")
    time.sleep(PAUSE)
    yield
    note("end")
    print(tag(), file=sys.stdout if tag_to == 1 else sys.stderr)


def derive(seed, name, inputs=(), size=32):
    """Bytes that depend on every byte of the arguments."""
    digest = hashlib.sha256(f"{seed}/{name}".encode())
    for each in inputs:
        digest.update(hashlib.sha256(each).digest())
    return hashlib.shake_128(digest.digest()).digest(size)


@task
def combine(name, inputs, size=32, daemon=False):
    with logged():
        if daemon:
            subprocess.run(["sh", "-c", f"log=$0 tag=$1; {DAEMON}", f"{FOLDER}/log", tag()], check=True)
        return derive(SEED, name, inputs["results"], size)


@task
def reverse_file(source, target):
    with logged(), open(target, "wb") as file:
        content = source.read_bytes()[::-1]
        file.write(content[:1000])
        file.flush()
        time.sleep(PAUSE)  # A try that is lost here leaves part of a file.
        file.write(content[1000:])


@task
def read_line():
    with logged(tag_to=2):
        return input()


@task
def write_zeros(count):
    with logged(tag_to=2):
        print(tag(), "0" * count)


def child(function, name):
    """A task whose units name the try that submits them."""
    return function.with_options(name=f"{name} of {os.environ['PILOT_UNIT_ID']} {tag()}")


def branches(seed, name, depth):
    """The names and depths of a node's children: one that goes deeper, and up to two leaves."""
    leaves = [(f"{name}.{n}", 0) for n in range(1, random.Random(f"{seed}/{name}").randint(1, 3))]
    return [(f"{name}.0", depth - 1), *leaves] if depth else []


@task
def tree(name, depth):
    with logged():
        units = [child(tree, each).distribute(each, below) for each, below in branches(SEED, name, depth)]
        return derive(SEED, name, [unit.result() for unit in units])


@task(cache=True)
def fibonacci(prefix, n):
    """Each call but the first two has two parents, which share it."""
    with logged():
        below = [m for m in (n - 1, n - 2) if n > 1]
        units = [fibonacci.with_options(name=f"{prefix}/{m}").distribute(prefix, m) for m in below]
        return derive(SEED, f"{prefix}/{n}", [unit.result() for unit in units])


@task
def endless(marker):
    """Wait for a command that never ends, and be slow to stop."""
    with logged():
        lines = (
            f"trap 'sleep 0.5; note alive; exit 1' TERM; touch '{marker}'; while note alive; do sleep 0.1 || :; done"
        )
        try:
            child(shell, "endless").distribute(logged_command(FOLDER, lines)).result()
        finally:
            time.sleep(0.5)
            note("alive")


def start_endless():
    """Submit a child, and return it once its own child runs."""
    marker = f"{FOLDER}/markers/{os.environ['PILOT_UNIT_ID']}-{tag().replace('/', '-')}"
    unit = child(endless, "endless").distribute(marker)
    while not os.path.exists(marker):
        if unit.wait(timeout=0.2) == "Failed":
            unit.result()
    return unit


@task(retries=1)
def crash_once(name):
    with logged():
        if os.environ["PILOT_ATTEMPT"] == "1":
            start_endless()
            note("crash")
            os.kill(os.getpid(), 9)
        return child(tree, name).distribute(name, 0).result()


@task
def cancel_child():
    with logged():
        unit = start_endless()
        unit.cancel()
        return str(unit.wait())
