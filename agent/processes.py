"""Starts processes, and follows all their descendants to the end.

The agent adopts orphans, so whatever outlives a unit's main process has an ancestor among the agent's children.
"""

import contextlib
import itertools
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from pilot.system import libc, linux

from .capacity import DescriptorLimit
from .core.execution import STOP_GRACE
from .reactor import Reactor

log = logging.getLogger(__name__)
_TAG_VARIABLE = "PILOT_TREE"  # Its value tells the tree of a process that has left its session.
_FEW_PIDS = 200
_DOUBT_TIMEOUT = 0.1  # An unknown child that no spawn has claimed in this time counts as left behind by a unit.
_CONTAINER_RUNTIME = (
    "starter",
    "starter-suid",
    "squashfuse",
    "squashfuse_ll",
    "fuse-overlayfs",
    "fuse2fs",
    "gocryptfs",
)
# A process that outlasts SIGKILL is stuck in the kernel, and will run none of its code again, so it is left behind.
_KILL_TIMEOUT = 5.0
_EXIT_TIMEOUT = 30.0  # One that has begun to exit gets longer, since it may still be giving back its memory or GPU.


class ProcessTree:
    """A main process in a session or group of its own, with all its descendants."""

    __slots__ = (
        "code",
        "folder",
        "grace",
        "has_container",
        "kill_at",
        "killed",
        "known",
        "on_end",
        "on_main_exit",
        "pid",
        "started",
        "tag",
        "thread",
        "usage",
        "warned",
    )

    def __init__(
        self, tag: str, folder: str, on_main_exit: Callable[[], None], on_end: Callable[["ProcessTree"], None]
    ) -> None:
        self.tag, self.folder, self.on_main_exit, self.on_end = tag, folder, on_main_exit, on_end
        self.pid = self.thread = 0  # The thread is the one that spawns it.
        self.grace, self.has_container = STOP_GRACE, False
        self.started = linux.steady_time()
        self.code: int | None = None  # The exit code of the main process, once it has exited.
        self.usage: resource.struct_rusage | None = None
        self.kill_at: float | None = None
        self.known: set[tuple[int, float]] = set()  # The ids and start times of the members at the last look.
        self.killed = self.known  # The members that were sent SIGKILL at the look before.
        self.warned: set[int] = set()  # The members that have been sent SIGTERM.


