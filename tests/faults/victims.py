"""Finds the processes that were started under one PILOT_HOME, by their part in a Session."""

import contextlib
from collections import defaultdict

import psutil

from tests.support import processes_of

_PAIRS = {"pilot.service": ("parent", "service"), "pilot.agent": ("supervisor", "agent")}


def roles(home):
    """The running "parent", "service", "supervisor" and "agent" processes. In each pair the first forks the second."""
    modules = {}
    for process in processes_of(home):
        with contextlib.suppress(psutil.Error):
            if module := next((word for word in process.cmdline()[:4] if word in _PAIRS), None):
                modules[process.pid] = process, process.ppid(), module
    found = defaultdict(list)
    for process, parent, module in modules.values():
        if parent in modules and modules[parent][2] == module:
            found[_PAIRS[module][0]].append(modules[parent][0])
            found[_PAIRS[module][1]].append(process)
    return found
