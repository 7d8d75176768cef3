"""Watches running jobs for their timeout, their memory limit and their time to checkpoint."""

from pilot.model.fit import checkpoint_notice, format_size
from pilot.model.messages import Cause
from pilot.system import linux

from ..job import Job
from ..processes import Processes

_SAMPLE_LIMITED = 0.2
_SAMPLE_OTHERS = 2.0


class Limits:
    def __init__(self, processes: Processes, began: float, ends: float | None) -> None:
        self._processes, self._began, self._ends = processes, began, ends
        self._sampled = began

    def enforce(self, jobs: list[Job], now: float) -> None:
        for job in jobs:
            timeout, number = job.settings.timeout, job.profile.checkpoint_signal
            if timeout is not None and now - job.started > timeout:
                job.stop(Cause.FAILED, f"it ran longer than its timeout of {timeout:g} s")
            elif number and (ends := self._ends) and now >= ends - checkpoint_notice(job.profile, ends - self._began):
                job.checkpoint(number)
        limited = any(job.settings.memory_limit for job in jobs)
        unseen = any(not job.peak_memory and now - job.started > _SAMPLE_LIMITED for job in jobs if job.tree)
        if jobs and now - self._sampled >= (_SAMPLE_LIMITED if limited or unseen else _SAMPLE_OTHERS):
            self._sampled = now
            self._sample([job for job in jobs if job.tree is not None])

    def _sample(self, jobs: list[Job]) -> None:
        trees = [job.tree for job in jobs if job.tree is not None]
        for job, members in zip(jobs, self._processes.members(trees), strict=True):
            used, limit = sum(member.memory for member in members), job.settings.memory_limit
            if limit is not None and used > limit and len(members) > 1:  # forked children share most of their pages
                used = sum(map(linux.proportional_memory, members))
            job.peak_memory = max(job.peak_memory, used)
            if limit is not None and used > limit:
                job.stop(
                    Cause.FAILED, f"it used {format_size(used)}, above its memory_limit of {format_size(limit)}", 0
                )
