"""Finds out why a program cannot be started. The system says "No such file" for most causes. These functions block."""

import codecs
import contextlib
import errno
import os
import re
import shutil
import struct
import sys
from collections.abc import Iterable

_HEAD_BYTES = 4096
_MAX_INTERPRETERS = 4  # Linux follows this many scripts that name a script as their interpreter.
_MAX_SUSPECTS = 50
_PT_INTERP = 3
_MACHINES = {3: "x86", 20: "PowerPC", 21: "64-bit PowerPC", 40: "ARM", 62: "x86-64", 183: "ARM64", 243: "RISC-V"}
_OTHER_SYSTEMS = {b"MZ": "Windows", b"\xcf\xfa\xed\xfe": "macOS", b"\xca\xfe\xba\xbe": "macOS"}
_WORD = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s;&|()<>`'"]+)""")
_SHELL_COMPLAINT = re.compile(r"([^:\n]+): (?:cannot execute|Permission denied|[^:\n]+: bad interpreter|line 1: )")
_CANNOT_EXECUTE = (126, 127)
_ADVICE = {
    errno.ENOENT: "Give an absolute path, or one on the pilot's PATH; a relative one starts from {folder}",
    errno.EACCES: "Make it executable (chmod +x)",
    errno.ENOEXEC: "A script needs a first line such as #!/bin/bash",
}


def why_not_started(program: str, error: OSError, folder: str, search_path: str) -> str:
    """The reason for a spawn that has failed."""
    cause = None
    with contextlib.suppress(OSError):
        cause = folder_fault(folder) or _fault(_locate(program, folder, search_path), folder, search_path)
    if cause is None:
        cause = f"{error.strerror}. {_ADVICE.get(error.errno or 0, '').format(folder=folder)}".rstrip(". ")
    return f"{program!r} cannot be started: {cause}"


def why_shell_failed(code: int, stderr: bytes, lines: Iterable[str], folder: str, search_path: str) -> str | None:
    """The reason, if a shell, `env` or an MPI launcher has failed because it could not start a program.

    `lines` are the unit's executable and shell lines. A file in them is blamed only if `stderr` points to it too.
    """
    said = os.fsdecode(stderr[-2000:])
    if code not in _CANNOT_EXECUTE and "\ufeff#!" not in said:  # A shell reads a file with that mark as its own script.
        return None
    suspects = [name.strip() for name in _SHELL_COMPLAINT.findall(said)]
    for line in lines:
        suspects += [line, *("".join(groups) for groups in _WORD.findall(line))]
    for word in list(dict.fromkeys(suspects))[:_MAX_SUSPECTS]:
        if "\0" in word or not os.path.isfile(path := _locate(word, folder, search_path)):
            continue
        interpreter = _interpreter(_head(path))
        named = f"{os.path.basename(word)}: " in said or (interpreter and "env: " in said and interpreter[-1] in said)
        with contextlib.suppress(OSError):
            if named and os.stat(path).st_mode & 0o111 and (cause := _fault(path, folder, search_path)):
                return f"{word!r} cannot be started: {cause}"
    return None


def folder_fault(folder: str) -> str | None:
    """Why a unit cannot run in `folder`, if it cannot."""
    try:
        os.stat(os.path.join(folder, "."))
    except FileNotFoundError:
        return f"its working folder {folder} does not exist on {os.uname().nodename}"
    except OSError as error:
        return f"its working folder {folder} cannot be entered: {error.strerror}"
    return None


def _locate(program: str, folder: str, search_path: str) -> str:
    """The file that the name means, or "" if there is none on the search path."""
    if "/" in program:
        return os.path.join(folder, program)
    folders = os.pathsep.join(os.path.join(folder, each) for each in search_path.split(os.pathsep))
    return shutil.which(program, path=folders) or shutil.which(program, os.F_OK, folders) or ""


def _fault(path: str, folder: str, search_path: str, depth: int = 0) -> str | None:
    """What is wrong with a program that exists."""
    if os.path.isdir(path):
        return "it is a folder"
    if os.path.islink(path) and not os.path.exists(path):
        return f"it is a link to {os.readlink(path)}, which does not exist"
    if not os.path.isfile(path):
        return None
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        return (
            "its file system is mounted with noexec. Move it to another, or give it to its interpreter as an argument"
        )
    if not os.access(path, os.X_OK):
        return "it is not executable. Make it so (chmod +x)"
    head = _head(path)
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "its first line begins with a byte-order mark, which hides the #!. Save it as UTF-8 without one"
    if head.startswith(b"\x7fELF"):
        return _elf_fault(head)
    if not (interpreter := _interpreter(head)):
        system = next((name for magic, name in _OTHER_SYSTEMS.items() if head.startswith(magic)), None)
        return system and f"it is a program for {system}, not for Linux"
    if head.partition(b"\n")[0].endswith(b"\r"):
        return "its first line has a Windows line end (CRLF). Convert the file, for example with dos2unix"
    return _interpreter_fault(interpreter, folder, search_path, depth) if depth < _MAX_INTERPRETERS else None


def _interpreter_fault(interpreter: list[str], folder: str, search_path: str, depth: int) -> str | None:
    for position, name in enumerate(interpreter):
        path = _locate(name, folder, search_path) if position else os.path.join(folder, name)
        if not os.path.lexists(path):
            where = "is not on the unit's PATH" if position and "/" not in name else "does not exist"
            return f"its first line names the interpreter {name!r}, which {where} on {os.uname().nodename}"
        if (cause := _fault(path, folder, search_path, depth + 1)) is not None:
            return f"its first line names the interpreter {name!r}, but {cause}"
    return None


def _interpreter(head: bytes) -> list[str]:
    """The program that a script's first line names and, if that is `env`, the program that `env` looks for."""
    words = os.fsdecode(head[2:].partition(b"\n")[0]).split(maxsplit=1) if head.startswith(b"#!") else []
    if len(words) < 2 or os.path.basename(words[0]) != "env":
        return words[:1]
    if not words[1].startswith("-"):
        return [words[0], words[1].strip()]  # Linux passes the rest of the line as one argument.
    return [words[0], *[word for word in words[1].split() if word[0] != "-" and "=" not in word][:1]]


def _elf_fault(head: bytes) -> str | None:
    order, wide = "<" if head[5:6] == b"\1" else ">", head[4:5] == b"\2"
    try:
        (machine,), (own,) = (
            struct.unpack_from(f"{order}H", head, 18),
            struct.unpack_from("H", _head(sys.executable), 18),
        )
        if machine != own:
            built_for = _MACHINES.get(machine, "another processor")
            return f"it is built for {built_for}, but the architecture of this node is {os.uname().machine}"
        table, size, count = struct.unpack_from(order + ("32xQ14xHH" if wide else "28xI10xHH"), head)
        for entry in range(table, table + size * count, size or 1):
            kind, start, length = struct.unpack_from(order + ("I4xQ16xQ" if wide else "II8xI"), head, entry)
            loader = os.fsdecode(head[start : start + length].partition(b"\0")[0]) if kind == _PT_INTERP else ""
            if loader and not os.path.exists(loader):
                return f"it needs the loader (ELF interpreter) {loader}, which does not exist. Build it for this system"
    except struct.error:
        pass
    return None


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""
