"""Copies, links and moves within one host. What is copied gets its final name only once it is whole.

A file that is sent to a folder goes into it, and a folder that is sent to a folder is merged into it, so nothing is
ever deleted to make room. Links are followed, since they would mean nothing on another host.
"""

import contextlib
import errno
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pilot.model.errors import StagingError
from pilot.model.states import Action
from pilot.model.work import Directive

SHARED_AREA = "staging:///"
STREAMS = ("STDOUT", "STDERR")
LATE_FILE_TIMEOUT = 5.0


class Item(NamedTuple):
    """Two paths, each absolute or starting with `~/`."""

    source: str
    target: str
    optional: bool = False  # a missing source stands for an empty file, as a unit's empty STDOUT does

    @property
    def name(self) -> str:
        return os.path.basename(self.source.rstrip("/"))

    @property
    def destination(self) -> str:
        """A target that ends in a slash is the folder to put the source in."""
        return self.target + self.name if self.target.endswith("/") else self.target

    def expanded(self) -> "Item":
        return Item(os.path.expanduser(self.source), os.path.expanduser(self.target), self.optional)


def locate(path: str, folder: str, root: str) -> str:
    """Where a directive's path leads. Relative ones start from `folder`; `root` holds the Session's sandboxes."""
    if path.startswith(SHARED_AREA):
        return f"{root}/staging/{path.removeprefix(SHARED_AREA)}"
    return path if path.startswith("~/") else os.path.join(folder, path)


def unit_item(name: str, target: str, sandbox: str, root: str, cwd: str | None = None) -> Item:
    """One of a unit's own files as a source."""
    if name in STREAMS:
        return Item(f"{sandbox}/{name}", target, optional=True)
    return Item(locate(name, cwd or sandbox, root), target)


def output_item(directive: Directive, folder: str, sandbox: str, root: str, cwd: str | None) -> Item:
    """An output directive's two paths. A relative target starts from `folder`."""
    return unit_item(directive.source, locate(directive.target, folder, root), sandbox, root, cwd)


def unshared_sandbox(root: str) -> str:
    """The cause and the remedy, if a staged file is seen only by the node or only by the host that stages it."""
    return (
        f"the pilot's `sandbox` folder {root} is not shared between its nodes and the host that stages their files. "
        "Put it on a shared file system, and use `scratch` for a node's own disk"
    )


