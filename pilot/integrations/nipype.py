"""A nipype execution plug-in that runs each node as a unit: `workflow.run(plugin=PilotPlugin(plugin_args))`."""

import contextlib
import logging
import math
import os
import time
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from nipype.pipeline.engine import MapNode
from nipype.pipeline.plugins.base import DistributedPluginBase

import pilot
from pilot import ComputeUnit, UnitManager, UnitOptions

from .nipype_needs import Booking, Demand, Limits, NodeSize
from .nipype_worker import run_node, set_up, worker_arguments

__all__ = ["PilotPlugin"]

logger = logging.getLogger("nipype.workflow")
_GPU_INPUTS = ("use_gpu", "use_cuda")
_run_node = pilot.task(run_node)


class _Submitted(NamedTuple):
    unit: ComputeUnit[None]
    demand: Demand
    booking: Booking


class PilotPlugin(DistributedPluginBase):  # type: ignore[misc]
    """Runs a workflow's nodes as units of `manager`, or by default where tasks go.

    `plugin_args` takes MultiProc's arguments, and also `n_gpus` and `ngpuproc`, the slots on each device. `options` are
    unit fields for every node, such as `retries`. A node's own are in `node.plugin_args["options"]`.
    """

    def __init__(
        self,
        plugin_args: Mapping[str, Any] | None = None,
        manager: UnitManager | None = None,
        options: UnitOptions | None = None,
    ) -> None:
        super().__init__(dict(plugin_args or {}))
        self._given_manager = manager or self.plugin_args.get("manager")
        if not isinstance(self._given_manager, UnitManager | None):
            raise pilot.BadParameter(f"manager must be a UnitManager, not {self._given_manager!r:.80}.")
        self._options: dict[str, Any] = dict(options or self.plugin_args.get("options") or {})
        _run_node.with_options(**self._options)  # This refuses a bad field now.
        self._limits = Limits(self.plugin_args)
        # At max_jobs, nipype's loop would skip the step in which this plug-in waits, and so spin.
        self._most_units, self.max_jobs = self.plugin_args.get("max_jobs", math.inf), math.inf

    def run(self, graph: Any, config: Mapping[str, Any], updatehash: bool = False) -> None:
        """nipype calls this to run the workflow. If it stops early, the units that it has left are cancelled."""
        self._limits = Limits(self.plugin_args)
        self.pending_tasks: list[tuple[int, int]] = []  # A node's task id is its job id.
        self._submitted: dict[int, _Submitted] = {}
        self._ended_here: dict[int, dict[str, Any]] = {}
        self._demands: dict[int, Demand] = {}  # These nodes are ready, and have to run as units.
        self._warned: set[str] = set()
        # MultiProc starts n_procs processes even on fewer cores, and so does a pilot that is started for this run.
        cores = self._limits.n_procs or 0
        fields: pilot.PilotFields = {"cores": cores} if cores > len(os.sched_getaffinity(0)) else {}
        self._manager: UnitManager = self._given_manager or pilot.default_manager(**fields)
        self._executor = pilot.Executor(
            self._manager,
            initializer=set_up,
            initargs=worker_arguments(graph),
            max_tasks_per_child=self._limits.maxtasksperchild,
        )
        try:
            # nipype's loop would sleep between rounds. This plug-in waits for a unit to end instead.
            super().run(graph, {**config, "execution": {**config["execution"], "poll_sleep_duration": 0}}, updatehash)
        finally:
            self._cancel_the_rest()

    def _prerun_check(self, graph: Any) -> None:
        self._sizes: list[NodeSize] = [*self._manager.node_sizes()]
        self._lock_file = None
        for node in graph:
            if isinstance(node, MapNode):
                node.use_plugin = None  # nipype never reads this copy of plugin_args, which may not be picklable.
            if node.base_dir is not None:
                self._lock_file = os.path.abspath(os.path.join(node.base_dir, node.fullname.split(".")[0], ".lock"))
            if not node.run_without_submitting:
                self._book(node, _demand_of(node, node.mem_gb))

    def _send_procs_to_workers(self, updatehash: bool = False, graph: Any = None) -> None:
        ready = np.flatnonzero(~self.proc_done & (np.asarray(self.depidx.sum(axis=0)).ravel() == 0)).tolist()
        if self.plugin_args.get("scheduler") == "mem_thread":
            ready.sort(key=lambda job: (self.procs[job].mem_gb, self.procs[job].n_procs))
        may_be_more = False
        for job in ready:
            if self._limits.are_reached or len(self._submitted) >= self._most_units:
                break
            if job not in self._demands and self._settle_here(job, graph, updatehash):
                may_be_more = True
                continue
            booking = self._book(self.procs[job], self._demands[job])
            if self._limits.take(job, booking):
                self._submit(job, booking, updatehash)
        self._follow_sizes()
        if self._submitted and not may_be_more and not self._ended_here:
            self._wait_for_a_unit()

    def _settle_here(self, job: int, graph: Any, updatehash: bool) -> bool:
        """Expand a MapNode, skip a cached node or run a local one. Return False if the node needs a unit."""
        node = self.procs[job]
        try:
            if isinstance(node, MapNode) and node.num_subnodes() > 1 and not self._submit_mapnode(job):
                return True
            self.proc_done[job] = True
            if self._local_hash_check(job, graph):
                return True
            if node.run_without_submitting or (updatehash and node.is_cached() == (True, False)):
                node.run(updatehash=updatehash)
                self._end_here(job, None)
                return True
            if not node.input_source.keys().isdisjoint(("num_threads", *_GPU_INPUTS)):
                node._get_inputs()  # noqa: SLF001
            node.output_dir()  # Without a base_dir this chooses a folder, and the worker must not choose another.
            self._demands[job], self.proc_done[job] = _demand_of(node, node.mem_gb_runtime), False
            return False
        except Exception as error:
            self._end_here(job, error)
            return True

    def _submit(self, job: int, booking: Booking, updatehash: bool) -> None:
        node, demand = self.procs[job], self._demands.pop(job)
        if self._status_callback:
            self._status_callback(node, "start")
        options = self._options_of(node)
        # A worker looks interactive to nipype, which would then ask its makers' server for the latest version.
        environment = {"NIPYPE_NO_ET": "1", **options.get("environment", {})}
        fields: dict[str, Any] = {"name": self._name_of(job)[:200], **booking.fields, **options}
        fields["environment"] = environment
        try:
            unit = self._executor.submit(_run_node.with_options(**fields), node, updatehash, self._lock_file).unit
        except pilot.BadParameter as error:
            # The usual crash file is a pickle of the node, which may be what has failed.
            node.config = {**node.config, "execution": {**node.config["execution"], "crashfile_format": "txt"}}
            self._limits.give_back(job)
            self._end_here(job, error)
        else:
            self._submitted[job] = _Submitted(unit, demand, booking)
            self._mark_pending(job)

    def _end_here(self, job: int, error: Exception | None) -> None:
        """nipype's loop reports the node in its next round, as it does one that ran elsewhere."""
        self._ended_here[job] = _result(error)
        self._mark_pending(job)

    def _mark_pending(self, job: int) -> None:
        self.proc_done[job] = self.proc_pending[job] = True
        self.pending_tasks.insert(0, (job, job))

    def _get_result(self, job: int) -> dict[str, Any] | None:
        if job in self._ended_here:
            return self._ended_here.pop(job)
        if (unit := self._submitted[job].unit).state not in pilot.FINAL:
            return None
        del self._submitted[job]
        self._limits.give_back(job)
        try:
            unit.result()
            _wait_for_result_file(self.procs[job])
        except Exception as error:
            return _result(error)
        return _result(None)

    def _clear_task(self, job: int) -> None:
        """`_get_result` has forgotten the node already."""

    def _wait_for_a_unit(self) -> None:
        try:
            next(self._manager.as_completed([each.unit for each in self._submitted.values()]))
        except pilot.Stalled:
            if not self._follow_sizes():
                raise

    def _follow_sizes(self) -> bool:
        """A batch job's size may be known only once it runs. If the sizes have changed, book waiting nodes again."""
        if (sizes := [*self._manager.node_sizes()]) == self._sizes:
            return False
        self._sizes = list(sizes)
        for job, (unit, demand, earlier) in self._submitted.items():
            if not unit.attempts and (booking := self._book(self.procs[job], demand)).fields != earlier.fields:
                self._submitted[job] = _Submitted(unit, demand, booking)
                own = self._options_of(self.procs[job])
                fields = {name: own.get(name, value) for name, value in booking.fields.items()}
                if unit.state is pilot.FAILED:  # It was refused, since the pilot had reported its size just before.
                    self._manager.retry_units(unit, **fields)
                else:
                    with contextlib.suppress(pilot.IncorrectState):  # It has started meanwhile.
                        self._manager.update_units(unit, **fields)
        return True

    def _book(self, node: Any, demand: Demand) -> Booking:
        booking = self._limits.book(demand, self._sizes)
        problem = "; ".join(booking.excess)
        if problem and self.plugin_args.get("raise_insufficient", True):
            raise RuntimeError(
                f"Insufficient resources available for job {node.fullname}: {problem}. Give it more, or pass "
                "raise_insufficient=False in plugin_args to run it with what there is."
            )
        if problem and problem not in self._warned:
            self._warned.add(problem)
            logger.warning("[Pilot] %s runs with what there is: %s.", node.fullname, problem)
        return booking

    def _name_of(self, job: int) -> str:
        """The node's full name, the values of its iterables, and in a MapNode its own folder's name."""
        node = self.procs[job]
        if job in self.mapnodesubids:
            return f"{self._name_of(self.mapnodesubids[job])} {node.name}"
        return " ".join([node.fullname, *map(str, node.parameterization or ())])

    def _options_of(self, node: Any) -> dict[str, Any]:
        return {**self._options, **node.plugin_args.get("options", {})}

    def _cancel_the_rest(self) -> None:
        """A node that went on would write to its folder while the next run uses that."""
        if units := [each.unit for each in self._submitted.values()]:
            with contextlib.suppress(pilot.PilotException):
                self._manager.cancel_units(units)
                self._manager.wait_units(units)


