"""Builds and installs wheels of the release and of the checkout, without a network."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

from tests.servers import require
from tests.test_examples import ROOT, output_of

RELEASE = "a1cb7e7"
PACKAGED = ("pilot", "agent", "schedulers", "pyproject.toml", "README.md")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index"]


def copy_release(source):
    """Write the released files, from the git history, into a new folder."""
    advice = f"The commit {RELEASE} is not in the git history here: install git, and run git fetch --unshallow"
    require(None if shutil.which("git") else advice)
    git = ["git", "-c", f"safe.directory={ROOT}"]  # CI runs as root, in a clone that may be another user's
    archive = subprocess.run([*git, "archive", RELEASE, *PACKAGED], cwd=ROOT, capture_output=True)
    require(archive.returncode and f"{advice}. {archive.stderr.decode()}")
    source.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)


def copy_checkout(source):
    """Write the checkout's files into a new folder."""

    def not_packaged(folder, names):
        return [name for name in names if name == "__pycache__" or (folder == str(ROOT) and name not in PACKAGED)]

    shutil.copytree(ROOT, source, ignore=not_packaged)


def build_wheel(copy, folder):
    """Leave a wheel in `folder`, and no source that an installation could rely on."""
    copy(source := folder / "source")
    output_of([*PIP, "wheel", *OFFLINE, "--no-build-isolation", source], folder)
    shutil.rmtree(source)


def install(wheel, environment):
    """Install a wheel into a virtual environment, which is made if need be, and give its site-packages."""
    if not environment.exists():
        venv.create(environment, symlinks=True)
    (site,) = environment.glob("lib/*/site-packages")
    borrowed = site / "dependencies.pth"
    borrowed.unlink(missing_ok=True)  # or pip would see the checkout's installation
    output_of([*PIP, "--python", environment / "bin/python", "install", "--force-reinstall", *OFFLINE, wheel], site)
    # This lends it the dependencies. Python runs no .pth file of a folder that it finds so, such as the checkout's.
    borrowed.write_text("\n".join(path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")))
    return site
