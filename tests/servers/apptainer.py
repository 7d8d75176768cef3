"""Apptainer from conda-forge, and images that need no registry. As a program, this module fetches and builds them.

`busybox` has a shell but no bash. `python` also has this interpreter, its standard library and the module `only_here`.
Each is a folder and a `.sif`. A user who cannot open /dev/fuse can run only the folders.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from pilot.managed_db.fetch import fetch_package

_TOOLS = (Path(__file__).parents[2] / ".tools").resolve()
BIN, IMAGES = _TOOLS / "apptainer/bin", _TOOLS / "images"
_LEFT_OUT = ("test", "site-packages", "idlelib", "ensurepip", "config-*", "*.opt-?.pyc")
_FOR_WHEELS = ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libgcc_s.so.1", "libstdc++.so.6")


@functools.cache
def missing():
    """Why this machine cannot run the images, or None."""
    if not (IMAGES / ".complete").exists():
        return "No container images here: apt-get install busybox-static, and make .tools/images"
    done = subprocess.run([BIN / "apptainer", "exec", "--userns", IMAGES / "busybox", "true"], capture_output=True)
    return f"Apptainer needs user namespaces: {done.stderr.decode()}" if done.returncode else None


def can_mount():
    return os.access("/dev/fuse", os.R_OK | os.W_OK)


def image(name):
    """The `.sif` if this user can run it, or else the folder."""
    return IMAGES / (f"{name}.sif" if can_mount() else name)


def build():
    fetch_package("apptainer 1.4.*", BIN.parent)
    shutil.rmtree(IMAGES, ignore_errors=True)
    for name in ("busybox", "python"):
        _add_busybox(root := IMAGES / "files" / name)
        if name == "python":
            _add_python(root)
        environment = os.environ | {"PATH": f"{os.environ['PATH']}:{BIN}"}
        # Apptainer adds the scripts that set a container's variables, so it builds the folder too.
        for target in ([IMAGES / f"{name}.sif"], ["--sandbox", IMAGES / name]):
            subprocess.run([BIN / "apptainer", "--silent", "build", *target, root], check=True, env=environment)
    shutil.rmtree(IMAGES / "files")
    (IMAGES / ".complete").touch()


def _add_busybox(root):
    for folder in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    busybox = shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    for name, text in {"passwd": "", "group": "", "image": f"{root.name}\n"}.items():
        (root / "etc" / name).write_text(text)
    # Published images set such variables, and a unit's own must overrule them.
    variables = "export FROM_IMAGE=yes OVERRULED=image OMP_NUM_THREADS=64 CUDA_VISIBLE_DEVICES=all\n"
    (root / ".singularity.d/env/90-environment.sh").write_text(variables)


def _add_python(root):
    library = root / f"usr/local/lib/python{sysconfig.get_python_version()}"
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=shutil.ignore_patterns(*_LEFT_OUT))
    (library / "only_here.py").write_text("WHERE = 'in the image'\n")
    for folder in ("usr/local/bin", "usr/lib"):
        (root / folder).mkdir()
    shutil.copy(python := os.path.realpath(sys.executable), root / "usr/local/bin/python3")
    linked = subprocess.run(["ldd", python, *library.glob("lib-dynload/*.so")], capture_output=True, text=True).stdout
    libraries = {Path(path) for path in re.findall(r"=> (/\S+)", linked)}
    system = next(path.parent for path in libraries if path.name == "libc.so.6")
    for path in libraries.union(system / name for name in _FOR_WHEELS):
        shutil.copy(path, root / "usr/lib")
    loader = re.search(r"^\s+/(\S+) \(", linked, re.MULTILINE)[1]
    (root / loader).parent.mkdir(exist_ok=True)
    shutil.copy(f"/{loader}", root / loader)


if __name__ == "__main__":
    build()
