"""Runs a unit that is a program or a shell line."""

import errno
import os
import resource
import shutil

from msgspec.structs import replace

from pilot.model.booking import ranks_of
from pilot.model.records import Blob, Outcome
from pilot.store.blobs import inline_or_blob
from pilot.system import linux

from ..context import encoded
from ..core.events import Spawned
from ..core.execution import Result
from ..handler import Handler
from ..node.allocation import NODES
from ..processes import ProcessTree
from ..sandbox import Sandbox, last_line
from . import mpi
from .command_line import command_line, keeps_shell, own_environment

_ADVICE = {
    errno.ENOENT: "Give an absolute path, or one on the pilot's PATH; a relative one starts from {folder}",
    errno.EACCES: "Make it executable (chmod +x)",
    errno.ENOEXEC: "A script needs a first line such as #!/bin/bash",
}


class CommandHandler(Handler):
    def start(self) -> None:
        order, profile, self._settings = self.execution.order, self.execution.profile, self.execution.settings
        self._is_mpi = profile.mpi
        if profile.kernel is not None:
            kernel, own = self.context.ticket.spec.kernels[profile.kernel], self._settings
            self._is_mpi |= kernel.mpi
            self._settings = replace(
                own,
                executable=kernel.executable,
                environment=kernel.environment | own.environment,
                pre_exec=kernel.pre_exec + own.pre_exec,
            )
        self._sandbox = Sandbox(
            self.sandbox_path, None if self._settings.stdout or self._settings.stderr else self.context.sandboxes
        )
        self._folder = self._settings.cwd or self._sandbox.path
        try:
            self._sandbox.make()
            if self._settings.cwd is not None:
                os.stat(self._folder)  # Otherwise a missing folder could be created for the output files.
            self._sandbox.open_streams(self._settings, self._folder, order.number, order.resumed)
        except OSError as error:
            self._conclude(Outcome(), f"its folder or files cannot be opened: {error}")
            return
        self._spawn()

    @property
    def signals_group(self) -> bool:
        return keeps_shell(self._settings)

    def _spawn(self) -> None:
        context, settings, place = self.context, self._settings, self.execution.booking.place
        order, profile = self.execution.order, self.execution.profile
        threads = profile.cores / ranks_of(profile) if self._is_mpi else profile.cores
        variables = {"PILOT_UNIT_ID": order.uid, "PILOT_ATTEMPT": str(order.number), "PWD": self._folder}
        launcher = []
        if self._is_mpi:
            variables |= {name: value for name, value in mpi.DEFAULTS.items() if name not in context.environment}
            line = context.ticket.spec.mpi_launch
            launcher = mpi.launcher(self._shares(), max(1, int(threads)), context.machine.gpus.variable, line)
        whole = (
            context.environment | context.slot_variables(threads, place.devices) | variables if settings.expand else {}
        )
        own = own_environment(settings, whole)
        argv = command_line(settings, whole | own, launcher, trapped=profile.checkpoint_signal)
        try:
            if "PATH" in own and "/" not in argv[0]:  # posix_spawnp would search the agent's PATH.
                argv[0] = shutil.which(argv[0], path=own["PATH"]) or argv[0]
            environment = context.slot_environment(threads, place.devices) | encoded(variables | own)
            descriptors = self._sandbox.descriptors
            self.tree = context.processes.spawn(
                argv, environment, descriptors, self._folder, place.cores, self.on_main_exit, self._ended
            )
        except OSError as error:
            advice = _ADVICE.get(error.errno or 0, "").format(folder=self._folder)
            failure = f"{argv[0]!r} cannot be started: {error.strerror}. {advice}".rstrip(". ")
            message = os.fsencode(failure + "\n")
            code = 127 if error.errno == errno.ENOENT else 126  # A shell gives these codes.
            self._conclude(Outcome(code, stderr=message, stderr_size=len(message)), failure)
        else:
            context.tell(Spawned(self.execution))

    def _shares(self) -> list[mpi.Share]:
        context, order, place = self.context, self.execution.order, self.execution.booking.place
        # Slurm's names for its nodes need not be their host names.
        names = context.environment[NODES].split(",") if NODES in context.environment else context.hosts
        if order.places:
            places = zip(order.places, order.devices, strict=True)
            return [mpi.Share(names[each.node], each.ranks, each.cores, gpus) for each, gpus in places]
        name = names[place.node] if names else context.machine.node.host
        gpus = [context.machine.gpus.ids[device] for device in place.devices]
        return [mpi.Share(name, ranks_of(self.execution.profile), place.cores, gpus)]

    def _ended(self, tree: ProcessTree) -> None:
        assert tree.code is not None and tree.usage is not None
        self._sandbox.recycle()
        (stdout, stdout_size), (stderr, stderr_size) = self._sandbox.tail(1), self._sandbox.tail(2)
        # The kernel's peak for a child starts at the agent's own, so below that a sample is more exact.
        peak, sampled = tree.usage.ru_maxrss * 1024, self.execution.peak_memory
        if sampled and tree.usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            peak = 0
        blobs: dict[Blob, bytes] = {}
        outcome = Outcome(
            tree.code,
            tree.usage.ru_utime + tree.usage.ru_stime,
            max(peak, sampled),
            None,
            inline_or_blob(stdout, blobs),
            inline_or_blob(stderr, blobs),
            stdout_size,
            stderr_size,
        )
        failure = None
        if tree.code:
            said = last_line(stderr) or ("the disk is full" if self._disk_full() else "")
            failure = f"it {linux.describe_exit(tree.code)}" + (f": {said}" if said else "")
        self._conclude(outcome, failure, blobs)

    def _disk_full(self) -> bool:
        try:
            return os.statvfs(self._sandbox.path).f_bavail == 0
        except OSError:
            return False

    def _conclude(self, outcome: Outcome, failure: str | None, blobs: dict[Blob, bytes] | None = None) -> None:
        self.finish(Result(outcome, failure, self._sandbox.close(), blobs))
