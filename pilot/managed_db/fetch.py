"""Find a `mongod`, fetching conda-forge's build if the machine has none."""

import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from pilot.model.errors import PilotException
from pilot.system.state_folder import private_folder

_SERIES = "8.0"


def find_mongod(fetch: bool = True) -> Path:
    """The `mongod` on PATH, else the one in the user's cache folder, which is fetched on first use."""
    if found := shutil.which("mongod"):
        return Path(found).absolute()
    prefix = platformdirs.user_cache_path("pilot") / f"mongodb-{_SERIES}-{os.uname().machine}"
    if not _is_complete(prefix):
        if not fetch:
            raise PilotException(
                f"There is no mongod on PATH or in {prefix}. Install MongoDB, "
                "or run `python -m pilot.managed_db.fetch`."
            )
        fetch_package(f"mongodb {_SERIES}.*", prefix)
    return prefix / "bin" / "mongod"


def require_extra(module: str, purpose: str) -> None:
    """Refuse, naming the `managed` extra, if `module` is not installed."""
    if importlib.util.find_spec(module) is None:
        raise PilotException(f"{purpose} needs the 'managed' extra. Run: pip install 'pilot-jobs[managed]'")


def fetch_package(spec: str, prefix: Path) -> None:
    """Install a conda-forge package in `prefix`, once, however many callers race or are interrupted."""
    require_extra("rattler", f"Fetching {spec!r}")
    with open(private_folder(prefix.parent) / f"{prefix.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_complete(prefix):
            return
        # Packages have their prefix written into them, so they cannot be installed aside and renamed.
        shutil.rmtree(prefix, ignore_errors=True)
        print(f"Fetching {spec} from conda-forge into {prefix}", file=sys.stderr)
        # A process of its own keeps rattler's threads and event loop out of the caller's. It shares the
        # lock, so that nobody starts over while it outlives a killed caller.
        command = [sys.executable, "-P", "-m", "pilot.managed_db.fetch", spec, str(prefix)]
        done = subprocess.run(command, capture_output=True, text=True, pass_fds=[lock.fileno()])
        if not _is_complete(prefix):
            cause = done.stderr.strip()[-1000:] or f"exit code {done.returncode}"
            raise PilotException(
                f"Could not fetch {spec!r} from conda-forge: {cause}\nCheck the network, or put the program on PATH."
            )


def _is_complete(prefix: Path) -> bool:
    return (prefix / ".complete").exists()


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    downloads = prefix / ".downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    shutil.rmtree(downloads)
    (prefix / ".complete").touch()


def _main(arguments: list[str]) -> None:
    """With no arguments, print where `mongod` is. With a spec and a prefix, install that package."""
    import asyncio

    try:
        if arguments:
            asyncio.run(_install(arguments[0], Path(arguments[1])))
        else:
            print(find_mongod())
    except Exception as error:  # rattler's errors share no base class
        sys.exit(str(error))


if __name__ == "__main__":
    _main(sys.argv[1:])
