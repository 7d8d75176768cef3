"""Runs a unit that is a program or a shell line."""

import errno
import os
import resource
import shutil
from functools import partial

from msgspec.structs import replace

from pilot.model.booking import ranks_of
from pilot.model.records import Blob, Outcome
from pilot.store.blobs import inline_or_blob
from pilot.system import linux

from ..capacity import is_shortage
from ..context import encoded
from ..core.events import Spawned
from ..core.execution import Result
from ..handler import Handler
from ..operations import Failure
from ..processes import ProcessTree
from ..sandbox import Sandbox, last_line
from . import container, mpi
from .command_line import command_line, keeps_shell, own_environment
from .diagnosis import folder_fault, why_not_started, why_shell_failed


class CommandHandler(Handler):
    sandbox: Sandbox
    may_overlap = True
    _result: Result | None = None  # An operation leaves it here.
    _exit_code: int | None = None

    def start(self) -> None:
        profile, self._settings = self.execution.profile, self.execution.settings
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
        self.sandbox = Sandbox(
            self.sandbox_path, None if self._settings.stdout or self._settings.stderr else self.context.sandboxes
        )
        self._folder = self._settings.cwd or (self.own_folder if self._settings.scratch else self.sandbox.path)
        self.spawning = self.context.processes.new_tree(self._folder, self.on_main_exit, self._ended)
        self.run_operation(self._open_and_spawn, self._on_spawned)

    def on_given_up(self) -> None:
        self.finish(Result(Outcome(self._exit_code), has_sandbox=True))

    @property
    def signals_group(self) -> bool:
        return keeps_shell(self._settings)

    def _open_and_spawn(self) -> None:
        order, settings = self.execution.order, self._settings
        self.in_use = settings.cwd
        # Without this check, a missing folder could be created for the output files.
        if settings.cwd is not None and settings.cwd != self.sandbox.path and (fault := folder_fault(settings.cwd)):
            self._close(Outcome(), f"it cannot be started: {fault}")
            return
        self.in_use, self._inherited = settings.environment_file, self.context.environment
        if settings.environment_file is not None:
            try:
                self._inherited = self.context.submitted_environment(settings.environment_file)
            except OSError as error:
                if is_shortage(error):
                    raise
                self._close(Outcome(), f"this host cannot read the environment that it was submitted in: {error}")
                return
        self.in_use = None
        try:
            self.sandbox.make()
            self.sandbox.open_streams(settings, self._folder, order.number, order.resumed)
        except OSError as error:
            if is_shortage(error):
                raise
            self._close(Outcome(), f"its folder or files cannot be opened: {error}")
        else:
            self._spawn()

    def _on_spawned(self, error: Failure) -> None:
        tree, self.spawning, self.in_use = self.spawning, None, None
        if tree is not None and tree.pid:
            self.tree, tree.grace = tree, self.execution.grace
            tree.has_container = self._settings.container is not None
            self.context.processes.follow(tree)
            self.context.tell(Spawned(self.execution))
        elif error is not None:
            self.run_operation(partial(self._close, Outcome(), f"it cannot be started: {error}"), self._on_closed)
        else:
            self._on_closed(None)

    def _spawn(self) -> None:
        context, settings, place = self.context, self._settings, self.execution.booking.place
        order, profile = self.execution.order, self.execution.profile
        threads = profile.cores / ranks_of(profile) if self._is_mpi else profile.cores
        variables = {"PILOT_UNIT_ID": order.uid, "PILOT_ATTEMPT": str(order.number), "PWD": self._folder}
        launcher = []
        if self._is_mpi:
            variables |= {name: value for name, value in mpi.DEFAULTS.items() if name not in self._inherited}
            line = context.ticket.spec.mpi_launch
            program, machine = settings.executable or "".join((settings.command or "").split()[:1]), context.machine
            each = max(1, int(threads))
            launcher = mpi.launcher(self._shares(), each, machine.gpus.variable, program, line, machine.job)
        whole = self._inherited | context.slot_variables(threads, place.devices) | variables if settings.expand else {}
        own = own_environment(settings, whole)
        whole = whole | own
        if settings.container is not None:
            if self._is_mpi:
                variables |= {
                    name: value for name, value in container.MPI_DEFAULTS.items() if name not in self._inherited
                }
            launcher += self._enter(
                settings.container, context.slot_variables(threads, place.devices) | variables | own
            )
            settings, own = container.with_shell_inside(settings, profile.checkpoint_signal), container.on_host(own)
        argv = command_line(settings, whole, launcher, trapped=profile.checkpoint_signal)
        self.in_use, self._search_path = argv[0], own.get("PATH", self._inherited.get("PATH", os.defpath))
        try:
            submitted = settings.environment_file is not None
            if ("PATH" in own or submitted) and "/" not in argv[0]:  # posix_spawnp would search the agent's PATH.
                argv[0] = shutil.which(argv[0], path=self._search_path) or argv[0]
            if submitted:
                inherited = encoded(self._inherited | context.slot_variables(threads, place.devices))
            else:
                inherited = context.slot_environment(threads, place.devices)
            environment = inherited | encoded(variables | own)
            if self.given_up or self.spawning is None:
                return
            context.processes.spawn(self.spawning, argv, environment, self.sandbox.descriptors, place.cores)
        except OSError as error:
            if is_shortage(error):
                raise
            failure = why_not_started(argv[0], error, self._folder, self._search_path)
            message = os.fsencode(failure + "\n")
            code = 127 if error.errno == errno.ENOENT else 126  # A shell gives these codes.
            self._close(Outcome(code, stderr=message, stderr_size=len(message)), failure)
        else:
            if settings.stdin or settings.stdout or settings.stderr:
                self.sandbox.close_input()
                self.sandbox.park_named_outputs(pipes_too=True)

    def _enter(self, image: str, variables: dict[str, str]) -> list[str]:
        """The words that start the program in its container."""
        context, place = self.context, self.execution.booking.place
        paths = container.mount_points([self._folder, *container.paths_of(self._settings, context.ticket.root)])
        return container.launcher(image, paths, variables, context.machine.gpus if place.devices else None)

    def _shares(self) -> list[mpi.Share]:
        context, order, place = self.context, self.execution.order, self.execution.booking.place
        job, hosts = context.machine.job, context.hosts or (context.machine.node.host,)
        names = [node.name for node in job.nodes] if job else hosts
        if order.places:
            places = zip(order.places, order.devices, strict=True)
            return [
                mpi.Share(names[each.node], hosts[each.node], each.ranks, each.cores, gpus) for each, gpus in places
            ]
        name, gpus = names[place.node], [context.machine.gpus.ids[device] for device in place.devices]
        return [mpi.Share(name, context.machine.node.host, ranks_of(self.execution.profile), place.cores, gpus)]

    def _ended(self, tree: ProcessTree) -> None:
        self.tree, self._exit_code = None, tree.code
        self.on_main_exit()
        self.run_operation(partial(self._collect, tree), self._on_closed)

    def _collect(self, tree: ProcessTree) -> None:
        self.sandbox.recycle()
        (stdout, stdout_size), (stderr, stderr_size) = self.sandbox.tail(1), self.sandbox.tail(2)
        cpu_time, peak = 0.0, self.execution.peak_memory
        if (usage := tree.usage) is not None:
            cpu_time = usage.ru_utime + usage.ru_stime
            # The kernel's peak for a child starts at the agent's own, so below that a sample is more exact.
            if not peak or usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
                peak = max(peak, usage.ru_maxrss * 1024)
        blobs: dict[Blob, bytes] = {}
        outcome = Outcome(
            tree.code,
            cpu_time,
            peak,
            None,
            inline_or_blob(stdout, blobs),
            inline_or_blob(stderr, blobs),
            stdout_size,
            stderr_size,
        )
        self._close(outcome, self._failure(tree.code, stderr) if tree.code else None, blobs)

    def _failure(self, code: int, stderr: bytes) -> str:
        settings = self._settings
        lines = (settings.executable or settings.command or "", *settings.pre_exec, *settings.post_exec)
        # The files of this host say nothing of a container's.
        said = not settings.container and why_shell_failed(code, stderr, lines, self._folder, self._search_path)
        said = said or (mpi.wrong_library(stderr) if self._is_mpi else None)
        said = said or last_line(stderr) or ("the disk is full" if self._disk_full() else "")
        return f"it {linux.describe_exit(code)}" + (f": {said}" if said else "")

    def _disk_full(self) -> bool:
        try:
            return os.statvfs(self.sandbox.path).f_bavail == 0
        except OSError:
            return False

    def _close(self, outcome: Outcome, failure: str | None, blobs: dict[Blob, bytes] | None = None) -> None:
        self.in_use = None
        self._result = Result(outcome, failure, self.sandbox.close(), blobs)

    def _on_closed(self, error: Failure) -> None:
        self.finish(self._result or Result(Outcome(self._exit_code), f"its output cannot be read: {error}", True))
