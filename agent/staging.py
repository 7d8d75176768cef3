"""The work on a unit's files before and after it runs. All of it may block, so none of it runs in the agent's loop."""

import os
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from pilot.launchers.base import AgentTicket
from pilot.model.errors import StagingError
from pilot.model.messages import Run
from pilot.model.records import Candidate, Files, Listing, Trace
from pilot.model.states import Action
from pilot.model.work import Directive, Settings, sandbox_path
from pilot.staging import traces
from pilot.staging.collisions import Copy, refuse_collisions
from pilot.staging.digests import ABSENT, path_digest, path_stamp
from pilot.staging.local import (
    STREAMS,
    Item,
    LocalStager,
    appears,
    locate,
    output_item,
    remove,
    unit_item,
    unshared_sandbox,
)
from pilot.staging.remote import LOCAL, FileSystem
from pilot.staging.wildcards import has_wildcards, matched_items, matches

from .scratch import ScratchDisk, bring_inputs, keep_outputs

_CLOCK_TICK = 0.011  # The kernel gives all changes within one tick the same time.
_DECLARED = "the contents of its inputs and outputs"


class UnitFiles:
    """The files of one try. `prepare` and `collect` raise StagingError with the reason why the try fails."""

    def __init__(self, order: Run, settings: Settings, ticket: AgentTicket, disk: ScratchDisk) -> None:
        self._disk, self._is_local = disk, ticket.spec.local
        self._order, self._settings, self._root = order, settings, ticket.root
        self._host = FileSystem(urlsplit(ticket.spec.resource).netloc or None)  # as the submitter names it
        self._files, self._sandbox = order.files or Files(), sandbox_path(ticket.root, order.uid, order.order)
        self._watch = traces.Watch({*settings.outputs, *traces.stream_files(settings)})
        self.in_use = self._sandbox  # The path or paths that the present step touches.
        self._inputs = b""
        self._stale: dict[str, bytes] = {}  # The stamps of the outputs that existed before the try.
        self._shared_copies: dict[str, bytes] = {}  # The digests of the inputs that were staged into its `cwd`.

    def prepare(self) -> Candidate | None:
        """Stage and check the inputs. Return an earlier unit's outcome if that makes running this one needless."""
        settings, files = self._settings, self._files
        here = self._disk.make(self._order) if settings.scratch else settings.cwd or self._sandbox
        if not self._order.resumed:
            try:
                self._require_transfers()
                if settings.scratch:
                    bring_inputs(settings, self._sandbox, here)
                self._stage_in(here)
            except StagingError as error:
                raise StagingError(f"input staging failed: {error}") from None
        self._require_inputs()
        for path in settings.outputs:
            self.in_use = path
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            except OSError as error:
                raise StagingError(f"the folder of its output {path!r} cannot be made: {error.strerror}") from None
        if settings.cache:
            self._watch_inputs()
            self.in_use = _DECLARED
            if found := next(filter(self._can_reuse, files.candidates), None):
                return found
        if not self._order.resumed:
            self._note_stale_outputs()
            if self._order.number == files.clears_sandbox_at:
                self._clear_sandbox()
        return None

    def collect(self, on_waiting: Callable[[], None]) -> Trace | None:
        """Check and stage the outputs. `on_waiting` is called if one has to be waited for."""
        settings = self._settings
        for path in settings.outputs:
            self.in_use = path
            if not appears(partial(self._is_fresh, path), path, on_waiting):
                if os.path.exists(path):
                    raise StagingError(f"it did not write its output {path!r}; what is there is from before it ran")
                raise StagingError(f"it did not write its output {path!r}")
        self.in_use = _DECLARED
        valid = self._watch.release() and all(
            path_digest(path) in (digest, ABSENT) for path, digest in self._shared_copies.items()
        )
        try:
            if settings.scratch:
                self.in_use = "the copying of its outputs from its scratch folder"
                keep_outputs(settings, self._sandbox, self._disk.path(self._order))
            staged = self._stage_out(on_waiting)
        except StagingError as error:
            raise StagingError(f"output staging failed: {error}") from None
        self.in_use = _DECLARED
        return Trace(self._inputs, traces.outputs_digest(settings), staged, valid=valid) if settings.cache else None

    def _require_transfers(self) -> None:
        """The service has put these files in the sandbox, so they are missing only if this node has another."""
        for directive in () if self._is_local or self._settings.cwd else self._settings.input_staging:
            self.in_use = target = os.path.expanduser(locate(directive.target, self._sandbox, self._root))
            is_sent = directive.action is Action.TRANSFER and target.startswith(f"{self._root}/")
            if is_sent and not appears(partial(os.path.exists, target), target):
                raise StagingError(
                    f"{target!r} has not arrived on {os.uname().nodename}: {unshared_sandbox(self._root)}"
                )

    def _stage_in(self, here: str) -> None:
        settings, root, stager = self._settings, self._root, LocalStager()
        for position, directive in enumerate(settings.input_staging):
            if directive.action is Action.TRANSFER:
                continue
            target = locate(directive.target, here, root)
            self.in_use = f"the staging of {directive.source} to {target}"
            if directive.unit is not None:
                item = unit_item(directive.source, target, self._order.sources[directive.unit], root)
            else:
                item = Item(locate(directive.source, here, root), target)
                if item.source == item.destination or not os.path.exists(item.source):  # No earlier directive made it.
                    item = Item(locate(directive.source, settings.folder, root), target)
            item = item.expanded()
            if directive.action is Action.MOVE and _moved_by_earlier_try(item):
                continue
            if (expected := self._files.sources.get(position)) is None:
                stager.apply(directive.action, item)
                continue
            # A link is read while the unit runs, a copy only while it is made, and a move reads nothing.
            watch = self._watch if directive.action is Action.LINK else traces.Watch()
            watch.add(item.source, expected)
            if directive.action is not Action.MOVE:
                stager.apply(directive.action, item)
            if watch is not self._watch and not watch.release():
                self._watch.spoil()
            if directive.action is Action.MOVE:
                stager.apply(directive.action, item)

    def _require_inputs(self) -> None:
        for path in self._settings.inputs:
            self.in_use = path
            # An input that another node has just written may take a moment to show here.
            if not (os.path.exists(path) or (self._files.added and appears(partial(os.path.exists, path), path))):
                raise StagingError(f"its input {path!r} does not exist")

    def _watch_inputs(self) -> None:
        settings, watch = self._settings, self._watch
        for path in settings.inputs:
            self.in_use = path
            if path not in settings.outputs:
                watch.add(path)
            # A pipe has no contents to compare, and a try before a checkpoint may have read other contents.
            if self._order.resumed or not (os.path.isfile(path) or os.path.isdir(path)):
                watch.spoil()
        for position, path in enumerate(traces.program_files(settings)):
            self.in_use = path
            watch.add(path, self._files.programs.get(position, b""))
        for position, expected in self._files.sources.items() if settings.cwd else ():
            directive = settings.input_staging[position]
            item = Item(directive.source, locate(directive.target, settings.cwd or "", self._root)).expanded()
            if os.path.isfile(item.destination):  # Other units may stage their own inputs to the same place.
                self._shared_copies[item.destination] = expected
                if path_digest(item.destination) != expected:
                    watch.spoil()
        self._inputs = traces.inputs_digest(settings)

    def _can_reuse(self, candidate: Candidate) -> bool:
        settings, trace = self._settings, candidate.outcome.trace
        if trace is None or trace.inputs != self._inputs or len(trace.staged) != len(settings.output_staging):
            return False
        return trace.outputs == traces.outputs_digest(settings) and all(
            directive.leaves_pilot or traces.is_delivered(self._output(directive), left)
            for directive, left in zip(settings.output_staging, trace.staged, strict=True)
        )

    def _note_stale_outputs(self) -> None:
        """An output that is an input too may stay as it is, and an empty folder holds nothing that is stale."""
        pause = 0.0
        for path in self._settings.outputs:
            self.in_use = path
            if path not in self._settings.inputs and (os.path.isfile(path) or _has_entries(path)):
                self._stale[path], changed = path_stamp(path), os.stat(path).st_ctime
                tick = 1 + _CLOCK_TICK if changed.is_integer() else _CLOCK_TICK  # Lustre keeps whole seconds.
                pause = max(pause, min(tick, changed + tick - time.time()))
        time.sleep(pause)  # A write from now on gets a later time.

    def _is_fresh(self, path: str) -> bool:
        return os.path.exists(path) and (path not in self._stale or path_stamp(path) != self._stale[path])

    def _clear_sandbox(self) -> None:
        """An earlier run of the script may have used this sandbox with other inputs."""
        self.in_use = self._sandbox
        for name in os.listdir(self._sandbox) if os.path.isdir(self._sandbox) else ():
            if name.partition(".")[0] not in STREAMS:
                remove(f"{self._sandbox}/{name}")

    def _output(self, directive: Directive) -> Item:
        settings = self._settings
        folder = settings.folder if os.path.isdir(settings.folder) else self._sandbox
        return output_item(directive, folder, self._sandbox, self._root, settings.cwd).expanded()

    def _stage_out(self, on_waiting: Callable[[], None]) -> tuple[Listing, ...]:
        """The service makes the transfers afterwards. Their sources are awaited here, where that holds nobody up."""
        directives, stager = self._settings.output_staging, LocalStager(durable=True)
        own = [each for each in directives if each.action is not Action.TRANSFER]
        self.in_use = "the targets of its output staging"
        present = [each for each in own if matches(each.source, self._output(each).source)]
        refuse_collisions([Copy(item) for each in present for item in self._matches(each)])
        listings: dict[Directive, Listing] = {}
        moved: dict[str, Listing] = {}
        for directive in sorted(directives, key=lambda each: each.action is Action.TRANSFER):
            self.in_use = f"the staging of {directive.source} to {directive.target}"
            item = self._output(directive)
            if directive.action is Action.TRANSFER and item.source in moved:
                listings[directive] = moved[item.source]
                continue
            if not (item.optional or appears(partial(_has_match, directive, item), item.source, on_waiting)):
                unmatched = ", and no file matches it" if has_wildcards(directive.source) else ""
                raise StagingError(f"{self._host.show(item.source)} does not exist{unmatched}")
            items = self._matches(directive)
            listings[directive] = _listing(item, items) if self._settings.cache else {}
            if directive.action is Action.MOVE and items == [item]:
                moved[item.source] = listings[directive]
            for each in items if directive.action is not Action.TRANSFER else ():
                stager.apply(directive.action, each)
        return tuple(listings[each] for each in directives)

    def _matches(self, directive: Directive) -> list[Item]:
        destination = None if directive.action is Action.TRANSFER else LOCAL
        return matched_items(directive.source, self._output(directive), LOCAL, destination)


def _has_match(directive: Directive, item: Item) -> bool:
    return any(map(os.path.exists, matches(directive.source, item.source)))


def _listing(item: Item, matched: list[Item]) -> Listing:
    if matched == [item]:
        return traces.listing(item.source)
    return traces.listing_of_matches([each.source for each in matched])


def _has_entries(path: str) -> bool:
    return os.path.isdir(path) and bool(os.listdir(path))


def _moved_by_earlier_try(item: Item) -> bool:
    target = item.destination
    moved = os.path.join(target, item.name) if os.path.basename(target) == "." else target
    return not os.path.exists(item.source) and os.path.exists(moved)
