"""The command that puts this same version of Pilot on another host."""

import json
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import distribution

VENV = "~/.local/share/pilot/venv"  # where the advice has pip install it
INSTALLED = "~/.local/share/pilot/current"  # a link to the environment that `pilot install` made last


def pip_advice(ssh: Sequence[str], python: str | None) -> str:
    """How to install it for `python`, or in a new environment, on a host that reaches an index."""
    install = f"{python} -m pip install" if python else f"python3 -m venv {VENV} && {VENV}/bin/pip install"
    command = _install_command([word for word in ssh if not word.startswith(("-o", "-T"))], install)
    return f"With the internet and Python 3.11 or later on {ssh[-1]}, pip can install Pilot there:\n  {command}"


def _install_command(ssh: Sequence[str], pip_install: str) -> str:
    """`pip_install` is the remote host's command, without its package."""
    own = distribution("pilot-jobs")
    origin = json.loads(own.read_text("direct_url.json") or "null")
    if origin is None:
        return shlex.join([*ssh, f"{pip_install} pilot-jobs=={own.version}"])
    # It came from a folder, a wheel or a repository, so an index may not have it. A wheel is built here and sent over.
    source, wheel = origin["url"], f"pilot_jobs-{own.version}-py3-none-any.whl"
    if "vcs_info" in origin:
        source = f"{origin['vcs_info']['vcs']}+{source}@{origin['vcs_info']['commit_id']}"
    build = shlex.join([sys.executable, "-m", "pip", "wheel", "--no-deps", source])
    return f"{build} && {shlex.join([*ssh, f'cat > {wheel} && {pip_install} ./{wheel}'])} < {wheel}"
