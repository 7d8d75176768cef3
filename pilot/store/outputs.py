"""Which unit of a Session last writes each path. The rows lie among the blobs, since every store has that table."""

from collections.abc import Collection, Iterable

from pilot.model.messages import Entry
from pilot.model.work import LastWriters, folders_of, write_serial

from .backends.base import Backend, Prefix, Row, Where, pages

_PATH, _FOLDER = "output:", "output-folder:"  # The second kind of row says that a folder has outputs within it.


def put_outputs(backend: Backend, session: str, entries: Iterable[Entry]) -> None:
    rows: dict[str, Row] = {}
    for entry in entries:
        for position, (path, uid) in enumerate(entry.outputs):
            rows[_PATH + path] = _PATH + path, write_serial(entry.number, position), uid.encode()
            rows.update((_FOLDER + folder, (_FOLDER + folder, 0, b"")) for folder in folders_of(path))
    backend.put("blobs", session, list(rows.values()))


def last_writers(backend: Backend, session: str, paths: Collection[str], folders: Collection[str]) -> LastWriters:
    """The stored writers of `paths`, and of all that lies within `folders`."""

    def find(where: Where) -> list[Row]:
        return backend.find("blobs", {"session": session, **where}, ["uid", "version", "body"])

    names = [_PATH + path for path in paths] + [_FOLDER + folder for folder in folders]
    rows = [row for page in pages(names) for row in find({"uid": page})]
    for folder in [name.removeprefix(_FOLDER) for name, _, _ in rows if name.startswith(_FOLDER)]:
        rows += find({"uid": Prefix(f"{_PATH}{folder}/")})
    return {name.removeprefix(_PATH): (serial, uid.decode()) for name, serial, uid in rows if name.startswith(_PATH)}
