"""Orders the units of a Session by the paths that they read and write."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from pilot.model.messages import RetryUnits, SubmitUnits
from pilot.model.records import Edge, Files, Need, Unit
from pilot.model.states import FINAL, State
from pilot.model.work import LastWriters, folders_of, write_serial

from .working_set import WorkingSet

_STAGED = "staged:"  # The targets of cached units' staged outputs are indexed apart, and order nothing.


class _Index:
    """The last writer of each path, and the paths within each folder."""

    def __init__(self) -> None:
        self.last: LastWriters = {}
        self.within: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, path: str, serial: int, uid: str) -> None:
        self.last[path] = serial, uid
        for folder in folders_of(path):
            self.within[folder].add(path)

    def remove(self, path: str) -> None:
        del self.last[path]
        _discard(self.within, folders_of(path), path)


class FileOrder:
    """The store keeps the last writer of every path. Memory holds only those that are not yet folded into it."""

    def __init__(self, working_set: WorkingSet) -> None:
        self._working_set = working_set
        self._recent, self._loaded = _Index(), _Index()
        self._by_age: deque[tuple[int, str]] = deque()  # the serial and path of each write in `_recent`
        # These have the uids of unfinished units: by each path that they read or write, and by each folder around that.
        # A path's last writer waits for its earlier users, and so replaces them in `_users`.
        self._users: defaultdict[str, set[str]] = defaultdict(set)
        self._users_within: defaultdict[str, set[str]] = defaultdict(set)

    def paths_to_load(self, submissions: Iterable[SubmitUnits | RetryUnits]) -> tuple[set[str], set[str]]:
        """The paths whose writers these requests need, and those of them within which all writers are needed."""
        declared, staged = set[str](), set[str]()
        for files in [unit.files for message in submissions for unit in message.units if unit.files is not None]:
            declared.update(files.reads, files.writes)
            staged.update(_STAGED + path for path in files.delivers)
        return declared.union(staged, *map(folders_of, declared)), declared

    def set_loaded(self, stored: LastWriters) -> set[str]:
        """Take the writers that were read from the store for this step. Return those whose records are needed too."""
        self._loaded = _Index()
        for path, (serial, uid) in stored.items():
            self._loaded.add(path, serial, uid)
        return {uid for _, uid in stored.values() if uid not in self._working_set.units}

    def forget(self, mark: int) -> None:
        """Drop the writes that are folded, up to the entry `mark`."""
        while self._by_age and self._by_age[0][0] < write_serial(mark + 1, 0):
            serial, path = self._by_age.popleft()
            if self._recent.last[path][0] == serial:
                self._recent.remove(path)

    def register(self, unit: Unit, files: Files) -> None:
        for path in (*files.reads, *files.writes):
            self._users[path].add(unit.uid)
            for folder in folders_of(path):
                self._users_within[folder].add(unit.uid)

    def unregister(self, unit: Unit, files: Files) -> None:
        paths = (*files.reads, *files.writes)
        _discard(self._users, paths, unit.uid)
        _discard(self._users_within, (folder for path in paths for folder in folders_of(path)), unit.uid)
        self.restore_users(unit, files)

    def restore_users(self, unit: Unit, files: Files) -> None:
        """A writer that will not run waits for the earlier users of its outputs no more, so later writers must."""
        written = set(files.writes)
        for parent in self._unfinished_parents(unit) if written else ():
            if parent.files is not None:
                for path in written.intersection(parent.files.reads + parent.files.writes):
                    self._users[path].add(parent.uid)

    def record_writes(self, unit: Unit, files: Files) -> None:
        """Make the unit the last writer of its outputs. Later writers wait for it, and so for the users before it."""
        outputs = self._working_set.step.entry.outputs
        for path in (*files.writes, *(_STAGED + path for path in files.delivers)):
            serial = write_serial(self._working_set.number, len(outputs))
            outputs.append((path, unit.uid))
            self._recent.add(path, serial, unit.uid)
            self._by_age.append((serial, path))
            self._users.pop(path, None)

    def writers(self, paths: Iterable[str]) -> list[Unit]:
        """The units that last write these paths: as such, as part of a folder, or a part of them."""
        uids: dict[str, None] = {}
        for path in paths:
            whole = max(filter(None, map(self._last, (path, *folders_of(path)))), default=(-1, ""))
            within = {*self._recent.within.get(path, ()), *self._loaded.within.get(path, ())}
            found = sorted(each for each in (whole, *map(self._last, within)) if each and each >= whole)
            uids.update(dict.fromkeys(uid for _, uid in found))
        return [unit for uid in uids if (unit := self._working_set.units.get(uid)) is not None]

    def deliverers(self, files: Files) -> list[Unit | None]:
        """The unit with `cache` that last staged to each of these targets, if one has."""
        found = (self._last(_STAGED + path) for path in files.delivers)
        return [each and self._working_set.units.get(each[1]) for each in found]

    def edges(self, unit: Unit, files: Files, earlier: Unit | None, spawner: Unit | None) -> tuple[Edge, ...]:
        """A unit needs the writers of its inputs to be Done, and waits for those that still use its outputs.

        `earlier` is the record that it replaces, from an earlier run of the script.
        """
        needs = {each.uid: Need.FINAL for each in self.writers(files.writes) if each.state not in FINAL}
        needs |= dict.fromkeys(self._users_of(files.writes), Need.FINAL)
        for writer in self.writers(files.reads):
            # In the earlier run, a unit that updates the same file in place may have come after this one.
            came_later = earlier is not None and writer.state in FINAL and (earlier.uid, Need.DONE) in writer.parents
            if writer.state is not State.DONE and not came_later:
                needs[writer.uid] = Need.DONE
        excluded, named = {unit.uid, *self.ancestors(spawner)}, set(unit.parents)
        return tuple(edge for edge in needs.items() if edge[0] not in excluded and edge not in named)

    def edges_past(self, unit: Unit, files: Files, ended: Unit) -> tuple[Edge, ...]:
        """The edges that a waiting writer needs if its parent `ended` has left earlier users of its outputs running."""
        if not (files.writes and ended.state in FINAL and ended.files is not None and ended.files.writes):
            return ()
        if ended.state is not State.CANCELED and not any(self._unfinished_parents(ended)):
            return ()
        users = (self._working_set.units[uid] for uid in self._users_of(files.writes))
        # Any unit that waits for this one is deeper or later, so these edges close no cycle.
        earlier = dict.fromkeys(each.uid for each in users if each.depth < unit.depth and each.order < unit.order)
        excluded = {*self.ancestors(unit), *(uid for uid, need in unit.parents if need is not Need.STARTED)}
        return tuple((uid, Need.FINAL) for uid in earlier if uid not in excluded)

    def users_before_retry(self, earlier: Unit, files: Files) -> list[str]:
        """The unfinished units that a retry would disturb, since they read or write its outputs."""
        excluded = set(self.ancestors(earlier))
        return [uid for uid in dict.fromkeys(self._users_of(files.writes)) if uid not in excluded]

    def _users_of(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            around = (self._users.get(each, ()) for each in (path, *folders_of(path)))
            yield from sorted(set(self._users_within.get(path, ())).union(*around))

    def _unfinished_parents(self, unit: Unit) -> Iterator[Unit]:
        parents = (self._working_set.units.get(uid) for uid, _ in unit.parents)
        return (parent for parent in parents if parent is not None and parent.state not in FINAL)

    def ancestors(self, start: Unit | None) -> Iterator[str]:
        """A unit, and the running units that it comes from. They may be waiting for it."""
        pending, seen = [start] if start else [], set()
        while pending:
            if (unit := pending.pop()).uid not in seen:
                seen.add(unit.uid)
                yield unit.uid
                pending += filter(None, map(self._working_set.units.get, unit.spawners))

    def _last(self, path: str) -> tuple[int, str] | None:
        return self._recent.last.get(path) or self._loaded.last.get(path)


def _discard(index: dict[str, set[str]], keys: Iterable[str], member: str) -> None:
    for key in keys:
        if (members := index.get(key)) is not None:
            members.discard(member)
            if not members:
                del index[key]