class Processes:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._pid, self._mask = os.getpid(), frozenset(linux.affinity())
        self._trees: dict[int, ProcessTree] = {}
        self._tags = map(str, itertools.count())
        self._spawning: set[ProcessTree] = set()
        # These were reaped during a spawn.
        self._early_exits: dict[int, tuple[float, int, resource.struct_rusage]] = {}
        # These trees have ended, if the agent's unknown children turn out to be from spawns that are under way.
        self._in_doubt: dict[ProcessTree, set[int]] = {}
        self._left_behind: set[tuple[int, float]] = set()
        self._terminating = False
        self.descriptor_limit = DescriptorLimit()
        reactor.on_child_exit(self._collect)

    def __len__(self) -> int:
        return len(self._trees)

    def new_tree(
        self, folder: str, on_main_exit: Callable[[], None], on_end: Callable[[ProcessTree], None]
    ) -> ProcessTree:
        """`on_end` is called once no process of the tree is left.

        `on_main_exit` is called before that, if other processes may have outlived the main one.
        """
        return ProcessTree(next(self._tags), folder, on_main_exit, on_end)

    def spawn(
        self,
        tree: ProcessTree,
        argv: Sequence[str],
        environment: dict[bytes, bytes],
        descriptors: Mapping[int, int],
        cores: Sequence[int],
    ) -> None:
        """Start `argv`. This blocks, so it is for an operation. If it succeeds, the loop must then call `follow`."""
        environment[_TAG_VARIABLE.encode()] = tree.tag.encode()
        tree.started, tree.thread = linux.steady_time(), threading.get_native_id()
        self._spawning.add(tree)
        narrowed = 0 < len(cores) < len(self._mask)
        if narrowed:  # posix_spawn cannot set the affinity, but the child inherits it from this thread.
            libc.pin(tuple(cores))
        try:
            tree.pid = libc.spawn(self.descriptor_limit.applied_to(argv), environment, descriptors, tree.folder)
        except BaseException:
            self._spawning.discard(tree)
            raise
        finally:
            if narrowed:
                libc.pin(self._mask.difference(cores))  # This moves the agent off the child's cores at once.
                libc.pin(self._mask)

    def follow(self, tree: ProcessTree) -> None:
        self._spawning.discard(tree)
        self._trees[tree.pid] = tree
        if self._early_exits:
            if (early := self._early_exits.pop(tree.pid, None)) is not None and early[0] >= tree.started:
                tree.code, tree.usage = os.waitstatus_to_exitcode(early[1]), early[2]
                self._reactor.later(0, partial(self._settle, [tree]))
            if not self._spawning:
                self._early_exits.clear()
        for other, unknown in list(self._in_doubt.items()):
            unknown.discard(tree.pid)
            if not unknown and self._in_doubt.pop(other, None) is not None:
                self._finish(other)

    def abort_spawn(self, tree: ProcessTree) -> None:
        """Kill the child that a blocked spawn has made, so that it cannot run its program when the file comes free."""
        if tree in self._spawning:
            linux.send_signal(linux.processes(self._unfollowed(tree)), signal.SIGKILL)

    def _unfollowed(self, tree: ProcessTree) -> list[int]:
        if tree.pid:
            return [tree.pid]
        known = {*self._trees, *(each.pid for each in list(self._spawning))}
        return [pid for pid in linux.children_of_thread(tree.thread) if pid not in known]

    def end(self, tree: ProcessTree, grace: float | None = None) -> None:
        """Send SIGTERM to all processes of the tree, and SIGKILL after `grace`, by default the tree's own."""
        deadline = linux.steady_time() + (tree.grace if grace is None else grace)
        tree.kill_at = min(deadline, tree.kill_at or deadline)
        self._in_doubt.pop(tree, None)
        if not self._terminating:
            self._terminating = True
            self._reactor.later(0, self._terminate_trees)

    def send(self, tree: ProcessTree, number: int, whole_group: bool = False) -> None:
        if tree.code is None:
            with contextlib.suppress(OSError):
                os.kill(-tree.pid if whole_group else tree.pid, number)

    def members(self, trees: Sequence[ProcessTree]) -> list[list[linux.Process]]:
        """The living processes of each tree, from one look at the system. Raises OSError if no descriptor is free."""
        everyone = [each for each in linux.processes() if (each.pid, each.started) not in self._left_behind]
        spawning = list(self._spawning)
        unfollowed = {pid for tree in spawning for pid in self._unfollowed(tree)}
        roots: dict[int, list[linux.Process]] = {}
        for child in everyone:
            if child.parent == self._pid and child.pid not in unfollowed and (owner := self._owner(child, spawning)):
                roots.setdefault(owner.pid, []).append(child)
        found = [linux.with_descendants(roots[tree.pid], everyone) if tree.pid in roots else [] for tree in trees]
        for tree, members in zip(trees, found, strict=True):
            tree.known = {(member.pid, member.started) for member in members}
        return found

    def _owner(self, child: linux.Process, spawning: list[ProcessTree]) -> ProcessTree | None:
        if (tree := self._trees.get(child.session) or self._trees.get(child.group)) is not None:
            return tree
        tag, folder = linux.environment_value(child.pid, _TAG_VARIABLE), linux.working_folder(child.pid)
        candidates = [tree for tree in (*self._trees.values(), *spawning) if tree.started <= child.started + 0.02]
        for tree in candidates:
            if tree.tag == tag or (child.pid, child.started) in tree.known:
                return tree
        if folder == "/" and any(tree in spawning for tree in candidates):
            return None  # A child that is being spawned is still in the agent's folder.
        # The child has left its session and dropped its environment. It is assigned once only one tree can own it.
        candidates = [tree for tree in candidates if tree.folder == folder] or candidates
        return candidates[0] if len(candidates) == 1 else None

    def _collect(self) -> None:
        self._settle(self._reap()[0])

    def _settle(self, exited: list[ProcessTree]) -> None:
        """Finish these trees, whose main processes have exited, or end what they may have left."""
        while exited:
            looked = [(tree, self._unknown_children(tree)) for tree in exited if self._trees.get(tree.pid) is tree]
            # An orphan that has just ended may have started another during the check.
            exited, reaped = self._reap()
            for tree, unknown in looked:
                if unknown is None or ((unknown or reaped) and not self._spawning):
                    self._end_leftovers(tree)
                elif unknown or reaped:
                    self._in_doubt[tree] = unknown | reaped
                    self._reactor.later(_DOUBT_TIMEOUT, partial(self._end_if_in_doubt, tree))
                    tree.on_main_exit()
                else:
                    self._finish(tree)

    def _end_if_in_doubt(self, tree: ProcessTree) -> None:
        if tree in self._in_doubt:
            self.end(tree)

    def _end_leftovers(self, tree: ProcessTree) -> None:
        self.end(tree)
        tree.on_main_exit()

    def _reap(self) -> tuple[list[ProcessTree], set[int]]:
        """Return the trees whose main process has exited, and the ids of the other children that have."""
        exited: list[ProcessTree] = []
        others: set[int] = set()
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
                others.add(pid)
                if self._spawning:
                    self._early_exits[pid] = linux.steady_time(), status, usage

    def _unknown_children(self, tree: ProcessTree) -> set[int] | None:
        """The agent's children that are newer than the tree, other than the main processes of followed trees.

        None means that only a look at all processes can tell. For a brief unit it is quickest to check the few
        process ids that were given out since it began.
        """
        if tree.kill_at is not None:
            return None
        newest = linux.newest_pid()
        if not (0 <= newest - tree.pid <= _FEW_PIDS and linux.steady_time() - tree.started <= 1):
            children = linux.children()
            known = {*self._trees, *(pid for each in list(self._spawning) for pid in self._unfollowed(each))}
            return set() if children is not None and children <= known else None
        others = [pid for pid in range(tree.pid + 1, newest + 1) if pid not in self._trees and linux.exists(pid)]
        return {process.pid for process in linux.processes(others) if process.parent == self._pid}

    def _terminate_trees(self) -> None:
        """Signal the trees that are to end, and repeat that until their processes are gone."""
        self._collect()
        trees = [tree for tree in self._trees.values() if tree.kill_at is not None]
        try:
            found, now = self.members(trees), linux.steady_time()
        except OSError:
            for tree in trees:  # Their ending frees descriptors for the next look.
                self.send(tree, signal.SIGKILL if linux.steady_time() >= (tree.kill_at or 0) else signal.SIGTERM, True)
            self._reactor.later(0.2, self._terminate_trees)
            return
        exited, orphan_ended = self._reap()
        for tree in exited:
            self._end_leftovers(tree)
        for tree, members in zip(trees, found, strict=True):
            if (overdue := now - (tree.kill_at or now)) >= 0:
                linux.send_signal(members, signal.SIGKILL)
                if members and tree.known <= tree.killed and _are_stuck(members, overdue):
                    self._leave_behind(tree)
                    continue
                tree.killed = tree.known
            elif tree.warned.isdisjoint(member.pid for member in members):
                # New members are spared while a warned one lives, since it may have started them to clean up.
                warned = _without_container_runtime(members) if tree.has_container else members
                tree.warned.update(member.pid for member in warned)
                linux.send_signal(warned, signal.SIGTERM)
                linux.send_signal(members, signal.SIGCONT)
            if not members and tree.code is not None and tree not in exited and not orphan_ended:
                self._finish(tree)
        self._terminating = any(tree.kill_at is not None for tree in self._trees.values())
        if self._terminating:
            self._reactor.later(_pause(trees, now) if any(found) else 0, self._terminate_trees)

    def _leave_behind(self, tree: ProcessTree) -> None:
        log.warning("These processes cannot be killed, and are left behind: %s", sorted(pid for pid, _ in tree.known))
        self._left_behind |= tree.known
        tree.code = -signal.SIGKILL.value if tree.code is None else tree.code
        self._finish(tree)

    def _finish(self, tree: ProcessTree) -> None:
        del self._trees[tree.pid]
        tree.on_end(tree)


def _without_container_runtime(members: list[linux.Process]) -> list[linux.Process]:
    """On SIGTERM, Apptainer's helpers would unmount the image under the unit, or send the unit that signal again."""
    return [member for member in members if linux.program_name(member.pid) not in _CONTAINER_RUNTIME]


def _pause(trees: list[ProcessTree], now: float) -> float:
    """The time until the next look, which reads all of /proc. In a long grace, a few looks a second will do."""
    return 0.2 if all((tree.kill_at or now) - now > STOP_GRACE for tree in trees) else 0.02


def _are_stuck(members: list[linux.Process], killed_for: float) -> bool:
    return killed_for > (_KILL_TIMEOUT if all(member.memory for member in members) else _EXIT_TIMEOUT)
