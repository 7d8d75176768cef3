"""What `pilot join`, `pilot install` and `pilot doctor --on` do with other hosts."""

import contextlib
import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from pilot.client.api.job_size import sized
from pilot.client.api.joining import Joined, Joiner
from pilot.client.connection.addresses import resolve_address
from pilot.client.describe.descriptions import ComputeUnitDescription
from pilot.client.describe.resources import Resources
from pilot.client.submit.containers import check_image
from pilot.client.submit.drafts import Template
from pilot.launchers import launcher_class
from pilot.launchers.ssh import installing
from pilot.launchers.ssh.shell import Shell, is_over_ssh, ssh_prefix
from pilot.model.errors import BadParameter
from pilot.model.records import PilotSpec
from pilot.store.address import Address

__all__ = ["Joined", "install", "join", "kind_of", "lacks_folder", "require_image", "sized"]


def join(
    session: str,
    description: Mapping[str, Any] | None = None,
    database_url: str | None = None,
    database_name: str | None = None,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    on_active: Callable[[Joined], None] = lambda pilot: None,
) -> Joined:
    """Make this host, or the nodes of the batch job around this process, a pilot of a Session's UnitManagers.

    This returns how the pilot has ended, which it does when it is idle, or in good order once `should_stop()` is true.
    Raises DoesNotExist for an unknown Session, BadParameter for a closed one, and DatabaseError for an absent store.
    """
    joiner = Joiner(resolve_address(database_url, database_name), session, description or {})
    with contextlib.closing(joiner):
        return joiner.run(should_stop, on_active)


def install(description: Mapping[str, Any], packages: Iterable[str] = ()) -> str:
    """Copy Pilot and these other installed packages to the ssh host of a pilot's description.

    Returns the path of the Python that has them. Raises BadParameter if the host's platform or Python does not match.
    """
    if not is_over_ssh((spec := _spec(description)).resource):
        raise BadParameter(f"{spec.resource!r} names no host to install on. Write ssh://[user@]host[:port].")
    return installing.install(spec, list(packages), os.environ)


def kind_of(description: Mapping[str, Any]) -> Literal["local", "host", "job", "allocation"]:
    """Whether such a pilot is on this machine, on another host, a new batch job, or the job around this process."""
    spec = _spec(description)
    if spec.resource == "allocation":
        return "allocation"
    return "local" if spec.local else "job" if launcher_class(spec.resource).batch else "host"


def lacks_folder(description: Mapping[str, Any], folder: str) -> bool:
    """Whether such a pilot is behind ssh, on a host where this folder cannot be entered."""
    if not is_over_ssh((spec := _spec(description)).resource):
        return False
    return Shell(os.environ, ssh_prefix(spec)).run(f"cd -- {shlex.quote(folder)} &>/dev/null || echo no") == "no"


def require_image(description: Mapping[str, Any], unit: Mapping[str, Any]) -> None:
    """Raise BadParameter if it is known here that such a pilot would not find the unit's `container`."""
    check_image([_spec(description)], Template(ComputeUnitDescription.checked(unit)))


def _spec(description: Mapping[str, Any]) -> PilotSpec:
    with warnings.catch_warnings(action="ignore"):  # They concern a pilot that is really started.
        return Resources().spec(description, Address("mongodb://"))
