"""CPython's own tests of `ProcessPoolExecutor`, run against the Executor where the interpreter has them."""

import importlib.util
import os
import sys
import unittest
from pathlib import Path

import pytest

import pilot

PACKAGE = "test.test_concurrent_futures"
DEBIAN_FILE = Path("/usr/lib/python{}.{}/test/test_concurrent_futures.py".format(*sys.version_info))


def is_installed():
    return bool(importlib.util.find_spec("test") and importlib.util.find_spec(PACKAGE))


if not is_installed() and not DEBIAN_FILE.exists():
    assert not os.environ.get("CI"), "CPython's test package is missing"
    pytest.skip("this interpreter lacks CPython's test package", allow_module_level=True)


def part(name):
    """In Debian's Python 3.11 the package is still one module. Another build loads that by its path."""
    if is_installed():
        whole = importlib.import_module(PACKAGE)
        return importlib.import_module(f"{PACKAGE}.{name}") if hasattr(whole, "__path__") else whole
    if DEBIAN_FILE.stem not in sys.modules:
        spec = importlib.util.spec_from_file_location(DEBIAN_FILE.stem, DEBIAN_FILE)
        spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
    return sys.modules[DEBIAN_FILE.stem]


CLASSES = {
    "test_as_completed": ["AsCompletedTests"],
    "test_wait": ["WaitTests"],
    "test_init": ["InitializerMixin", "FailingInitializerMixin"],
    "test_process_pool": ["ProcessPoolExecutorTest"],
    "test_shutdown": ["ProcessPoolShutdownTest"],
    "test_deadlock": ["ExecutorDeadlockTest"],
}
NOT_RUN = {
    "they use private parts of the standard pool": """
        killed_child traceback saturation idle_process_reuse_one idle_process_reuse_multiple max_tasks_per_child
        max_tasks_per_child_defaults_to_spawn_context python_finalization_error processes_terminate
        context_manager_shutdown del_shutdown shutdown_no_wait shutdown_deadlock_pickle
        gh105829_should_not_deadlock_if_wakeup_pipe_full
    """,
    "they import the pool from `concurrent.futures` in a new interpreter": """
        interpreter_shutdown submit_after_interpreter_shutdown hang_gh83386
    """,
    "a call that cannot be pickled is refused by `submit`": "error_at_task_pickle",
    "`sys.exit()` in a call does not end the script": """
        exit_during_func_exec_on_worker exit_during_result_pickle_on_worker
    """,
    "a value that cannot be loaded fails only its call, with that error": """
        error_at_task_unpickle error_during_result_unpickle_in_result_handler
    """,
}


class OnPilot(part("util").ProcessPoolSpawnMixin):
    executor_type = pilot.Executor


def cases():
    left_out = {f"test_{name}" for names in NOT_RUN.values() for name in names.split()}
    for module, names in CLASSES.items():
        for name in names:
            tests = getattr(part(module), name)
            for method in sorted({each for each in dir(tests) if each.startswith("test_")} - left_out):
                yield pytest.param(tests, method, id=f"{name}.{method}")


@pytest.mark.filterwarnings("ignore:cores=")
@pytest.mark.parametrize(("tests", "method"), list(cases()))
def test_standard(tests, method):
    # Without the suite's BaseTestCase, which reaps every child process of this one.
    case = type(tests.__name__, (tests, OnPilot, unittest.TestCase), {"__module__": tests.__module__})
    case(method).debug()