def _demand_of(node: Any, mem_gb: float) -> Demand:
    # A MapNode keeps its connected inputs in its interface alone.
    on_gpu = any(getattr(each, name, False) for each in (node.inputs, node.interface.inputs) for name in _GPU_INPUTS)
    n_procs = max(1, node.n_procs)  # Some interfaces take a num_threads of 0 or -1 for "as many as there are".
    return Demand(n_procs, mem_gb, math.ceil(n_procs) if on_gpu else 0)


def _result(error: Exception | None) -> dict[str, Any]:
    if error is None:
        return {"result": None, "traceback": None}
    trace = error.__traceback__  # The frames before the worker's say nothing about the node.
    while trace is not None and trace.tb_frame.f_code.co_name != run_node.__name__:
        trace = trace.tb_next
    return {"result": None, "traceback": traceback.format_exception(type(error), error, trace or error.__traceback__)}


def _wait_for_result_file(node: Any) -> None:
    """A network file system may show another host's files late. Listing a folder makes it look again."""
    folder, name = node.output_dir(), f"result_{node.name}.pklz"
    deadline = time.monotonic() + float(node.config["execution"]["job_finished_timeout"])
    while True:
        with contextlib.suppress(OSError):
            if name in os.listdir(folder):
                return
        if time.monotonic() > deadline:
            raise FileNotFoundError(
                f"{node.fullname} has run, but this host does not see its result in {folder}. Put the workflow's "
                "base_dir on a file system that the pilots share, or raise job_finished_timeout if that one is slow."
            )
        time.sleep(0.2)
