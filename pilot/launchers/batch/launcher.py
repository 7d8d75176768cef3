"""A pilot that is a batch job, submitted from this host or over ssh."""

import base64
import contextlib
import os
import re
import shlex
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import ClassVar

from pilot.launchers.base import JobState, JobStatus, Launch, TryLater
from pilot.launchers.ssh.shell import NoAnswer, Refused
from pilot.launchers.ssh.shell_launcher import ShellLauncher
from pilot.model.errors import PilotException

from . import scripts
from .listing import Answer, listing_for
from .system import BatchSystem

_YOUNG = 60.0  # For this many seconds a job is asked about often, since most failures come early.
_CANCEL_INTERVAL = 5.0
_LOGIN_REFUSED = re.compile("Permission denied|Host key verification failed")


class BatchLauncher(ShellLauncher):
    """A subclass names its `system`."""

    system: ClassVar[BatchSystem]
    batch = True
    command_timeout = 60.0

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.unlisted_timeout = self.system.unlisted_timeout
        chosen = ("PATH", *self.system.of_the_site)
        site = frozenset(each for each in self._shell.environment.items() if each[0].startswith(chosen))
        self._listing = listing_for((type(self.system), tuple(self._ssh or ()), site))
        self._answer: Answer | None = None
        self._watched: set[str] = set()
        self._unlisted_since: float | None = None
        self._cancelled_at: float | None = None

    def environment(self) -> dict[str, str]:
        return scripts.for_another_node(self.system.outside_any_job(super().environment()))

    def launch(self) -> str:
        try:
            self._write_scripts()
            site = self._run(survey) if (survey := self.system.survey(self.request.spec)) else ""
        except NoAnswer as error:
            raise (error if _LOGIN_REFUSED.search(str(error)) else TryLater(str(error))) from None
        except Refused as error:
            raise self._refusal(error) from None
        try:
            try:
                return self._submit(self.request, site)
            except Refused as error:
                if not self.request.avoid or self._is_temporary(error):
                    raise
                # The system may know those hosts by other names, or have too few others.
                return self._submit(self.request._replace(avoid=()), site)
        except PilotException as error:
            self.gone()
            raise (self._refusal(error) if isinstance(error, Refused) else error) from None

    def find(self) -> str | None:
        return self._job_in(self._run(f"cat {self.file('job')} 2>/dev/null; {self.system.find(self.request.pilot)}"))

    def status(self, job: str) -> JobStatus:
        if self._tunnel:
            self._tunnel.resume()
        self._watched.add(job)
        self._answer = answer = self._listing.answer(job, self._answer, partial(_ask, self.system, self._run))
        age = time.monotonic() - self._made
        self.poll_interval = max(1.0, age / 10) if age < _YOUNG else min(30.0, max(10.0, age / 10))
        if answer.problem is None and job not in answer.states:
            return self._unlisted(job)
        self._unlisted_since = None
        status = answer.states.get(job, JobStatus(JobState.UNKNOWN, answer.problem))
        if status.state is not JobState.GONE:
            return status
        try:
            if status.crashed:  # Some systems keep a job that could not start in the queue.
                with contextlib.suppress(Refused):
                    self._run(self.system.cancel(job))
            return self._ended(job, status.reason or self._recorded_end()[1], status.crashed)
        except NoAnswer as error:
            return JobStatus(JobState.UNKNOWN, str(error))

    def cancel(self, job: str) -> None:
        if self._cancelled_at is None or time.monotonic() - self._cancelled_at > _CANCEL_INTERVAL:
            with contextlib.suppress(Refused):  # Most systems refuse a job that has ended, which `status` then shows.
                self._run(self.system.cancel(job))
            self._cancelled_at = time.monotonic()

    def close(self) -> None:
        for job in self._watched:
            self._listing.forget(job)
        super().close()

    def _run(self, script: str) -> str:
        return self.run(script, self.command_timeout)

    def _write_scripts(self) -> None:
        may_be_older = bool(self._ssh or self.request.spec.python)
        prologue = scripts.for_older_pilot(self.system, f"{self.folder}/ticket") if may_be_older else ""
        self.prepare(scripts.head_command(self.system), prologue, on_nodes=True)
        if not self.system.manages_jobs:
            text = scripts.job_script(self.system, self.folder, {} if self._ssh else self._shell.environment)
            data = base64.b64encode(os.fsencode(text)).decode()
            self._run(f"umask 077; printf %s {data} | base64 -d >{self.file(scripts.JOB)}")

    def _submit(self, request: Launch, site: str) -> str:
        line = self.system.submit(request, self.folder, "start" if self.system.manages_jobs else scripts.JOB, site)
        # A site's filter may print its refusal on either stream.
        script = f"""cd {shlex.quote(self.folder)} || exit
            {{ {line}; }} >job 2>job.said && exec cat job
            echo "$(cat job job.said | grep . || echo '{self.system.title} refused the job without a word.')" >&2
            : >job; exit 1"""
        try:
            answer = self._run(script)
        except (NoAnswer, Refused) as error:
            if isinstance(error, NoAnswer) or re.search(self.system.lost_reply, str(error), re.IGNORECASE):
                return self._await_listing(str(error))
            raise
        return self._job_in(answer) or self._await_listing(f"{self.system.title} named no job: {answer}")

    def _refusal(self, error: Refused) -> PilotException:
        return TryLater(str(error)) if self._is_temporary(error) else error

    def _is_temporary(self, error: Refused) -> bool:
        return re.search(self.system.temporary_refusal, str(error), re.IGNORECASE) is not None

    def _await_listing(self, problem: str) -> str:
        """The system may have taken the job without answering. It is never submitted again."""
        deadline = time.monotonic() + 2 * self.command_timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(NoAnswer, Refused):
                if job := self.find():
                    return job
            time.sleep(self.poll_interval)
        raise TryLater(f"{problem}\nNo job named {self.request.pilot} has appeared in the queue since.")

    def _job_in(self, text: str) -> str | None:
        found = re.search(self.system.job_id, text, re.MULTILINE)
        return found[1] if found else None

    def _unlisted(self, job: str) -> JobStatus:
        self._unlisted_since = self._unlisted_since or time.monotonic()
        try:
            exited, how = (False, "is no longer listed") if self.system.manages_jobs else self._recorded_end()
        except NoAnswer as error:
            return JobStatus(JobState.UNKNOWN, str(error))
        if exited or time.monotonic() - self._unlisted_since >= self.unlisted_timeout:
            return self._ended(job, how)
        return JobStatus(JobState.UNKNOWN)

    def _recorded_end(self) -> tuple[bool, str]:
        """Whether the job's script has run to its end, and how the job ended by what that script recorded."""
        code, _, said = self._shell.run(scripts.read_end(self.folder)).partition("\n")
        if code.isdecimal():
            return True, "has ended" if code == "0" else f"ended with exit code {code}"
        if code == scripts.RUNNING:
            return False, f"was killed ({said})" if said else "was killed: deleted, over a limit or on a failed node"
        return False, f"ended before its script ran. If nobody deleted it: {scripts.UNSHARED}"

    def _ended(self, job: str, how: str, crashed: bool = False) -> JobStatus:
        self._listing.forget(job)
        with contextlib.suppress(PilotException):  # These hold the submitter's environment.
            if not self.system.manages_jobs:
                self._shell.run(f"rm -f {self.file(scripts.JOB)} {self.file(scripts.NODE)}")
        return self.gone(f"its {self.system.title} job {job} {how.replace('{folder}', self.folder)}", crashed)


def _ask(system: BatchSystem, run: Callable[[str], str], jobs: Collection[str]) -> Answer:
    try:
        output, _, code = run(f'{{ {system.listing(jobs)}\n}} 2>&1; echo "exit $?"').rpartition("exit ")
    except (NoAnswer, Refused) as error:
        return Answer(frozenset(jobs), {}, str(error))
    if (states := system.states(output, code != "0")) is None:
        return Answer(frozenset(jobs), {}, output.strip()[-500:] or f"{system.title} gave no answer")
    return Answer(frozenset(jobs), states)
