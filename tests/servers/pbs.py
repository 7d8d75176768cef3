"""A stand-in for PBS. It follows OpenPBS's manuals for qsub, qstat and pbsdsh, and is no proof of the real thing."""

import getopt
import os
import shutil
import textwrap
import time

from tests.servers.stand_in import Failure, Job, StandIn

_LETTERS = {"queued": "Q", "held": "H", "running": "R", "suspended": "S"}


class Pbs(StandIn):
    commands = ("qsub", "qstat", "qselect", "qdel", "pbsdsh")
    id_format = "{}.head"

    def qsub(self, call):
        pairs, (script,) = getopt.getopt(call.words, "A:C:fhj:l:N:o:q:r:S:W:")
        options = dict(pairs)
        resources = dict(each.split("=", 1) for flag, text in pairs if flag == "-l" for each in text.split(","))
        if unknown := resources.keys() - {"select", "place", "walltime"}:
            raise Failure(1, f"qsub: Unknown resource: {min(unknown)}")
        if options.get("-q", "debug") != "debug":
            raise Failure(170, "qsub: Unknown queue")
        if self.is_refusing:
            raise Failure(38, "qsub: would exceed queue generic's per-user limit of jobs in 'Q' state")
        count, *amounts = resources.get("select", "1").split(":")
        each = dict(amount.split("=") for amount in amounts)
        chunk = {"cpus": int(each.get("ncpus", 1)), "gpus": int(each.get("ngpus", 0)), "memory": each.get("mem")}
        copy = shutil.copy(os.path.join(call.folder, script), self.user_folder())  # PBS runs the copy that it took.
        os.chmod(copy, 0o644)
        place, limit = resources.get("place", "free"), resources.get("walltime")
        job = Job(
            options.get("-N", script), ["/bin/bash", copy], call, options["-o"], [{**chunk} for _ in range(int(count))]
        )
        job.spread, job.whole, job.seconds = "scatter" in place, "excl" in place, limit
        job.after, job.state = options.get("-W", "").partition(":")[2], "held" if "-h" in options else "queued"
        call.say(self.queue(job))

    def qstat(self, call):
        _, asked = getopt.getopt(call.words, "f")
        code = 0
        for name in asked:
            if (job := self.all.get(name)) is None:
                code = 153
                call.say(f"qstat: Unknown Job Id {name}", 1)
            elif (letter := _LETTERS.get(job.state)) is None:
                code = 35
                call.say(f"qstat: {name} Job has finished, use -x or -H to obtain historical job information", 1)
            else:
                lines = [f"    {key} = {value}" for key, value in _attributes(job, letter).items() if value]
                folded = ["\n\t".join(textwrap.wrap(line, 60, drop_whitespace=False)) for line in lines]
                call.say("\n".join([f"Job Id: {name}", *folded, ""]))
        return code

    def qselect(self, call):
        name = dict(getopt.getopt(call.words, "u:N:")[0])["-N"]
        for job in self.jobs():
            if self.all[job].name == name:
                call.say(job)

    def qdel(self, call):
        if call.words[0] not in self.jobs():
            raise Failure(35, f"qdel: Job has finished {call.words[0]}")
        self.delete(call.words[0])

    def pbsdsh(self, call):
        """A task gets the job's own variables, and not the caller's."""
        options, command = getopt.getopt(call.words, "n:")
        job = self.all[call.environment["PBS_JOBID"]]
        self.run_task(job, job.chunks[int(dict(options)["-n"])]["host"], command, job.variables, call)

    def variables(self, job):
        (nodes := self.folder / f"nodes.{job.id}").write_text("".join(f"{each['host']}\n" for each in job.chunks))
        own = {"JOBID": job.id, "JOBNAME": job.name, "NODEFILE": nodes, "O_WORKDIR": job.call.folder}
        return {f"PBS_{name}": value for name, value in own.items()} | {"PBS_ENVIRONMENT": "PBS_BATCH"}

    def first_folder(self, job):
        return self.home


def _attributes(job, letter):
    place = ("scatter" if job.spread else "free") + ":excl" * job.whole
    found = {"Job_Name": job.name, "job_state": letter, "Resource_List.place": place}
    found["Resource_List.walltime"] = job.seconds
    if not job.began:
        return found | {"comment": letter == "Q" and "Not Running: Insufficient amount of resource: ncpus"}
    hosts, vnodes = [], []
    for index, chunk in enumerate(job.chunks):
        hosts.append(f"{chunk['host']}/{index}" + f"*{chunk['cpus']}" * (chunk["cpus"] > 1))
        memory = chunk["memory"] and f"{int(chunk['memory'].removesuffix('mb')) * 1024}kb"
        amounts = {"ncpus": chunk["cpus"], "mem": memory, "ngpus": chunk["gpus"]}
        vnodes.append(f"({chunk['host']}{''.join(f':{name}={each}' for name, each in amounts.items() if each)})")
    return found | {"exec_host": "+".join(hosts), "exec_vnode": "+".join(vnodes), "stime": time.ctime(job.began)}
