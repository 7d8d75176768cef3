"""Starts processes, and follows all their descendants to the end.

The agent adopts orphans, so whatever outlives a unit's main process has an ancestor among the agent's children.
"""

import contextlib
import itertools
import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from pilot.system import linux

from .core.execution import STOP_GRACE
from .reactor import Reactor

_TAG_VARIABLE = "PILOT_TREE"  # Its value tells the tree of a process that has left its session.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)  # Python or a shell may have ignored these.
_FEW_PIDS = 200


class ProcessTree:
    """A main process in a session or group of its own, with all its descendants."""

    __slots__ = (
        "code",
        "folder",
        "kill_at",
        "known",
        "on_end",
        "on_main_exit",
        "pid",
        "started",
        "tag",
        "usage",
        "warned",
    )

    def __init__(
        self, tag: str, folder: str, on_main_exit: Callable[[], None], on_end: Callable[["ProcessTree"], None]
    ) -> None:
        self.tag, self.folder, self.on_main_exit, self.on_end = tag, folder, on_main_exit, on_end
        self.pid = 0
        self.started = linux.steady_time()
        self.code: int | None = None  # The exit code of the main process, once it has exited.
        self.usage: resource.struct_rusage | None = None
        self.kill_at: float | None = None
        self.known: set[tuple[int, float]] = set()  # The ids and start times of the members at the last look.
        self.warned: set[int] = set()  # The members that have been sent SIGTERM.


