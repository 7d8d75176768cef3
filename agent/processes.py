"""Starts processes, and follows all their descendants to the end.

The agent adopts orphans, so whatever outlives a unit's first process has an ancestor among the agent's children.
"""

import contextlib
import itertools
import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from pilot.system import linux

from .reactor import Reactor

GRACE = 3.0  # from TERM to KILL
_MARK = "PILOT_TREE"
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)  # those that Python or a shell may have ignored
_FEW_PIDS = 200


class Tree:
    """A process in a session or group of its own, with all that descends from it."""

    __slots__ = ("code", "folder", "kill_at", "known", "mark", "on_end", "pid", "started", "usage", "warned")

    def __init__(self, mark: str, folder: str, on_end: Callable[["Tree"], None]) -> None:
        self.mark, self.folder, self.on_end = mark, folder, on_end
        self.pid = 0
        self.started = linux.steady_time()
        self.code: int | None = None  # of the first process, once it has ended
        self.usage: resource.struct_rusage | None = None
        self.kill_at: float | None = None
        self.known: set[tuple[int, float]] = set()  # members seen so far
        self.warned: set[int] = set()  # members that have had TERM


class Processes:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._pid, self._mask = os.getpid(), frozenset(linux.affinity())
        self._trees: dict[int, Tree] = {}
        self._marks = map(str, itertools.count())
        self._pressing, self._has_setsid = False, True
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
        on_end: Callable[[Tree], None],
    ) -> Tree:
        """Start `argv`, giving it `descriptors` (theirs to ours). `on_end` is called once no process of it is left."""
        tree = Tree(next(self._marks), folder, on_end)
        environment[_MARK.encode()] = tree.mark.encode()
        actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()]
        # posix_spawn can set neither folder nor affinity, but the child inherits both from this thread.
        os.chdir(folder)
        narrowed = 0 < len(cores) < len(self._mask)
        if narrowed:
            linux.pin(cores)
        try:
            tree.pid = self._spawn_apart(argv, environment, actions)
        finally:
            if narrowed:
                linux.pin(self._mask.difference(cores))  # or this thread would wait for the child to yield the core
                linux.pin(self._mask)
            os.chdir("/")
        self._trees[tree.pid] = tree
        return tree

    def _spawn_apart(self, argv: Sequence[str], environment: dict[bytes, bytes], actions: list[tuple[int, ...]]) -> int:
        start = partial(
            os.posix_spawnp, argv[0], list(argv), environment, file_actions=actions, setsigdef=_DEFAULT_SIGNALS
        )
        if self._has_setsid:
            try:
                return start(setsid=True)  # the kernel then shares the cores by session, which favours the agent
            except NotImplementedError:  # a Python built for an old glibc, such as conda's
                self._has_setsid = False
        return start(setpgroup=0)

    def end(self, tree: Tree, grace: float = GRACE) -> None:
        """TERM for all its processes, and after `grace` KILL."""
        deadline = linux.steady_time() + grace
        tree.kill_at = min(deadline, tree.kill_at or deadline)
        if not self._pressing:
            self._pressing = True
            self._reactor.later(0, self._press)

    def send(self, tree: Tree, number: int, whole_group: bool = False) -> None:
        if tree.code is None:
            with contextlib.suppress(OSError):
                os.kill(-tree.pid if whole_group else tree.pid, number)

    def members(self, trees: Sequence[Tree]) -> list[list[linux.Process]]:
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

    def _owner(self, child: linux.Process) -> Tree | None:
        if (tree := self._trees.get(child.session) or self._trees.get(child.group)) is not None:
            return tree
        mark, folder = linux.environment_value(child.pid, _MARK), linux.working_folder(child.pid)
        candidates = [tree for tree in self._trees.values() if tree.started <= child.started + 0.02]
        for tree in candidates:
            if tree.mark == mark or (child.pid, child.started) in tree.known:
                return tree
        # It has left its session and dropped its environment. It falls to the last tree that it may belong to.
        candidates = [tree for tree in candidates if tree.folder == folder] or candidates
        return candidates[0] if len(candidates) == 1 else None

    def _collect(self) -> None:
        exited, _ = self._reap()
        while exited:
            clean = [tree for tree in exited if tree.kill_at is None and not self._may_have_left_something(tree)]
            more, orphan_ended = self._reap()
            for tree in exited:
                # An orphan that has just ended may have started another while we looked.
                if tree in clean and not orphan_ended:
                    self._finish(tree)
                else:
                    self.end(tree)
            exited = more

    def _reap(self) -> tuple[list[Tree], bool]:
        """The trees whose first process has ended, and whether any other child has."""
        exited: list[Tree] = []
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

    def _may_have_left_something(self, tree: Tree) -> bool:
        """For a brief unit, only the few ids given out since its start need a look, instead of every process."""
        newest = linux.newest_pid()
        if not 0 <= newest - tree.pid <= _FEW_PIDS or linux.steady_time() - tree.started > 1:
            return True
        others = [pid for pid in range(tree.pid + 1, newest + 1) if pid not in self._trees and linux.exists(pid)]
        return bool(others) and any(process.parent == self._pid for process in linux.processes(others))

    def _press(self) -> None:
        """Signal the trees that are to end, until they have."""
        self._collect()
        trees = [tree for tree in self._trees.values() if tree.kill_at is not None]
        found, now = self.members(trees), linux.steady_time()
        exited, orphan_ended = self._reap()
        for tree in exited:
            self.end(tree)
        for tree, members in zip(trees, found, strict=True):
            if now >= (tree.kill_at or now):
                linux.send_signal(members, signal.SIGKILL)
            elif not tree.warned or tree.code is not None:  # while the first process lives, it may start a clean-up
                fresh = [member for member in members if member.pid not in tree.warned]
                tree.warned.update(member.pid for member in fresh)
                linux.send_signal(fresh, signal.SIGTERM)
                linux.send_signal(fresh, signal.SIGCONT)
            if not members and tree.code is not None and tree not in exited and not orphan_ended:
                self._finish(tree)
        self._pressing = any(tree.kill_at is not None for tree in self._trees.values())
        if self._pressing:
            self._reactor.later(0.02 if any(found) else 0, self._press)

    def _finish(self, tree: Tree) -> None:
        del self._trees[tree.pid]
        tree.on_end(tree)
