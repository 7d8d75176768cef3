"""Copies files to, from and on other hosts over SSH. The remote host needs only bash, tar and the GNU file tools."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TypeVar

from pilot.model.errors import StagingError
from pilot.model.states import Action

from .local import Item, LocalStager, files_in, remove

T = TypeVar("T")

# Scripts arrive on stdin, so that the user's login shell, whatever it is, never sees a file name.
_READ_SCRIPT = ["bash", "-c", 'IFS= read -r -d "" script && eval "$script"']
_MARKER = "pilot-data-follows"  # start-up files may print to stdout first
_MEMBER = "pilot-item-"  # and a number: the name under which an item travels
_UNREACHABLE = 255  # ssh's own failure
_RETRY_DELAYS = (1, 2, 4, 8, 16, 32)

_PRELUDE = f"""
set -euo pipefail; shopt -s nullglob dotglob; export LC_ALL=C; unset TAR_OPTIONS CDPATH
fail() {{ echo "{_MARKER}$1" >&2; exit 1; }}
clear_on_exit() {{ trap 'cd /; rm -rf -- "$work"' EXIT; trap 'exit 1' HUP PIPE TERM; }}
"""
# The second archive is sent only if the first is whole: tar alone takes some cut streams for complete.
_PACK = """
work=$(mktemp -d); clear_on_exit; cd "$work"
offer() {{
    if [[ -f $2 || -d $2 ]]; then ln -s -- "$2" "$1"
    elif [[ -e $2 ]]; then fail "$3 is neither a file nor a folder"
    elif [[ $4 == True ]]; then : >"$1"
    else fail "$3 does not exist"; fi
}}
{lines}
echo {mark}
find -L * '(' -type f -o -type d ')' -print0 | tar -chf - --hard-dereference --mode=u+w --no-recursion --null -T -
: >whole; tar -cf - whole
"""
_UNPACK = """
while IFS= read -r line || exit 1; [[ $line != *{mark} ]]; do :; done
folder={folder}; mkdir -p -- "$folder" || mkdir -p -- "$folder"  # an agent may remove a parent that it finds empty
[[ ! -d {first} ]] || folder={first}  # the folder around it may be closed to us
work=$(mktemp -d -p "$folder" .pilot-XXXXXXXX.part); clear_on_exit; cd "$work"
tar -xipf - --no-same-owner --warning=no-timestamp
[[ -e whole ]] || fail "the data was cut short"
{sync}
rename() {{
    if [[ ${{2%/*}} == "$folder" ]]; then mv -fT -- "$1" "$2"; return; fi
    local near=${{2%/*}}/${{work##*/}}~  # this may be another file system, to which mv copies
    mv -T -- "$1" "$near" || {{ rm -rf -- "$near"; exit 1; }}
    mv -fT -- "$near" "$2" || {{ mv -T -- "$near" "$1"; return 1; }}
}}
publish() {{
    if [[ ! -d $1 || ! -d $2 ]]; then
        rename "$1" "$2" && return
        [[ -d $1 && -d $2 ]]  # another unit has just made it
    fi
    local each; for each in "$1"/*; do publish "$each" "$2/${{each##*/}}"; done
}}
land() {{ if [[ ! -d $1 && -d $2 ]]; then publish "$1" "$2/$3"; else publish "$1" "$2"; fi; }}
{lines}
"""
_LINK = """
[[ -e {source} ]] || fail {missing}
[[ ! {source} -ef {target} && ! {source} -ef {inside} ]] || exit 0
target={target}; mkdir -p -- "${{target%/*}}/"; ln -sfn -- {source} "$target"
"""


class _Unreachable(StagingError):
    pass


@dataclass(frozen=True)
class FileSystem:
    """A file system: this host's, or the one that `shell` logs in to."""

    host: str | None = None
    shell: tuple[str, ...] = field(default=(), compare=False)
    environment: Mapping[str, str] | None = field(default=None, compare=False, repr=False)

    def show(self, path: str) -> str:
        return f"{path!r} on {self.host}" if self.host else repr(path)

    def read(self, path: str) -> bytes:
        if not self.shell:
            with open(path, "rb") as file:
                return file.read()
        return self._output_of(f"cat -- {_quoted(path)}")

    def tail(self, path: str, most: int) -> tuple[bytes, int]:
        """The last `most` bytes of a regular file, and its size. Anything else counts as empty."""
        if self.shell:
            script = f'f={_quoted(path)}; [[ -f $f ]] || exit 0; wc -c <"$f"; tail -c {most} -- "$f"'
            size, _, data = self._output_of(script).partition(b"\n")
            return data, int(size or 0)
        if not os.path.isfile(path):
            return b"", 0
        with open(path, "rb") as file:
            file.seek(max(0, (length := file.seek(0, os.SEEK_END)) - most))
            return file.read(most), length

    def is_folder(self, path: str) -> bool:
        if not self.shell:
            return os.path.isdir(os.path.expanduser(path))
        return bool(self._output_of(f"[[ ! -d {_quoted(path)} ]] || echo yes"))

    def files_at(self, path: str) -> list[str] | None:
        """The relative names of a folder's files. A file has the one name "", and a missing path gives None."""
        if self.shell:
            found = self._output_of(f"find -L {_quoted(path)} -type f -printf '%P\\0' 2>/dev/null || :")
            return [os.fsdecode(name) for name in found.split(b"\0")[:-1]] or None
        path = os.path.expanduser(path)
        return list(files_in(path)) if os.path.isdir(path) else [""] if os.path.exists(path) else None

    def entries(self, folders: Sequence[str]) -> list[tuple[str, str, bool]]:
        """The files and folders directly in these folders: each one's folder and name, and whether it is a folder."""
        if not (self.shell and folders):
            paths = [(folder, os.path.expanduser(f"{folder}/")) for folder in folders]
            named = [(folder, path, name) for folder, path in paths for name in _names_in(path)]
            return [
                (folder, name, is_folder)
                for folder, path, name in named
                if (is_folder := os.path.isdir(path + name)) or os.path.isfile(path + name)
            ]
        script = "\n".join(
            f"find -L {_quoted(f'{folder}/')} -mindepth 1 -maxdepth 1 -printf '{number}/%y/%f\\0' 2>/dev/null || :"
            for number, folder in enumerate(folders)
        )
        found = _retrying(partial(self._output_of, script)).split(b"\0")[:-1]
        rows = [os.fsdecode(each).split("/") for each in found]
        return [(folders[int(number)], name, kind == "d") for number, kind, name in rows if kind in "fd"]

    def _output_of(self, script: str) -> bytes:
        return self.run(f"echo {_MARKER}; {script}").partition(f"{_MARKER}\n".encode())[2]

    def remove(self, paths: Sequence[str]) -> None:
        if self.shell:
            self.run(f"printf '%s\\0' {' '.join(map(_quoted, paths))} | xargs -0 rm -rf --")
        else:
            for path in paths:
                remove(path)

    def run(self, script: str) -> bytes:
        with _Script(self, script, subprocess.PIPE) as running:
            output = running.process.communicate()[0]
            _check(f"a command on {self.host} failed", [running])
        return output


