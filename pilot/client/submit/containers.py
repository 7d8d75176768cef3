"""Refuses a unit with `container` if it is known here that no pilot of its manager could run it."""

import os
import shutil

from pilot.client.connection.connection import Connection
from pilot.launchers.environment import SubmitEnvironment
from pilot.model.errors import BadParameter
from pilot.model.records import PilotSpec

from .drafts import Template


def check_container(connection: Connection, manager: str, template: Template) -> None:
    mirror = connection.mirror
    specs = [each.spec for each in mirror.pilot_records() if each.live and manager in each.serves]
    specs += [rule.spec for rule in mirror.managers[manager].rules]
    check_image(specs, template)
    if not (_sees_this_host(specs, template) and all(spec.local for spec in specs)):
        return
    paths = (SubmitEnvironment.load(spec.origin).environment.get("PATH") for spec in specs)
    if not any(shutil.which("apptainer", path=path) for path in paths):
        raise BadParameter(
            "A unit has a container, and there is no apptainer on its pilot's PATH. Install it, or load its module "
            "before the pilot is started."
        )


def check_image(specs: list[PilotSpec], template: Template) -> None:
    if template.image is None or not _sees_this_host(specs, template):
        return
    image, are_local = os.path.expanduser(template.image), all(spec.local for spec in specs)
    # An earlier unit may build the image, and a cluster's nodes may have a folder that this host lacks.
    may_appear = template.parents or template.declared or not (are_local or os.path.isdir(os.path.dirname(image)))
    if not (may_appear or os.path.exists(image)):
        raise BadParameter(f"The container image {image} does not exist. Make it with `apptainer pull` or `build`.")


def _sees_this_host(specs: list[PilotSpec], template: Template) -> bool:
    """Whether the unit would find what is here now: it is not behind ssh, and no lines of the user run before it."""
    is_prepared = "pre_exec" in template.chosen or any(spec.pre_bootstrap for spec in specs)
    return bool(specs) and not is_prepared and not any("://" in spec.resource for spec in specs)
