"""A Snakemake executor: `snakemake --executor pilot --jobs N`."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecMode

import pilot

from .snakemake_settings import ExecutorSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # They may be secrets, and a unit's command is kept in the store.
    auto_deploy_default_storage_provider=False,
)

_CANCEL_TIMEOUT = 60
_ERROR_LINES = 10
_REPORT_DELAY = 0.1
_DEFAULT_RATE = 100, 1  # This is Snakemake's --max-jobs-per-timespan, in jobs and seconds.


class Executor(RealExecutor):  # type: ignore[misc]
    """Runs each job as a unit. A `shell` rule runs as its command, and any other job in a Snakemake of its own."""

    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("--executor pilot does not take --immediate-submit. Leave Snakemake running instead.")
        # Snakemake imports every plug-in while it starts, before the modules that this one needs can be loaded.
        from . import snakemake_jobs, snakemake_pilots

        self._jobs = snakemake_jobs
        self._active: dict[pilot.ComputeUnit, SubmittedJobInfo] = {}
        self._ended: list[tuple[pilot.ComputeUnit, SubmittedJobInfo, str | None]] = []  # The text says what failed.
        self._changed, self._closed = threading.Condition(), False
        if not len(self.dag):  # With nothing to do, Snakemake never shuts its executor down.
            return
        os.environ.update(self.envvars())
        with _as_workflow_error():
            self._pilots = snakemake_pilots.Pilots(self.executor_settings)
            self._manager = self._pilots.manager
            atexit.register(self.cancel)  # An `onstart` handler may fail before the scheduler runs.
            resources = self.workflow.resource_settings
            if (most := self._pilots.most_threads()) is not None:
                resources.max_threads = min(most, resources.max_threads or most)
        self.logger.info(f"Pilot Session: {self._manager.session.uid}")
        for step in (self._report_ended, self._fail_stalled):
            threading.Thread(target=self._repeat, args=[step], name="pilot-snakemake", daemon=True).start()

    def run_job(self, job: Any) -> None:
        """Submit one job."""
        self._submit([(job, self._description(job))])

    def run_jobs(self, jobs: list[Any]) -> None:
        """Submit the jobs that are ready, with one write to the store."""
        self._skip_needless_selections()
        for job in jobs:
            self.run_job_pre(job)
        with _as_workflow_error():
            self._pilots.size_for(self._expected_needs(jobs))
            self._submit([(job, self._description(job)) for job in jobs])

    def cancel(self) -> None:
        """Cancel the jobs, wait until their processes have ended, and shut down."""
        with self._changed:
            units = list(self._active)
            self._active.clear()
        if units:
            self._manager.cancel_units(units)
            self._manager.wait_units(units, timeout=_CANCEL_TIMEOUT)
        self._close()

    def shutdown(self) -> None:
        """End the Session and its pilots, unless another script is using them."""
        self.cancel()

    @property
    def cores(self) -> Any:
        """The `--cores` of a job's own Snakemake, if the user has set that."""
        return self.workflow.resource_settings.cores

    def get_job_args(self, job: Any, **options: Any) -> Any:
        """Return the arguments that make a Snakemake run just this job."""
        return super().get_job_args(job, cores=self.cores or max(1, job.threads))

    def get_job_exec_prefix(self, job: Any) -> str:
        """Return the command that goes before a job's own Snakemake."""
        return f"cd {shlex.quote(self.workflow.workdir_init)}"

    def get_python_executable(self) -> str:
        """Return the interpreter of a job's own Snakemake."""
        return shlex.quote(self.executor_settings.python or sys.executable)

    def get_exec_mode(self) -> ExecMode:
        """Return the mode of a job's own Snakemake."""
        return ExecMode.REMOTE

    def _skip_needless_selections(self) -> None:
        """With brief jobs, most of Snakemake's time goes into choosing the next ones."""
        if "job_selector" in vars(scheduler := self.workflow.scheduler):
            return
        # Snakemake skips the choice when no core is free, but not when `--jobs` is used up.
        select = scheduler.job_selector
        scheduler.job_selector = lambda jobs: select(jobs) if scheduler.resources["_nodes"] else []
        # The default rate limit protects a batch system, and has Snakemake choose again a second after each choice.
        if (limit := scheduler.job_rate_limiter) is not None and (limit.max_jobs, limit.timespan) == _DEFAULT_RATE:
            scheduler.job_rate_limiter, scheduler.resources["_job_count"] = None, sys.maxsize

    def _expected_needs(self, ready: list[Any]) -> Iterator[dict[str, Any]]:
        """The first batch job is sized for the whole workflow, as far as that is known."""
        later = [job for job in self.dag.needrun_jobs() if not job.is_local] if self._pilots.awaits_size else []
        most = self.workflow.resource_settings.max_threads or sys.maxsize
        for needs in map(self._jobs.needs_of, (*ready, *later)):
            yield needs | {"cores": min(needs["cores"], most)}

    def _description(self, job: Any) -> dict[str, Any]:
        if (command := self._jobs.direct_command(job, self._pilots.is_local)) is None:
            command = {"command": self.format_job_exec(job)}
        else:
            self._jobs.prepare(job)
        if not self._pilots.is_local:
            waiting = self._jobs.wait_for_files(
                job, self.workflow.execution_settings.latency_wait, "executable" in command
            )
            command["pre_exec"] = [*waiting, *command.get("pre_exec", ())]
        return {"cwd": "."} | self._jobs.needs_of(job) | self._jobs.labels_of(job) | command

    def _submit(self, described: list[tuple[Any, dict[str, Any]]]) -> None:
        try:
            units = self._manager.submit_units([description for _, description in described])
        except pilot.BadParameter as error:
            if len(described) == 1:
                advice = "Change its resources, as with --set-resources, or the pilot's, as with --pilot-memory."
                self.report_job_error(SubmittedJobInfo(described[0][0]), msg=f"Pilot refused it: {error} {advice}")
            else:  # Only the jobs at fault should fail.
                for each in described:
                    self._submit([each])
            return
        infos = [SubmittedJobInfo(job, unit.uid) for (job, _), unit in zip(described, units, strict=True)]
        with self._changed:
            self._active.update(zip(units, infos, strict=True))
            self._changed.notify_all()
        for unit, info in zip(units, infos, strict=True):
            self.report_job_submission(info)
            unit.register_callback(self._on_state)

    def _on_state(self, unit: pilot.ComputeUnit, state: pilot.State) -> None:
        if state in pilot.FINAL:
            self._end(unit, None if state == pilot.DONE else f"{unit.uid} is {state}: {unit.reason}")

    def _end(self, unit: pilot.ComputeUnit, problem: str | None) -> None:
        with self._changed:
            if (info := self._active.pop(unit, None)) is not None:
                self._ended.append((unit, info, problem))
                self._changed.notify_all()

    def _report_ended(self) -> None:
        """Each report makes Snakemake solve for all the jobs that wait. While any do, brief jobs share one."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._closed)
            if self.dag.ready_jobs:
                self._changed.wait_for(lambda: len(self._ended) >= self.workflow.nodes, _REPORT_DELAY)
            ended, self._ended = self._ended, []
        for unit, info, problem in ended:
            if problem is None:
                self.report_job_success(info)
            else:
                lines = unit.stderr.splitlines()[-_ERROR_LINES:]  # The reason has the last one already.
                last = "".join(f"\n        {line}" for line in lines) if len(lines) > 1 else ""
                self.report_job_error(info, msg=f"{problem}{last}", aux_logs=_saved_output(unit))

    def _fail_stalled(self) -> None:
        """Callbacks tell of the jobs that end. Only a wait finds out that the others never will."""
        with self._changed:
            self._changed.wait_for(lambda: self._active or self._closed)
            units = list(self._active)
        try:
            self._manager.wait_units(units)
        except pilot.Stalled as error:
            stalled = [unit for unit in units if unit.state not in pilot.FINAL]
            with self._changed:  # The lock keeps their cancellation from being reported in place of its cause.
                self._manager.cancel_units(stalled)
                for unit in stalled:
                    self._end(unit, str(error))
        for unit in units:
            self._on_state(unit, unit.state)

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._closed:
                step()
        except Exception as error:  # Otherwise Snakemake would wait for its jobs for ever.
            if not self._closed:
                self.workflow.scheduler.executor_error_callback(WorkflowError(error))

    def _close(self) -> None:
        with self._changed:
            was_closed, self._closed = self._closed, True
            self._changed.notify_all()
        if not was_closed:
            atexit.unregister(self.cancel)
            self._pilots.close()


@contextlib.contextmanager
def _as_workflow_error() -> Iterator[None]:
    """Snakemake prints its own errors without a traceback."""
    try:
        yield
    except pilot.PilotException as error:
        raise WorkflowError(f"Pilot: {error}") from None


def _saved_output(unit: pilot.ComputeUnit) -> list[str]:
    """Write what a failed unit printed beside the workflow's own logs, for `--show-failed-logs`."""
    if not (text := unit.stdout + unit.stderr):
        return []
    path = Path(".snakemake/pilot_logs", f"{unit.uid}.log")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, errors="replace")
    return [str(path)]
