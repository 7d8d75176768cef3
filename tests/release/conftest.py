import fcntl
import os
import shutil

import pytest

from .installing import build_wheel, copy_checkout, copy_release, install


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, fill)` gives a folder that `fill` has filled, once for all processes of this test run."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared

    def filled(name, fill):
        folder, complete = shared / name, shared / f"{name}.complete"
        with open(shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                complete.touch()
        return folder

    return filled


@pytest.fixture(scope="session")
def todays_wheel(once):
    return next(once("todays-wheel", lambda folder: build_wheel(copy_checkout, folder)).glob("*.whl"))


@pytest.fixture(scope="session")
def released_wheel(once):
    return next(once("released-wheel", lambda folder: build_wheel(copy_release, folder)).glob("*.whl"))


@pytest.fixture(scope="session")
def released_python(once, released_wheel):
    """An interpreter that has the release installed."""
    return once("release", lambda folder: install(released_wheel, folder / "environment")) / "environment/bin/python"