LOCAL = FileSystem()


def copy_files(items: Iterable[Item], source: FileSystem, destination: FileSystem, stager: LocalStager) -> None:
    """Copy between two file systems, or within one. A broken connection is retried for about a minute."""
    folders = defaultdict(list)  # one connection serves all that go to one folder
    for item in items:
        if source == destination == LOCAL:
            stager.apply(Action.TRANSFER, item)
        else:
            folders[os.path.dirname(item.destination)].append(item)
    for folder, group in folders.items():
        _retrying(partial(_stream, group, folder, source, destination))


def _retrying(step: Callable[[], T]) -> T:
    for pause in _RETRY_DELAYS:
        try:
            return step()
        except _Unreachable:
            time.sleep(pause)
    return step()


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def apply_on(file_system: FileSystem, action: Action, item: Item) -> None:
    """COPY, LINK or MOVE on a pilot's file system, without its agent."""
    source, target = _quoted(item.source), _quoted(item.destination)
    inside = _quoted(f"{item.destination}/{item.name}")
    if file_system == LOCAL:
        LocalStager().apply(action, item)
    elif action is Action.LINK:
        missing = shlex.quote(f"{file_system.show(item.source)} does not exist")
        file_system.run(_LINK.format(source=source, target=target, inside=inside, missing=missing))
    # A folder that is copied onto itself would change while tar reads it.
    elif not file_system.run(f"[[ ! -d {source} || ! {source} -ef {target} ]] || echo {_MARKER}").count(
        _MARKER.encode()
    ):
        copy_files([item], file_system, file_system, LocalStager())
        if action is Action.MOVE:
            file_system.run(f"[[ {source} -ef {target} || {source} -ef {inside} ]] || rm -rf -- {source}")


