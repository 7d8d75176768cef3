"""Runs a unit that is a program or a shell line."""

import errno
import os
import resource
import shutil

from msgspec.structs import replace

from pilot.model.booking import ranks_of
from pilot.model.records import Outcome
from pilot.store.blobs import inline_or_blob
from pilot.system import linux

from ..job import Job, encoded
from ..node.allocation import NODES
from ..processes import Tree
from . import mpi
from .command_line import command_line, keeps_shell, own_environment
from .sandbox import Sandbox, last_line

_ADVICE = {
    errno.ENOENT: "Give an absolute path, or one on the pilot's PATH; a relative one starts from {folder}",
    errno.EACCES: "Make it executable (chmod +x)",
    errno.ENOEXEC: "A script needs a first line such as #!/bin/bash",
}


class CommandJob(Job):
    def start(self) -> None:
        self._is_mpi = self.profile.mpi
        if self.profile.kernel is not None:
            kernel, own = self.host.ticket.spec.kernels[self.profile.kernel], self.settings
            self._is_mpi |= kernel.mpi
            self.settings = replace(
                own,
                executable=kernel.executable,
                environment=kernel.environment | own.environment,
                pre_exec=kernel.pre_exec + own.pre_exec,
            )
        self._sandbox = Sandbox(
            self.sandbox_path, None if self.settings.stdout or self.settings.stderr else self.host.spares
        )
        self._folder = self.settings.cwd or self._sandbox.path
        try:
            self._sandbox.make()
            if self.settings.cwd is not None:
                os.stat(self._folder)  # so that the error names it, and no output folder is made in its place
            self._sandbox.open_streams(self.settings, self._folder, self.order.number, self.order.resumed)
        except OSError as error:
            self._conclude(Outcome(), f"its folder or files cannot be opened: {error}")
            return
        self._spawn()

    @property
    def signals_group(self) -> bool:
        return keeps_shell(self.settings)

    def _spawn(self) -> None:
        host, settings, place = self.host, self.settings, self.booking.place
        threads = self.profile.cores / ranks_of(self.profile) if self._is_mpi else self.profile.cores
        variables = {"PILOT_UNIT_ID": self.order.uid, "PILOT_ATTEMPT": str(self.order.number), "PWD": self._folder}
        launcher = []
        if self._is_mpi:
            variables |= {name: value for name, value in mpi.DEFAULTS.items() if name not in host.environment}
            line = host.ticket.spec.mpi_launch
            launcher = mpi.launcher(self._shares(), max(1, int(threads)), host.machine.gpus.variable, line)
        whole = host.environment | host.slot_variables(threads, place.devices) | variables if settings.expand else {}
        own = own_environment(settings, whole)
        argv = command_line(settings, whole | own, launcher, shield=self.profile.checkpoint_signal)
        try:
            if "PATH" in own and "/" not in argv[0]:  # posix_spawnp would search the agent's
                argv[0] = shutil.which(argv[0], path=own["PATH"]) or argv[0]
            environment = host.slot_environment(threads, place.devices) | encoded(variables | own)
            descriptors = self._sandbox.descriptors
            self.tree = host.processes.spawn(argv, environment, descriptors, self._folder, place.cores, self._ended)
        except OSError as error:
            advice = _ADVICE.get(error.errno or 0, "").format(folder=self._folder)
            failure = f"{argv[0]!r} cannot be started: {error.strerror}. {advice}".rstrip(". ")
            message = os.fsencode(failure + "\n")
            code = 127 if error.errno == errno.ENOENT else 126  # as from a shell
            self._conclude(Outcome(code, stderr=message, stderr_size=len(message)), failure)

    def _shares(self) -> list[mpi.Share]:
        host, order, place = self.host, self.order, self.booking.place
        # Slurm's names for its nodes need not be their host names.
        names = host.environment[NODES].split(",") if NODES in host.environment else host.hosts
        if order.places:
            places = zip(order.places, order.devices, strict=True)
            return [mpi.Share(names[each.node], each.ranks, each.cores, gpus) for each, gpus in places]
        name = names[place.node] if names else host.machine.node.host
        gpus = [host.machine.gpus.ids[device] for device in place.devices]
        return [mpi.Share(name, ranks_of(self.profile), place.cores, gpus)]

    def _ended(self, tree: Tree) -> None:
        assert tree.code is not None and tree.usage is not None
        self._sandbox.recycle()
        (stdout, stdout_size), (stderr, stderr_size) = self._sandbox.tail(1), self._sandbox.tail(2)
        # The kernel's peak for a child starts at the agent's own, so below that a sample knows better.
        peak = tree.usage.ru_maxrss * 1024
        if self.peak_memory and tree.usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            peak = 0
        outcome = Outcome(
            tree.code,
            tree.usage.ru_utime + tree.usage.ru_stime,
            max(peak, self.peak_memory),
            None,
            inline_or_blob(stdout, self.blobs),
            inline_or_blob(stderr, self.blobs),
            stdout_size,
            stderr_size,
        )
        failure = None
        if tree.code:
            said = last_line(stderr) or ("the disk is full" if self._disk_full() else "")
            failure = f"it {linux.describe_exit(tree.code)}" + (f": {said}" if said else "")
        self._conclude(outcome, failure)

    def _disk_full(self) -> bool:
        try:
            return os.statvfs(self._sandbox.path).f_bavail == 0
        except OSError:
            return False

    def _conclude(self, outcome: Outcome, failure: str | None) -> None:
        self.left_sandbox = self._sandbox.close()
        self.finish(outcome, failure)
