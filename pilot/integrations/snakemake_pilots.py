"""Starts the pilots of a Snakemake run, at a size that fits its jobs."""

import math
from collections.abc import Iterable
from typing import Any

import pilot
from pilot import hosts

from .snakemake_settings import ExecutorSettings

_MEMORY_PER_CORE = 10**9  # Snakemake assumes at least this much for a job.


class Pilots:
    """A Session with the pilots that the settings describe."""

    def __init__(self, settings: ExecutorSettings) -> None:
        self._given = self._fields = settings.pilot_fields()
        self._kind, self._most = hosts.kind_of(self._given), settings.max_pilots
        self.is_local = self._kind == "local"
        self._needs: dict[str, dict[str, Any]] = {}
        if self._kind in ("job", "host"):  # Such a pilot may end before the workflow does, and is then replaced.
            self._most = 1 if self._most is None else self._most
        elif self._kind == "allocation":  # Its nodes are held anyway, also while only local rules run.
            self._given.setdefault("idle_timeout", "30d")
        self.manager = pilot.start(
            settings.session,
            database_url=settings.database_url,
            max_pilots=self._most,
            echo=settings.echo,
            **self._given,
        ).__enter__()

    def most_threads(self) -> int | None:
        """The cores of one node, or None if a pilot is yet to be sized. Raises Stalled if the pilot cannot start."""
        if self._most is not None:
            cores = self._given.get("cores")
            return cores and math.ceil(cores / self._given.get("nodes", 1))
        pilots = self.manager.get_pilots()
        active = [each for each in pilots if each.wait(pilot.ACTIVE) == pilot.ACTIVE]
        if pilots and not active:
            raise pilot.Stalled("\n".join([f"{pilots[-1].uid} has not started:", *pilots[-1].log[-12:]]))
        return max((each.resource_detail["cores_per_node"] for each in active), default=None)

    @property
    def awaits_size(self) -> bool:
        """Whether its pilots are batch jobs, and `size_for` has not been told of any unit yet."""
        return self._kind == "job" and not self._needs

    def size_for(self, needs: Iterable[dict[str, Any]]) -> None:
        """Have further batch jobs be large enough for units with these fields, in what the settings leave open."""
        if self._kind != "job":
            return
        known = len(self._needs)
        self._needs.update((repr(each), each) for each in needs)
        if len(self._needs) > known:
            fields = hosts.sized(self.manager.session, self._given, self._needs.values(), grow=False)
            if "memory" in fields and "memory" not in self._given:  # Rules that name no memory need some too.
                fields["memory"] = max(fields["memory"], _MEMORY_PER_CORE * fields.get("cores", 1))
            if fields != self._fields:
                self._fields = fields
                self.manager.autoscale(None)
                self.manager.autoscale(fields, self._most)

    def close(self) -> None:
        """End the Session as a `with` block does."""
        self.manager.__exit__(None, None, None)