def _stream(items: list[Item], folder: str, source: FileSystem, destination: FileSystem) -> None:
    offers, landings = [], []
    for number, item in enumerate(items):
        member, shown = f"{_MEMBER}{number}", shlex.quote(source.show(item.source))
        offers.append(f"offer {member} {_quoted(item.source)} {shown} {item.optional}")
        landings.append(f"land {member} {_quoted(item.destination)} {shlex.quote(item.name)}")
    pack = _PACK.format(lines="\n".join(offers), mark=_MARKER)
    sync = "find . -type f -exec sync {} +" if destination == LOCAL else ""  # the original may be removed next
    first = _quoted(items[0].destination)
    unpack = _UNPACK.format(lines="\n".join(landings), mark=_MARKER, folder=_quoted(folder), first=first, sync=sync)
    more = f" and {len(items) - 1} more" if len(items) > 1 else ""
    what = f"cannot transfer {source.show(items[0].source)}{more} to {destination.show(folder)}"
    if source == destination:  # the data need not travel
        with _Script(source, f"({pack}) | ({unpack})", subprocess.DEVNULL) as both:
            _check(what, [both], items)
        return
    with (
        _Script(destination, unpack, subprocess.DEVNULL) as receiver,
        _Script(source, pack, receiver.process.stdin) as sender,
    ):
        _check(what, [sender, receiver], items)


class _Script:
    """A bash script that has been started on one host. The rest of its stdin is data for the script."""

    def __init__(self, file_system: FileSystem, script: str, stdout: int | IO[bytes] | None) -> None:
        self.file_system = file_system
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        command = [*file_system.shell, shlex.join(_READ_SCRIPT)] if file_system.shell else _READ_SCRIPT
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=self._errors, env=file_system.environment
        )
        assert self.process.stdin is not None
        self._stdin = self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # its exit code will say why
            self._stdin.write(os.fsencode(_PRELUDE + script) + b"\0")
            self._stdin.flush()

    def __enter__(self) -> "_Script":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.wait()
        self._errors.close()

    def wait(self) -> int:
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()
        return self.process.wait()

    def error_lines(self) -> list[str]:
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 8192))
        return self._errors.read().decode(errors="replace").splitlines()


def _check(what: str, scripts: list[_Script], items: Sequence[Item] = ()) -> None:
    if not (failed := [script for script in scripts if script.wait()]):
        return
    lines = [script.error_lines() for script in failed]
    message = "; ".join(line.replace(_MARKER, "").strip() for each in lines for line in each[-2:] if line.strip())
    sources = {f"{_MEMBER}{number}": item.source for number, item in enumerate(items)}
    message = re.sub(rf"{_MEMBER}\d+", lambda member: sources.get(member[0], member[0]), message)
    if any(script.file_system.shell and script.wait() == _UNREACHABLE for script in failed):
        raise _Unreachable(f"{what}: {message or 'the connection broke'}")
    if missing := [line for line in lines[0] if _MARKER in line and line.endswith("does not exist")]:
        raise StagingError(missing[0].partition(_MARKER)[2])
    raise StagingError(f"{what}: {message or f'exit code {failed[0].wait()}'}")


def _quoted(path: str) -> str:
    return f'"$HOME"{shlex.quote(path[1:])}' if path == "~" or path.startswith("~/") else shlex.quote(path)
