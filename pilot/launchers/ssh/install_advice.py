"""The command that puts this same version of Pilot on another host."""

import json
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import distribution


def install_command(ssh: Sequence[str], pip_install: str) -> str:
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
