"""Checks a pilot's `sandbox` and `scratch`, as far as that is possible before the pilot starts."""

import os
from typing import Any

from pilot.model.errors import BadParameter
from pilot.system.paths import expand_variables, variables_in

# Batch systems and sites set these for each job, to a folder on each node's own disk.
_OF_A_NODE = ("TMPDIR", "TMP", "TEMP", "SLURM_TMPDIR", "PBS_JOBFS", "LOCAL_SCRATCH", "__LSF_JOB_TMPDIR__")
_USE_SCRATCH = "To run on a node's own disk, give that as the pilot's `scratch`, and give units scratch=True."


def checked_folders(fields: dict[str, Any], is_local: bool, is_remote: bool) -> dict[str, str]:
    """Those of the two fields that are set, as the launcher and the agents are to get them."""
    checked = {}
    if "sandbox" in fields:
        checked["sandbox"] = _sandbox(fields["sandbox"], is_local, is_remote)
    if (scratch := fields.get("scratch")) is not None:
        if not scratch.startswith(("/", "~", "$")):
            if not is_local:
                raise BadParameter(f"scratch={scratch!r} must be an absolute path, or begin with ~ or a variable.")
            scratch = os.path.abspath(scratch)
        if is_local and not fields.get("pre_bootstrap"):
            _require_writable(scratch)
        checked["scratch"] = scratch
    return checked


def _sandbox(path: str, is_local: bool, is_remote: bool) -> str:
    if not (variables := variables_in(path)):
        return path
    if not is_local and (of_a_node := [name for name in variables if name in _OF_A_NODE]):
        problem = f"${of_a_node[0]} differs from node to node, and all hosts must see the sandboxes."
    elif is_remote:
        problem = "variables of another host are not known here. Write the path out, or begin it with ~/."
    else:
        try:
            return expand_variables(path, os.environ)
        except ValueError as error:
            if os.path.isdir(path):  # The dollar sign is part of its name.
                return path
            problem = f"{error} here."
    raise BadParameter(f"sandbox={path!r} cannot be used: {problem} {_USE_SCRATCH}")


def _require_writable(scratch: str) -> None:
    try:
        folder = os.path.abspath(expand_variables(scratch, os.environ))
    except ValueError as error:
        raise BadParameter(
            f"scratch={scratch!r} cannot be used: {error}. Write ${{NAME:-/tmp}} for a default."
        ) from None
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise BadParameter(f"scratch={scratch!r} cannot be used: {folder} is not a folder that you may write to.")