class Processes:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._pid, self._mask = os.getpid(), frozenset(linux.affinity())
        self._trees: dict[int, ProcessTree] = {}
        self._tags = map(str, itertools.count())
        self._terminating, self._has_setsid = False, True
        reactor.on_signal(signal.SIGCHLD, self._collect)

    def __len__(self) -> int:
        return len(self._trees)

    def spawn(
        self,
        argv: Sequence[str],
        environment: dict[bytes, bytes],
        descriptors: Mapping[int, int],
        folder: str,
        cores: Sequence[int],
        on_main_exit: Callable[[], None],
        on_end: Callable[[ProcessTree], None],
    ) -> ProcessTree:
        """Start `argv`. `descriptors` maps its descriptor numbers to the agent's.

        `on_end` is called once no process of the tree is left. `on_main_exit` is called before that, if other
        processes may have outlived the main one.
        """
        tree = ProcessTree(next(self._tags), folder, on_main_exit, on_end)
        environment[_TAG_VARIABLE.encode()] = tree.tag.encode()
        actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()]
        # posix_spawn can set neither folder nor affinity, but the child inherits both from this thread.
        os.chdir(folder)
        narrowed = 0 < len(cores) < len(self._mask)
        if narrowed:
            linux.pin(cores)
        try:
            tree.pid = self._spawn_detached(argv, environment, actions)
        finally:
            if narrowed:
                linux.pin(self._mask.difference(cores))  # This moves the agent off the child's cores at once.
                linux.pin(self._mask)
            os.chdir("/")
        self._trees[tree.pid] = tree
        return tree

    def _spawn_detached(
        self, argv: Sequence[str], environment: dict[bytes, bytes], actions: list[tuple[int, ...]]
    ) -> int:
        start = partial(
            os.posix_spawnp, argv[0], list(argv), environment, file_actions=actions, setsigdef=_DEFAULT_SIGNALS
        )
        if self._has_setsid:
            try:
                return start(setsid=True)  # The kernel then shares the cores by session, which favours the agent.
            except NotImplementedError:  # This Python was built for an old glibc, as conda's is.
                self._has_setsid = False
        return start(setpgroup=0)

    def end(self, tree: ProcessTree, grace: float = STOP_GRACE) -> None:
        """Send SIGTERM to all processes of the tree, and SIGKILL after `grace`."""
        deadline = linux.steady_time() + grace
        tree.kill_at = min(deadline, tree.kill_at or deadline)
        if not self._terminating:
            self._terminating = True
            self._reactor.later(0, self._terminate_trees)

    def send(self, tree: ProcessTree, number: int, whole_group: bool = False) -> None:
        if tree.code is None:
            with contextlib.suppress(OSError):
                os.kill(-tree.pid if whole_group else tree.pid, number)

    def members(self, trees: Sequence[ProcessTree]) -> list[list[linux.Process]]:
        """The living processes of each tree, from one look at the system."""
        everyone = linux.processes()
        roots: dict[int, list[linux.Process]] = {}
        for child in everyone:
            if child.parent == self._pid and (owner := self._owner(child)) is not None:
                roots.setdefault(owner.pid, []).append(child)
        found = [linux.with_descendants(roots[tree.pid], everyone) if tree.pid in roots else [] for tree in trees]
        for tree, members in zip(trees, found, strict=True):
            tree.known = {(member.pid, member.started) for member in members}
        return found

    def _owner(self, child: linux.Process) -> ProcessTree | None:
        if (tree := self._trees.get(child.session) or self._trees.get(child.group)) is not None:
            return tree
        tag, folder = linux.environment_value(child.pid, _TAG_VARIABLE), linux.working_folder(child.pid)
        candidates = [tree for tree in self._trees.values() if tree.started <= child.started + 0.02]
        for tree in candidates:
            if tree.tag == tag or (child.pid, child.started) in tree.known:
                return tree
        # The child has left its session and dropped its environment. It is assigned once only one tree can own it.
        candidates = [tree for tree in candidates if tree.folder == folder] or candidates
        return candidates[0] if len(candidates) == 1 else None

    def _collect(self) -> None:
        exited, _ = self._reap()
        while exited:
            clean = [tree for tree in exited if tree.kill_at is None and not self._may_have_left_something(tree)]
            more, orphan_ended = self._reap()
            for tree in exited:
                # An orphan that has just ended may have started another during the check.
                if tree in clean and not orphan_ended:
                    self._finish(tree)
                else:
                    self._end_leftovers(tree)
            exited = more

    def _end_leftovers(self, tree: ProcessTree) -> None:
        self.end(tree)
        tree.on_main_exit()

    def _reap(self) -> tuple[list[ProcessTree], bool]:
        """Return the trees whose main process has exited, and whether any other child has exited."""
        exited: list[ProcessTree] = []
        others = False
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                pid = 0
            if not pid:
                return exited, others
            if (tree := self._trees.get(pid)) is not None and tree.code is None:
                tree.code, tree.usage = os.waitstatus_to_exitcode(status), usage
                exited.append(tree)
            else:
                others = True

    def _may_have_left_something(self, tree: ProcessTree) -> bool:
        """For a brief unit, this checks only the few process ids given out since its start, not every process."""
        newest = linux.newest_pid()
        if not 0 <= newest - tree.pid <= _FEW_PIDS or linux.steady_time() - tree.started > 1:
            return True
        others = [pid for pid in range(tree.pid + 1, newest + 1) if pid not in self._trees and linux.exists(pid)]
        return bool(others) and any(process.parent == self._pid for process in linux.processes(others))

    def _terminate_trees(self) -> None:
        """Signal the trees that are to end, and repeat that until their processes are gone."""
        self._collect()
        trees = [tree for tree in self._trees.values() if tree.kill_at is not None]
        found, now = self.members(trees), linux.steady_time()
        exited, orphan_ended = self._reap()
        for tree in exited:
            self._end_leftovers(tree)
        for tree, members in zip(trees, found, strict=True):
            if now >= (tree.kill_at or now):
                linux.send_signal(members, signal.SIGKILL)
            elif not tree.warned or tree.code is not None:
                # New members are spared while the main process lives, since it may have started them to clean up.
                fresh = [member for member in members if member.pid not in tree.warned]
                tree.warned.update(member.pid for member in fresh)
                linux.send_signal(fresh, signal.SIGTERM)
                linux.send_signal(fresh, signal.SIGCONT)
            if not members and tree.code is not None and tree not in exited and not orphan_ended:
                self._finish(tree)
        self._terminating = any(tree.kill_at is not None for tree in self._trees.values())
        if self._terminating:
            self._reactor.later(0.02 if any(found) else 0, self._terminate_trees)

    def _finish(self, tree: ProcessTree) -> None:
        del self._trees[tree.pid]
        tree.on_end(tree)
