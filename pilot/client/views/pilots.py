"""What is shown of a pilot."""

import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from pilot.launchers import Launch, launcher_for
from pilot.launchers.start_failure import conceal
from pilot.model import history
from pilot.model.records import Manager, Pilot
from pilot.model.states import FINAL


class Capacity(NamedTuple):
    """What a pilot's agents have reported, summed over its nodes. All are 0 until they have reported."""

    cores: int
    memory: int
    gpus: int


def capacity(pilot: Pilot) -> Capacity:
    nodes = pilot.nodes
    return Capacity(sum(n.cores for n in nodes), sum(n.memory for n in nodes), sum(len(n.gpus) for n in nodes))


def warnings_of(pilot: Pilot) -> list[str]:
    """A sentence for each of its nodes that was set aside or lost, and for a job that has yet to be cancelled."""
    found = [f"The node {node.host} was set aside: {node.set_aside.reason}" for node in pilot.nodes if node.set_aside]
    for node in pilot.nodes:
        if node.ending is not None and (pilot.live or not node.ending.orderly):
            found.append(f"The node {node.host or node.index} of {pilot.uid} was lost: {node.ending.reason}")
    if pilot.abandoned:
        job = f"The job {pilot.job}" if pilot.job else "The job"
        found.append(f"{job} of {pilot.uid} may still run. It is cancelled as soon as it can be reached.")
    return found


def live_log(launch: Launch) -> str:
    """The end of the log of a pilot that has not ended. Secrets are concealed, as in the log that is stored later."""
    with contextlib.closing(launcher_for(launch)) as launcher:
        return conceal(launcher.log(), launch.address)


def stop_time(pilot: Pilot) -> float | None:
    return history.last_time(pilot.history) if pilot.state in FINAL else None


def time_left(pilot: Pilot) -> float | None:
    """Seconds until the pilot's runtime ends, or None if it has no limit, has not started or has ended."""
    return None if pilot.ends_at is None or pilot.state in FINAL else max(0.0, pilot.ends_at - time.time())


def is_served(manager: Manager, pilots: Iterable[Pilot]) -> bool:
    """Whether the manager has a live pilot, or an autoscaler that can start one."""
    has_pilot = any(pilot.live and manager.uid in pilot.serves for pilot in pilots)
    return has_pilot or any(rule.can_launch for rule in manager.rules)


def next_description(pilots: Iterable[Pilot]) -> dict[str, Any]:
    """The fields of the pilot that a retry starts: those of the last, unless that joined from a host by itself."""
    started = [pilot for pilot in pilots if not resource_label(pilot).startswith("joined:")]
    return dict(json.loads(max(started, key=lambda pilot: pilot.order).spec.description)) if started else {}


def resource_label(pilot: Pilot) -> str:
    """The resource as the user named it. `pilot.spec.resource` is what that label resolved to."""
    return str(json.loads(pilot.spec.description).get("resource", "localhost"))
