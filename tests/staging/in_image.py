"""Functions for workers whose Python has no pytest."""

import importlib.util
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pilot


def look(number):

    import only_here

    Path(f"made{number}").write_text(os.environ["OVERRULED"])
    return os.getpid(), only_here.WHERE, os.environ["CUDA_VISIBLE_DEVICES"], importlib.util.find_spec("pytest")


def fan_out():

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(abs, [-1]), pilot.task(abs).distribute(-2).result(), os.path.isdir(os.environ["PILOT_HOME"])


def linger():
    try:
        Path("lingering").touch()
        time.sleep(999)
    finally:
        print(Path("/etc/image").read_text(), end="")


def tool():
    return os.getpid(), os.environ.get("TOOL")


def activated():

    return sys.prefix, importlib.util.find_spec("pytest")
