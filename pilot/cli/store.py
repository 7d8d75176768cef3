"""The store that a command works on, and the Sessions and units in it that the user names."""

import contextlib
import difflib
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import pilot as library
from pilot import BadParameter, DoesNotExist, frontend

from .options import option
from .output.wording import in_commands

if TYPE_CHECKING:
    from pilot import ComputeUnit, Overview, Session

QUEUE = "queue"  # The standing Session that `pilot submit` adds to by default.
_FEW_NAMES = 10  # Up to this many names are searched for one by one. For more, all units are read once.


@dataclass
class Store:
    db: Annotated[
        str | None, option("The store", "URL", "managed, mongodb://... or sqlite:///... (default: $PILOT_DB_URL).")
    ] = None
    db_name: Annotated[str | None, option("The store", "NAME", "The MongoDB database, if the URL names none.")] = None

    def overview(self, reworded: bool = False) -> "Overview":
        """With `reworded`, the reasons of waiting units name commands in place of Python calls."""
        return library.Overview(self.db, self.db_name, in_commands if reworded else str)

    def names(self) -> list[str]:
        """The names that a new Session cannot have."""
        in_files = [name for name, url in self._others().items() if url != "managed"]
        return [*library.list_sessions(self.db, self.db_name), *in_files]

    @property
    def is_sqlite(self) -> bool:
        return (self.db or os.environ.get("PILOT_DB_URL") or "sqlite:").startswith("sqlite:")

    def urls_of(self, names: Iterable[str]) -> set[str | None]:
        """The stores that have these Sessions, each as `--db` would name it."""
        others = self._others()
        return {others.get(name, self.db) for name in names}

    def _others(self) -> dict[str, str]:
        return {} if self.db is not None or os.environ.get("PILOT_DB_URL") else frontend.other_sessions()

    def require(self, name: str | None) -> str:
        """Return `name`, or the newest Session's name for None. Raise DoesNotExist if there is no such Session."""
        others = self._others()
        if name is not None and name in others:
            return name
        if name is None and others:
            with self.overview() as overview:
                newest = overview.sessions(limit=1)
            return newest[0]["uid"] if newest else [*others][-1]  # Opening that one says why it cannot be read.
        names = [*others, *library.list_sessions(self.db, self.db_name)]
        if name is None and names:
            return names[-1]
        if name is None:
            raise DoesNotExist("There are no Sessions yet. Try: pilot run --range 1-10 -- echo {}")
        if name not in names:
            near = [each for each in reversed(names) if name in each] or difflib.get_close_matches(name, names, 1)
            advice = f"Did you mean {near[0]!r}?" if near else f"`{self.hint('sessions')}` lists them."
            raise DoesNotExist(f"There is no Session {name!r}. {advice}")
        return name

    @contextlib.contextmanager
    def open(self, name: str | None, reopen: bool = False) -> Iterator["Session"]:
        """Attach to an existing Session, and detach afterwards. `reopen` lets a closed Session take work again."""
        uid = self.require(name)
        if reopen:
            library.Session(self.db, self.db_name, uid=uid, resume=True).detach()
        with library.Session(self.db, self.db_name, uid=uid) as session:
            yield session

    def hint(self, *words: str) -> str:
        """A command for the user to type next. A URL that may hold a password is left for the user to fill in."""
        url = self.db and ("URL" if "://" in self.db and any(each in self.db for each in "@?") else self.db)
        flags = [*(["--db", url] if url else []), *(["--db-name", self.db_name] if self.db_name else [])]
        return shlex.join(["pilot", *words, *flags])

    def find_rows(self, session: str, names: list[str]) -> list[Mapping[str, Any]]:
        """The units with these uids or names. One name may stand for several."""
        found = {}
        with self.overview() as overview:
            rows = overview.units(session, limit=None) if len(names) > _FEW_NAMES else None
            index = _indexed(rows or [])
            for name in names:
                if rows is None:
                    index = _indexed(overview.units(session, search=name, limit=None))
                if name not in index:
                    raise DoesNotExist(f"{session} has no unit {name!r}. `{self.hint('units', session)}` lists them.")
                exact = [row for row in index[name] if row["uid"] == name]  # A small id may be another's name too.
                found.update({row["uid"]: row for row in exact or index[name]})
        return list(found.values())

    def find_units(self, session: "Session", names: list[str]) -> dict[str, list["ComputeUnit"]]:
        """Handles for `find_rows`, by their manager's uid."""
        uids: dict[str, list[str]] = {}
        for row in self.find_rows(session.uid, names):
            uids.setdefault(row["manager_id"], []).append(row["uid"])
        return {manager: session.get_unit_managers(manager).get_units(own) for manager, own in uids.items()}

    def find_unit(self, session: "Session", name: str) -> "ComputeUnit":
        first, *others = (unit for units in self.find_units(session, [name]).values() for unit in units)
        if others:
            uids = ", ".join(unit.uid for unit in [first, *others[:2]])
            raise BadParameter(f"{len(others) + 1} units are called {name!r}. Give a uid, such as {uids}.")
        return first


def _indexed(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    index: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        for key in {row["uid"], row["name"]}:
            index.setdefault(key, []).append(row)
    return index
