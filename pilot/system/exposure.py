"""Finds out whether another user can change what is in a folder, and so have Pilot run code as this user."""

import contextlib
import grp
import os
import pwd
import shlex
import stat
import warnings
from pathlib import Path
from typing import NamedTuple

_checked: set[Path] = set()
_warned: set[Path] = set()


class Exposure(NamedTuple):
    culprit: Path  # The path itself, or a folder or link on the way to it.
    problem: str
    remedy: str


def warn_if_exposed(path: Path, role: str) -> None:
    """Warn once in a process for each culprit. `role` says what the path is to Pilot."""
    if path in _checked:
        return
    _checked.add(path)
    if (found := find_exposure(path)) is not None and found.culprit not in _warned:
        _warned.add(found.culprit)
        warnings.warn(
            f"{role} {path} is not private: {found.problem}. Whoever can write there can replace what Pilot stores, "
            f"and so run code as you. {found.remedy}.",
            stacklevel=1,
        )


def find_exposure(path: Path) -> Exposure | None:
    """Whoever can write to a parent can put another folder in the place of this one, unless the parent is sticky."""
    real = Path(os.path.realpath(path))
    # In a user namespace, root's files have another owner, and /proc shows which.
    trusted = {os.geteuid(), 0, os.stat("/proc").st_uid}
    elsewhere = "use a folder of your own"
    for each in dict.fromkeys((real, *real.parents, path, *path.parents)):
        try:
            found = each.lstat()
        except OSError:
            continue
        if found.st_uid not in trusted:
            return Exposure(each, f"{each} belongs to {_user_name(found.st_uid)}", elsewhere.capitalize())
        if stat.S_ISLNK(found.st_mode) or (found.st_mode & stat.S_ISVTX and each != real):
            continue
        if writers := _other_writers(each, found):
            mendable = found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX
            remedy = (
                f"Run `chmod go-w {shlex.quote(str(each))}`, or {elsewhere}" if mendable else elsewhere.capitalize()
            )
            return Exposure(each, f"{writers} can write to {each}", remedy)
    return None


def _other_writers(path: Path, found: os.stat_result) -> str | None:
    if found.st_mode & stat.S_IWOTH:
        return "every user"
    if not found.st_mode & stat.S_IWGRP:
        return None
    with contextlib.suppress(OSError):  # With an access control list, the group's bits stand for all its entries.
        os.getxattr(path, "system.posix_acl_access")
        return "the users in its access control list"
    try:
        group = grp.getgrgid(found.st_gid)
    except KeyError:  # A container often runs with ids that have no names.
        return None if found.st_gid == os.getegid() == os.geteuid() else f"the group {found.st_gid}"
    return None if _holds_only_this_user(group) else f"the group {group.gr_name}"


def _holds_only_this_user(group: grp.struct_group) -> bool:
    me, users = _user_name(os.geteuid()), pwd.getpwall()
    members = {*group.gr_mem, *(user.pw_name for user in users if user.pw_gid == group.gr_gid)}
    # A directory service may list no users at all. Then only the group's name can show that it is private.
    is_listed = any(user.pw_name == me for user in users)
    return members <= {me, "root"} and (is_listed or group.gr_name == me)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"the user {uid}"
