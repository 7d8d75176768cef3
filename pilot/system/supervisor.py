"""The small parent process that watches a service, an agent or the managed MongoDB.

This module imports nothing of Pilot and little of the standard library, so a supervisor starts quickly and stays small.
As a script, `supervisor.py LOG FAILURES COMMAND...` detaches and keeps COMMAND running; see `restart_forever`.
"""

import contextlib
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable, Collection
from functools import partial

_LONGEST_BACKOFF = 10.0
_LARGEST_LOG = 20_000_000
_MORE_TIME = signal.SIGURG  # Any other parent ignores this signal.


def run_child(
    main: Callable[[int], int],
    *,
    forward: Collection[int] = (),
    grace: int = 0,
    kill_paused_after: float | None = None,
    every_second: Callable[[int], None] = lambda age: None,
) -> int:
    """Run `main` in a forked child, and return the child's exit code, or minus the signal that killed it.

    `main` gets a descriptor that becomes readable when the supervisor has died.

    The signals in `forward` are passed on, and the child is killed `grace` seconds after the first of them. The child
    starts with them blocked, and must unblock them. They stay blocked in the supervisor once the child has ended.

    With `kill_paused_after`, a child that stays paused for that many seconds is killed, and `every_second` is called
    with the child's age while it lives.
    """
    supervisor_gone, supervisor_alive = os.pipe()
    child_gone, child_alive = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, forward)  # until both processes have their handlers
    if (child := os.fork()) == 0:
        os.close(supervisor_alive)
        os.close(child_gone)
        _run_and_exit(main, supervisor_gone)
    os.close(supervisor_gone)
    os.close(child_alive)
    if forward:
        _forward_signals(child, forward, grace)
    if kill_paused_after is not None:
        _watch(child, child_gone, kill_paused_after, every_second)
    while (ended := os.wait())[0] != child:  # the others are orphans that this process has adopted
        pass
    if forward:  # the child's id may now be given to another process
        signal.pthread_sigmask(signal.SIG_BLOCK, (*forward, signal.SIGALRM))
    os.close(supervisor_alive)
    os.close(child_gone)
    return os.waitstatus_to_exitcode(ended[1])


def ask_for_time() -> None:
    """In a child that was told to stop, have the supervisor count its `grace` afresh."""
    with contextlib.suppress(OSError):
        os.kill(os.getppid(), _MORE_TIME)


def _run_and_exit(main: Callable[[int], int], supervisor_gone: int) -> None:
    """Exit with the result of `main`, or with 1 if it raises. A child must never return into its parent's code."""
    code = 1
    try:
        code = main(supervisor_gone)
    except BaseException as error:
        sys.__excepthook__(type(error), error, error.__traceback__)
    finally:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(code)


def _forward_signals(child: int, numbers: Collection[int], grace: int) -> None:
    stopping = False

    def forward(number: int, _frame: object) -> None:
        nonlocal stopping
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if number == signal.SIGALRM else number)
            os.kill(child, signal.SIGCONT)  # a paused child would not act on the signal
        if not stopping:
            stopping = True
            signal.alarm(grace)

    for number in (*numbers, signal.SIGALRM):
        signal.signal(number, forward)
    signal.signal(_MORE_TIME, lambda *_: signal.alarm(grace) if stopping else None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _watch(child: int, child_gone: int, kill_paused_after: float, every_second: Callable[[int], None]) -> None:
    """Return when the child has ended, or has been killed because it stayed paused."""
    age = paused = 0
    while not select.select([child_gone], [], [], 1)[0]:
        every_second(age := age + 1)
        stopped = os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if stopped is not None and stopped.si_code != os.CLD_STOPPED:
            return  # It has ended, and a fork of it holds the pipe open.
        paused = paused + 1 if stopped is not None else 0
        if paused >= kill_paused_after:
            os.kill(child, signal.SIGKILL)
            return


def restart_forever(log: str, failures: str, command: list[str]) -> None:
    """Keep a command running, with its output in `log`. Each exit code that shows a fault is appended to `failures`."""
    backoff = 0.1
    while True:
        if os.path.exists(log) and os.path.getsize(log) > _LARGEST_LOG:
            os.replace(log, f"{log}.old")
        started = time.monotonic()
        with open(log, "a") as output:  # if the folder was deleted, this raises and so ends the supervisor
            code = run_child(partial(_exec, command, output.fileno()))
        if code not in (0, -signal.SIGKILL):
            with contextlib.suppress(OSError), open(failures, "a") as file:  # a full disk may get room again
                print(code, file=file)
        backoff = 0.1 if time.monotonic() - started > _LONGEST_BACKOFF else min(2 * backoff, _LONGEST_BACKOFF)
        time.sleep(backoff)


def _exec(command: list[str], output: int, _supervisor_gone: int) -> int:
    os.dup2(output, 1)
    os.dup2(output, 2)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{error}: {command[0]!r}", file=sys.stderr)
        return 127


if __name__ == "__main__" and os.fork() == 0:
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # every agent holds connections to MongoDB
    restart_forever(sys.argv[1], sys.argv[2], sys.argv[3:])
