"""A slurminade dispatcher that runs each job as a unit: `slurminade.set_dispatcher(PilotDispatcher())`."""

import functools
import hashlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from slurminade import conf, guard, set_dispatcher
from slurminade.dispatcher import Dispatcher
from slurminade.function_map import FunctionMap
from slurminade.job_reference import JobReference

import pilot
from pilot import BadParameter, ComputeUnit, UnitManager, UnitOptions

from . import slurminade_options as slurm

__all__ = ["PilotDispatcher", "PilotJob"]

Submit = Callable[[UnitManager, dict[str, Any]], ComputeUnit]
_SCRIPT_VARIABLE = "PILOT_SLURMINADE_SCRIPT"  # Calls share a worker only if their `environment` is equal.
_SIZE_FIELDS = ("cores", "memory", "gpus")
_SCRIPT_MODULE = "__slurminade__"
_job_ids = itertools.count(time.time_ns() // 1000)  # They name output files, so a later run must not repeat them.
_jobs: dict[str, "PilotJob"] = {}


class PilotJob(JobReference):  # type: ignore[misc]
    """A dispatched job. `unit` is its unit, and `units` has one for each element of a job array."""

    def __init__(self, job_id: int, units: list[ComputeUnit]) -> None:
        self._job_id, self.units, self.unit = job_id, units, units[0]

    def get_job_id(self) -> int:
        """A number that `wait_for` and the `dependency` option take, in this process."""
        return self._job_id

    def get_exit_code(self) -> int | None:
        """None until the job has ended, and then 0 only if it has succeeded."""
        if any(unit.state not in pilot.FINAL for unit in self.units):
            return None
        return next((unit.exit_code or 1 for unit in self.units if unit.state is not pilot.DONE), 0)

    def get_info(self) -> dict[str, Any]:
        """Its `job_id` and `exit_code`, and its unit's uid and `state`."""
        info = {"job_id": self._job_id, "exit_code": self.get_exit_code(), "on_slurm": False}
        return info | {"unit": self.unit.uid, "state": str(self.unit.state)}


class PilotDispatcher(Dispatcher):  # type: ignore[misc]
    """Runs slurminade's jobs as units of `manager`, or by default where tasks go.

    `options` are unit fields for every job, such as `retries`. They overrule what its Slurm options give.
    """

    def __init__(self, manager: UnitManager | None = None, options: UnitOptions | None = None) -> None:
        """This starts nothing, since slurminade also runs the top of the script to list its functions."""
        if not isinstance(manager, UnitManager | None):
            raise BadParameter(f"manager must be a UnitManager, not {manager!r:.80}.")
        self._manager, self._options = manager, dict[str, Any](options or {})
        pilot.shell.with_options(**self._options)  # This refuses a bad field now.
        self._target: UnitManager | None = None
        self._accepted: set[tuple[object, ...]] = set()
        self._unjoined: list[ComputeUnit] = []
        self._barrier: list[ComputeUnit] = []
        self._named: dict[str, list[ComputeUnit]] = {}  # A singleton waits for these.

    def srun(self, command: str, conf: Any = None, simple_slurm_kwargs: Any = None) -> PilotJob:
        """Run a command, show its output and wait for it. Raises CalledProcessError if it fails."""
        options = _options_of(conf)
        ranks = {"mpi": True, "ranks": tasks} if (tasks := slurm.tasks_of(options)) > 1 else {}
        return _waited(self._submit(options, "srun", _command(command, simple_slurm_kwargs, ranks)), command)

    def sbatch(self, command: str, conf: Any = None, simple_slurm_kwargs: Any = None) -> PilotJob:
        """Submit a command, and return at once."""
        options = _options_of(conf)
        job = self._submit(options, "sbatch", _command(command, simple_slurm_kwargs, {}))
        return _waited(job, command) if "wait" in options else job

    def join(self) -> None:
        """Make later jobs wait for all earlier ones to end. As on Slurm, the script itself does not wait."""
        if self._target is not None and self._unjoined:
            # With one unit between them, n jobs after m others need n + m dependencies, and not n * m.
            barrier = self._target.submit_units(
                {"executable": "true", "name": "slurminade:join", "cores": 0, "after_any": self._unjoined}
            )
            self._barrier, self._unjoined = [barrier], []

    def _dispatch(self, funcs: Iterable[Any], options: Any, entry_point: Path, block: bool = False) -> PilotJob:
        funcs = list(funcs)
        calls, first = json.dumps([each.to_json() for each in funcs]), FunctionMap.get_readable_name(funcs[0].func_id)
        name = f"slurminade:{first}" if len(funcs) == 1 else f"slurminade[batch]:{first}..."
        runner, version = _runner_for(entry_point)

        def submit(manager: UnitManager, fields: dict[str, Any]) -> ComputeUnit:
            fields["environment"][_SCRIPT_VARIABLE] = version
            if (size := (manager.uid, *(fields.get(each) for each in _SIZE_FIELDS))) in self._accepted:
                return pilot.Executor(manager, options=fields).submit(runner, calls).unit
            # The first job of each size waits for the service's answer, so that one that is too large is refused.
            fields |= {"function": runner, "args": [calls]}
            unit = manager.submit_units(fields)
            self._accepted.add(size)
            return unit

        job = self._submit(parsed := _options_of(options), name, submit)
        return _waited(job, name) if block or "wait" in parsed else job

    def _submit(self, options: slurm.Options, name: str, submit: Submit) -> PilotJob:
        name, shared, indices = options.get("job_name", name), slurm.needs(options), slurm.array_indices(options)
        guard.dispatch_guard()
        manager = self._manager or pilot.default_manager()
        if self._target is None or manager.uid != self._target.uid:  # Units of another Session cannot be waited for.
            self._target, self._unjoined, self._barrier, self._named = manager, [], [], {}
        if "exclusive" in options:
            shared["cores"] = max(shared["cores"], _cores_of_a_node(manager))
        shared |= {"name": name} | self._options | self._dependencies(options, name)
        job_id, units = next(_job_ids), []
        for index in indices:
            of_array = {} if index is None else {"SLURM_ARRAY_JOB_ID": job_id, "SLURM_ARRAY_TASK_ID": index}
            environment = {"environment": of_array | shared.get("environment", {})}
            units.append(submit(manager, slurm.files(options, job_id, name, index) | shared | environment))
        self._unjoined += units
        self._named.setdefault(name, []).extend(units)
        job = _jobs[str(job_id)] = PilotJob(job_id, units)
        return job

    def _dependencies(self, options: slurm.Options, name: str) -> dict[str, list[ComputeUnit]]:
        found = {"after_any": self._barrier.copy()}
        for field, job in slurm.dependencies(options):
            if field == "singleton":
                self._named[name] = [unit for unit in self._named.get(name, ()) if unit.state not in pilot.FINAL]
                found["after_any"] += self._named[name]
            elif job in _jobs:
                found.setdefault(field, []).extend(_jobs[job].units)
            else:
                raise BadParameter(f"A job can wait only for one that this script has sent to Pilot, and {job} is not.")
        return found


def _options_of(options: Mapping[str, Any] | None) -> slurm.Options:
    return slurm.parse(conf._get_conf(options))  # noqa: SLF001


def _command(command: str, simple_slurm_kwargs: Any, more: dict[str, Any]) -> Submit:
    program: dict[str, Any] = {"command": command}
    if shell := (simple_slurm_kwargs or {}).get("shell"):
        program = {"executable": shell.split()[0], "arguments": [*shell.split()[1:], "-c", command]}
    return lambda manager, fields: manager.submit_units(dict[str, Any](cwd=".") | program | more | fields)


def _waited(job: PilotJob, command: str) -> PilotJob:
    try:
        for unit in job.units:
            unit.echo()
            unit.wait()
    except BaseException:  # Ctrl-C ends srun's job too.
        for unit in job.units:
            unit.cancel()
        raise
    if code := job.get_exit_code():
        failed = next(unit for unit in job.units if unit.state is not pilot.DONE)
        error = subprocess.CalledProcessError(code, command, failed.stdout, failed.stderr)
        error.add_note(f"{failed.uid} is {failed.state}: {failed.reason}")
        raise error
    return job


def _cores_of_a_node(manager: UnitManager) -> int:
    """All the cores of the largest node, so that the unit shares no node. A queued pilot has to start first."""
    while not (sizes := [size["cores"] for size in manager.node_sizes()]) or None in sizes:
        if not (queued := [each for each in manager.get_pilots() if each.state not in (pilot.ACTIVE, *pilot.FINAL)]):
            raise BadParameter("exclusive=True needs to know the size of a node. Give the pilot's description `cores`.")
        queued[0].wait(pilot.ACTIVE)
    return max(filter(None, sizes))


@functools.cache
def _runner_for(script: Path) -> tuple[Callable[[str], None], str]:
    """A function that holds the script's source, so that a later edit changes nothing, and a name for that source."""
    path, source = str(script), script.read_bytes()
    # Pilot packs a closure once, and a partial for every call.
    return lambda calls: run_calls(path, source, calls), f"{path} {hashlib.sha256(source).hexdigest()[:16]}"


def run_calls(path: str, source: bytes, calls: str) -> None:
    """Do in a worker what `slurminade.execute` does in a job. Stored units name this function."""
    try:
        if (folder := _load_script(path, source)) is not None:
            os.chdir(folder)
        for call in json.loads(calls):
            FunctionMap.call(call["func_id"], call["args"], call["kwargs"])
    except SystemExit as error:
        if error.code:
            raise


@functools.cache
def _load_script(path: str, source: bytes) -> str | None:
    """Run the script without its main block, which runs its `node_setup`. Return the folder that it has changed to."""
    guard.prevent_distribution()
    set_dispatcher(PilotDispatcher())
    FunctionMap.entry_point, folder = path, os.getcwd()
    module = sys.modules[_SCRIPT_MODULE] = ModuleType(_SCRIPT_MODULE)
    module.__file__ = path
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del os.environ[_SCRIPT_VARIABLE]  # This ends the worker, which could not register the functions again.
        raise
    return None if os.getcwd() == folder else os.getcwd()
