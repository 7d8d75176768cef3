"""A pilot on one host that ssh reaches."""

import shlex

from pilot.launchers.base import JobState, JobStatus

from .shell import NoAnswer
from .shell_launcher import ShellLauncher

# A job is "host pid start-time": the start time tells the agent's supervisor from a later process with its id.
_NAME_JOB = """job() {
  set -- $1 $(sed 's/.*) //' /proc/$1/stat 2>/dev/null)
  [ "${2:-Z}" != Z ] && echo $HOSTNAME $1 ${21}
}"""


class SshLauncher(ShellLauncher):
    def launch(self) -> str:
        self.prepare()
        tag, folder = shlex.quote(f"PILOT_ID={self.request.pilot}"), shlex.quote(self.folder)
        # The script's first line says whether it needs a login shell. Its file system may forbid running it directly.
        detach = shlex.quote("$(sed -n '1s/^#!.bin.//p' start) ./start </dev/null >>agent.log 2>&1 & echo $!")
        # noclobber: of two services that both get here, one starts the agent.
        script = f"""{_NAME_JOB}
            cd {folder} || exit
            if (set -o noclobber; : >launched) 2>/dev/null; then
              pid=$(env {tag} setsid --wait bash --norc -c {detach}) || exit
              {{ job $pid || echo $HOSTNAME $pid ended; }} >.job && mv .job job
            fi
            for _ in {{1..50}}; do [ -e job ] || sleep 0.1; done
            cat job"""
        try:
            return self.run(script)
        except NoAnswer:
            return self.run(script)

    def find(self) -> str | None:
        return self.run(f"cat {self.file('job')} 2>/dev/null || true") or None

    def status(self, job: str) -> JobStatus:
        tag = shlex.quote(f"PILOT_ID={self.request.pilot}")
        # If the supervisor was killed, processes with the tag may be left. They are killed here.
        script = f"""left=$(grep -lsxzF {tag} /proc/[0-9]*/environ | cut -d/ -f3)
            [ -z "$left" ] && echo gone || {{ kill -KILL $left; echo running; }}"""
        try:
            state = JobState(self._with_supervisor(job, "echo running", script))
        except NoAnswer as error:
            return JobStatus(JobState.UNKNOWN, str(error))
        return self.gone() if state is JobState.GONE else JobStatus(state)

    def cancel(self, job: str) -> None:
        self._with_supervisor(job, "kill -TERM $pid; kill -CONT $pid; true", ":")

    def _with_supervisor(self, job: str, if_alive: str, if_dead: str) -> str:
        host, pid, _ = map(shlex.quote, job.split(" ", 2))
        return self.run(f"""{_NAME_JOB}
            pid={pid}
            if [ $HOSTNAME != {host} ]; then echo unknown  # one name may lead to several hosts
            elif [ "$(job $pid)" = {shlex.quote(job)} ]; then {if_alive}
            else {if_dead}
            fi""")
