"""The private state of an open Session, which `Session` and its managers share."""

import os
import socket
import threading
import time
from collections.abc import Iterable
from datetime import datetime

from msgspec.msgpack import encode
from msgspec.structs import replace

from pilot.client.connection import waits
from pilot.client.connection.connection import Connection
from pilot.client.connection.shielding import shielded
from pilot.client.describe.resources import Context, Resources
from pilot.launchers.environment import SubmitEnvironment
from pilot.model import records
from pilot.model.errors import BadParameter, DoesNotExist
from pilot.model.phrases import LIST_SESSIONS
from pilot.model.records import PilotSpec
from pilot.store import catalog, connect
from pilot.store.address import Address
from pilot.store.session_store import SessionStore
from pilot.system.state_folder import home
from pilot.system.uids import new_uid

from .earlier_run import EarlierRun
from .handles import ComputePilot, ComputeUnit, SessionConnection


class SessionState:
    """Makes or finds the Session in the store, and connects to it. The arguments are those of `Session`."""

    def __init__(self, address: Address, uid: str | None, name: str | None, resume: bool) -> None:
        backend = shielded(connect(address)) if address.path is None else connect(address)
        try:
            store = SessionStore(backend, uid or name or f"session.{datetime.now():%Y%m%d-%H%M%S}.{new_uid()[:6]}")
            self.is_new = uid is None and _create(store, name)
            if uid is not None and store.records.session() is None:
                raise DoesNotExist(f"The store {address} has no Session {uid!r}. {LIST_SESSIONS}")
            if uid is None and not self.is_new and not resume:
                raise BadParameter(
                    f"A Session named {name!r} exists already. Choose another name, carry on with resume=True, "
                    f"or look at it with Session(uid={name!r})."
                )
            self.connection: SessionConnection = Connection(address, store, ComputeUnit, ComputePilot)
        except BaseException:
            backend.close()
            raise
        mirror = self.connection.mirror
        catalog.record(mirror.session, address)
        self.reconnected = uid is not None and not resume
        self.takes_calls = not (self.reconnected and mirror.session.closed)  # Whether tasks may submit to it.
        self.opener: threading.Thread | None = threading.current_thread()  # This thread's tasks prefer it.
        self.in_block = False  # Whether a `with` block will end it.
        self.resources = Resources()
        # A script that resumes adds its contexts again, so only a reconnected Session takes the stored ones.
        if self.reconnected:
            self.resources.contexts = [Context(*fields) for fields in self.connection.store.records.contexts()]
        self.managers: dict[str, object] = {}  # This process's open handle of each manager, by uid.
        self.earlier = EarlierRun()
        if resume or name is not None:
            self.connection.set_owner(True)
        # At the end of a block, this is the `reopened` of the Session when this script found itself the last owner.
        self.seen_reopening: int | None = None

    def add_context(self, context: Context) -> None:
        """Add a context, and store all of them. They hold the path of a key, and never a secret."""
        self.resources.add_context(context)
        if not self.connection.closed:
            rows = [
                (
                    str(each.type),
                    each.user_id and str(each.user_id),
                    each.user_key and os.path.abspath(os.path.expanduser(each.user_key)),
                )
                for each in self.resources.contexts
            ]
            self.connection.store.records.put_contexts(rows)

    def recall_earlier_run(self) -> None:
        """Have new managers and pilots take up those that the Session has now."""
        with (mirror := self.connection.mirror).changed:
            self.earlier = EarlierRun(mirror.manager_records(), mirror.pilots.values())

    def count_unfinished(self) -> int:
        """Count the unfinished units. The answer is 0 only if no callback is left that could submit more."""
        connection = self.connection
        while True:
            seen = connection.mirror.manager_records()
            waits.await_callbacks(connection, None)
            chained = connection.mirror.callbacks.awaitable_subjects()
            connection.refresh()
            managers = connection.mirror.manager_records()
            if (count := sum(manager.unfinished for manager in managers)) or (managers == seen and not chained):
                return count

    def pilot_specs(self, descriptions: Iterable[object]) -> list[PilotSpec]:
        """Check pilots' descriptions, apply the resource configs, and save the environment that they start in."""
        address = self.connection.address
        specs = [self.resources.spec(description, address) for description in descriptions]
        if not specs:
            return []
        try:
            encode(specs)
        except UnicodeEncodeError as error:
            raise BadParameter(f"A pilot's description must be valid UTF-8, and {error.object!r:.80} is not.") from None
        origin = SubmitEnvironment.capture(address).save(self.connection.folder / "origins" / new_uid())
        return [replace(spec, origin=origin) for spec in specs]


def _create(store: SessionStore, name: str | None) -> bool:
    folder = home() / "sessions" / f"{catalog.folder_prefix(store.uid)}{new_uid()[:6]}"
    return store.records.create(records.Session(store.uid, time.time(), socket.gethostname(), str(folder), name))
