"""`python -m pilot.managed_db.value_server FOLDER PORT`: serves large values to hosts that do not see the folder.

Such a host leaves a request in the managed MongoDB, and this process copies the file into the Session's blobs. It runs
beside the server, since a value must stay readable when its Session has no service.
"""

import contextlib
import sys
import time
from pathlib import Path

from pilot.model.errors import DatabaseError, DoesNotExist
from pilot.store.address import Address
from pilot.store.backends.mongo import REQUESTS, MongoBackend
from pilot.store.lease import LOOPBACK
from pilot.store.session_store import SessionStore

from .server import Server, with_authority

_POLL_INTERVAL = 0.25


def serve(folder: Path, port: int) -> None:
    server = Server(folder)
    url = with_authority(server.url(LOOPBACK, port), server.authority)
    requests = MongoBackend(Address(url, REQUESTS))
    is_announced = False
    while True:
        with contextlib.suppress(DatabaseError):
            if not is_announced:
                requests.announce_value_server()
                is_announced = True
            for database, session, file in requests.value_requests():
                # The reader of a missing file finds no blob, and says so.
                missing = contextlib.suppress(DoesNotExist, OSError)
                with contextlib.closing(MongoBackend(Address(url, database))) as backend, missing:
                    SessionStore(backend, session).files.upload(file)
                requests.answer_value_request(database, session, file)
        time.sleep(_POLL_INTERVAL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