def files_in(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The relative names of the files that a copy of the folder would have."""
    if (real := os.path.realpath(folder)) not in above and os.access(folder, os.R_OK):
        for name in sorted(os.listdir(folder)):
            if os.path.isdir(path := f"{folder}/{name}"):
                yield from (f"{name}/{inner}" for inner in files_in(path, (*above, real)))
            elif os.path.isfile(path):
                yield name


def appears(is_there: Callable[[], bool], path: str, on_waiting: Callable[[], None] = lambda: None) -> bool:
    """Wait a few seconds for `is_there`, since a network file system may be late to show what another host wrote."""
    if is_there():
        return True
    on_waiting()
    deadline = time.monotonic() + LATE_FILE_TIMEOUT
    while time.monotonic() < deadline:
        time.sleep(0.1)
        with contextlib.suppress(OSError):  # Opening its folder makes an NFS client forget that a name was missing.
            os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
        if is_there():
            return True
    return False


class LocalStager:
    """Applies staging actions on this host. With `durable`, copies are synced to disk before they are renamed.

    `owner` and `attempt` name its temporary files, so that it can remove those that a killed earlier try left.
    """

    def __init__(self, owner: str | None = None, attempt: int = 0, durable: bool = False) -> None:
        self._owner, self._attempt = owner or os.urandom(8).hex(), attempt
        self._durable = durable

    def apply(self, action: Action, item: Item) -> None:
        item = item.expanded()
        try:
            if os.path.exists(item.source):
                {Action.LINK: self._link, Action.MOVE: self._move}.get(action, self._copy)(item)
            elif item.optional:
                with self._temporary(target := _final_path(item, False)) as temporary:
                    open(temporary, "x").close()
                    os.replace(temporary, target)
            else:
                os.stat(item.source)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and error.filename == item.source:
                raise StagingError(f"{item.source!r} does not exist") from None
            inside = str(error.filename).startswith(f"{item.source.rstrip('/')}/")
            why = f"{error.strerror or error}{f' ({error.filename!r})' if inside else ''}"
            raise StagingError(f"cannot {action.lower()} {item.source!r} to {item.destination!r}: {why}") from None

    def _copy(self, item: Item) -> None:
        target = _final_path(item, os.path.isdir(item.source))
        if not _is_itself(item.source, target):
            with self._temporary(target) as temporary:
                self._copy_tree(item.source, temporary, os.path.basename(temporary), ())
                self._publish(temporary, target)

    def _link(self, item: Item) -> None:
        target = item.destination
        if os.path.isdir(target) and not os.path.islink(target) and not _is_itself(item.source, target):
            target = os.path.join(target, item.name)
        if not _is_itself(item.source, target):
            with self._temporary(target, beside=True) as temporary:
                os.symlink(item.source, temporary)
                os.replace(temporary, target)

    def _move(self, item: Item) -> None:
        source = item.source.rstrip("/")
        target = _final_path(item, os.path.isdir(source))
        if _is_itself(source, target):
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.islink(source):  # the link's target stays where it is
            self._copy(item)
            os.unlink(source)
        else:
            self._publish(source, target)

    def _copy_tree(self, source: str, temporary: str, skipped: str, above: tuple[os.stat_result, ...]) -> None:
        found = os.stat(source)
        if stat.S_ISDIR(found.st_mode):
            if any(os.path.samestat(found, each) for each in above):
                raise OSError(errno.ELOOP, "a link leads back to a folder that holds it", source)
            names = [name for name in os.listdir(source) if name != skipped]  # the temporary may lie within the source
            os.mkdir(temporary, 0o700)
            for name in names:
                if os.path.isfile(path := os.path.join(source, name)) or os.path.isdir(path):
                    self._copy_tree(path, os.path.join(temporary, name), skipped, (*above, found))
        elif stat.S_ISREG(found.st_mode):
            shutil.copyfile(source, temporary)
            if self._durable:
                with open(temporary, "rb") as file:
                    os.fsync(file.fileno())
        else:
            raise OSError(errno.EINVAL, "it is neither a file nor a folder")
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            os.chmod(temporary, found.st_mode & 0o777 | stat.S_IWUSR)
            os.utime(temporary, ns=(found.st_atime_ns, found.st_mtime_ns))

    def _publish(self, whole: str, target: str) -> None:
        """Rename a complete file or folder to `target`, or merge a folder into an existing one."""
        mergeable = os.path.isdir(whole) and not os.path.islink(whole)
        if not (mergeable and os.path.isdir(target)):
            try:
                os.replace(whole, target)
                return
            except OSError as error:
                if error.errno == errno.EXDEV:
                    LocalStager(durable=True)._copy(Item(whole, target))
                    remove(whole)
                    return
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # or else another unit has just made it
                    raise
        for name in os.listdir(whole):
            self._publish(os.path.join(whole, name), os.path.join(target, name))
        os.rmdir(whole)

    @contextlib.contextmanager
    def _temporary(self, target: str, beside: bool = False) -> Iterator[str]:
        """A free name on the target's file system."""
        folder = target if os.path.isdir(target) and not beside else os.path.dirname(target)
        _make_folder(folder)
        temporary = f"{folder}/.pilot-{self._owner}-{self._attempt}.part"
        if self._attempt:
            with contextlib.suppress(OSError):  # the rename makes a writer that still runs fail, not finish
                os.rename(f"{folder}/.pilot-{self._owner}-{self._attempt - 1}.part", temporary)
                remove(temporary)
        try:
            yield temporary
        finally:
            remove(temporary)


def remove(path: str) -> None:
    """Remove a file or folder, as far as that is possible."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def _make_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except FileNotFoundError:  # an agent found a parent empty, and removed it meanwhile
        os.makedirs(path, exist_ok=True)


def _final_path(item: Item, is_folder: bool) -> str:
    target = item.destination
    if os.path.basename(target) in (".", ".."):
        _make_folder(target)
    return os.path.join(target, item.name) if not is_folder and os.path.isdir(target) else target


def _is_itself(source: str, target: str) -> bool:
    """Whether writing the target would replace the source."""
    folder, name = os.path.split(target)
    itself = os.path.realpath(target) if os.path.isdir(target) else os.path.join(os.path.realpath(folder), name)
    return os.path.realpath(source) == itself or os.path.normpath(source) == os.path.normpath(target)
