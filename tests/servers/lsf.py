"""A stand-in for LSF. It follows IBM's reference for bsub, bjobs and blaunch, and is no proof of the real thing."""

import re
import time

from tests.servers.stand_in import Failure, Job, StandIn

_NAMES = {"queued": "PEND", "held": "PSUSP", "running": "RUN", "suspended": "USUSP", "ended": "DONE"}


class Lsf(StandIn):
    commands = ("bsub", "bjobs", "bkill", "blaunch")

    def bsub(self, call):
        options, command = _parse(call.words, "-x -rn -H", "-n -W -q -P -gpu -R -J -o -w")
        if (queue := options.get("-q", "debug")) != "debug":
            raise Failure(255, f"{queue}: No such queue. Job not submitted.")
        if self.is_refusing:
            raise Failure(255, "User <ada>: Pending job threshold reached. Job not submitted.")
        slots, span = int(options.get("-n", 1)), re.search(r"span\[(ptile|hosts)=(\d+)\]", options.get("-R", ""))
        each = 1 if span is None else slots if span[1] == "hosts" else int(span[2])
        gpus = int(options.get("-gpu", "num=0").removeprefix("num="))
        chunks = [{"cpus": each, "gpus": gpus} for _ in range(slots // each)]
        job = Job(options.get("-J", ""), command, call, options["-o"], chunks, bool(span), "-x" in options)
        job.seconds, job.state = int(options.get("-W", 0)) * 60, "held" if "-H" in options else "queued"
        job.after = options.get("-w", "").removeprefix("ended(").removesuffix(")")
        call.say(f"Job <{self.queue(job)}> is submitted to {'' if '-q' in options else 'default '}queue <debug>.")

    def bjobs(self, call):
        options, asked = _parse(call.words, "-a -noheader -hms", "-o -J")
        names, _, delimiter = options["-o"].partition(" delimiter=")
        if "-J" in options:
            asked = [job.id for job in list(self.all.values()) if job.name == options["-J"]] or [options["-J"]]
        for name in asked:
            if job := self.all.get(name):
                call.say((delimiter.strip("'") or " ").join(_fields(job)[each] or "-" for each in names.split()))
            else:
                call.say(f"Job <{name}> is not found", 1)
        return 0 if all(name in self.all for name in asked) else 255

    def bkill(self, call):
        if (job := call.words[0]) not in self.jobs():
            raise Failure(255, f"Job <{job}>: Job has already finished")
        self.delete(job)
        call.say(f"Job <{job}> is being terminated")

    def blaunch(self, call):
        """As with rsh, a shell reads the joined words. The task gets the caller's variables."""
        _, (host, *words) = _parse(call.words, "-n", "")
        job = self.all[call.environment["LSB_JOBID"]]
        inherited = {name: value for name, value in call.environment.items() if name != "CUDA_VISIBLE_DEVICES"}
        return self.run_task(job, host, ["sh", "-c", " ".join(words)], inherited, call)

    def variables(self, job):
        slots = (f"{host} {sum(each['cpus'] for each in job.chunks if each['host'] == host)}" for host in job.hosts)
        own = {"JOBID": job.id, "JOBNAME": job.name, "JOBINDEX": 0, "MCPU_HOSTS": " ".join(slots)}
        return job.call.environment | {f"LSB_{name}": value for name, value in own.items()}

    def first_folder(self, job):
        return job.call.folder


def _parse(words, switches, valued):
    options, words = {}, list(words)
    while words and words[0].startswith("-"):
        if (flag := words.pop(0)) not in [*switches.split(), *valued.split()]:
            raise Failure(255, f"illegal option -- {flag}")
        value = words.pop(0) if flag in valued.split() else ""
        options[flag] = f"{options[flag]} {value}" if flag == "-R" and flag in options else value
    return options, words


def _fields(job):
    def clock(seconds):
        return time.strftime("%H:%M:%S", time.gmtime(seconds))

    return {
        "jobid": job.id,
        "jobindex": "0",
        "stat": _NAMES[job.state],
        "pend_reason": job.state == "queued" and "Not enough job slot(s): 3 hosts;",
        "runtimelimit": job.seconds and f"{clock(job.seconds)}/{job.chunks[0].get('host')}",
        "run_time": clock(time.time() - job.began if job.began else 0),
    }
