"""The reason for a program that cannot start names the true cause, however the program is started."""

import subprocess
import sys
from pathlib import Path

from pilot import FAILED
from tests.faults.tools import require_namespaces

TRUE = Path("/bin/true").read_bytes()
PROGRAMS = {
    "crlf": (b"#!/bin/sh\r\necho ok\r\n", "Windows line end"),
    "crlf_env": (b"#!/usr/bin/env sh\r\necho ok\r\n", "Windows line end"),
    "marked": (b"\xef\xbb\xbf#!/usr/bin/env python\nprint('ok')\n", "byte-order mark"),
    "no_interpreter": (b"#!/no/such/python\n", "interpreter '/no/such/python', which does not exist"),
    "none_on_path": (b"#!/usr/bin/env nosuchpython\n", "interpreter 'nosuchpython', which is not on the unit's PATH"),
    "folder_as_interpreter": (b"#!/usr\n", "interpreter '/usr', but it is a folder"),
    "no_loader": (TRUE.replace(b"/ld-", b"/no-", 1), "needs the loader"),
    "foreign": (TRUE[:18] + b"\x14\x00" + TRUE[20:], "built for PowerPC"),
}


def program(folder, name, content):
    (folder / name).write_bytes(content)
    (folder / name).chmod(0o755)
    return str(folder / name)


def test_each_cause_is_named_for_each_way_to_start(manager, tmp_path):
    cases = []
    for name, (content, cause) in PROGRAMS.items():
        path = program(tmp_path, name, content)
        ways = [
            {"executable": path},
            {"executable": name, "environment": {"PATH": f"{tmp_path}:/usr/bin:/bin"}},
            {"executable": path, "pre_exec": ["true"]},
            {"command": f"echo first; ./{name} --flag", "cwd": tmp_path},
            {"command": "true", "pre_exec": [path]},
        ]
        cases += [(way, cause) for way in ways]
    cases += [
        ({"executable": str(tmp_path)}, "it is a folder"),
        ({"executable": "no-such-program"}, "No such file or directory. Give an absolute path"),
        ({"executable": "true", "cwd": "/no/such"}, "its working folder /no/such does not exist"),
        ({"function": abs, "args": [1], "cwd": "/no/such"}, "its working folder /no/such does not exist"),
        ({"command": f"cat {tmp_path}/crlf; no-such-program"}, "no-such-program: command not found"),
    ]
    units = manager.submit_units([way for way, _ in cases])
    assert set(manager.wait_units()) == {FAILED}
    assert [
        (way, unit.reason) for (way, cause), unit in zip(cases, units, strict=True) if cause not in unit.reason
    ] == []


def test_a_noexec_mount_is_named(tmp_path):
    require_namespaces()
    ask = (
        "from pilot.agent.commands.diagnosis import why_not_started; "
        f"print(why_not_started('./true', PermissionError(13, ''), {str(tmp_path)!r}, ''))"
    )
    lines = 'mount -t tmpfs -o noexec none "$0" && cp /bin/true "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", lines, tmp_path, sys.executable, "-c", ask]
    assert "mounted with noexec" in subprocess.check_output(command, text=True)
