"""The dashboard's routes: the page, and the JSON API that it calls."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from pilot import BadParameter, DatabaseError, DoesNotExist, Overview, PilotException, Session, retry_session

from .guard import Guard
from .timeline import lay_out

_STATIC = Path(__file__).with_name("static")
_SESSIONS = 100
_PAGE = 25
_TIMELINE_UNITS = 1000
_CAUSES = 50
_CELL_LENGTH = 300
_STATUS = {DoesNotExist: 404, BadParameter: 400, DatabaseError: 503}


class Query(msgspec.Struct):
    """The query parameters of every route."""

    session: str = ""
    unit: str = ""
    state: str = ""  # Several states are joined by commas.
    search: str = ""
    page: int = 0
    newest_first: bool = False
    since: float | None = None
    until: float | None = None
    pilot: str = ""
    cause: str = ""  # This is a `Failure.cause_id`.
    all: bool = False
    waiting: bool = False


class Api:
    """Each public method is the route /api/ with its name."""

    def __init__(self, overview: Overview, database_url: str | None, database_name: str | None) -> None:
        self._overview, self._store = overview, (database_url, database_name)

    def sessions(self, _: Query) -> Any:
        found = self._overview.sessions(_SESSIONS + 1)
        return {"sessions": found[:_SESSIONS], "more": len(found) > _SESSIONS}

    def session(self, query: Query) -> Any:
        return self._overview.session(query.session)

    def activity(self, query: Query) -> Any:
        return self._overview.activity(query.session, query.since, query.until, points=60, smooth=True)

    def timeline(self, query: Query) -> Any:
        tries = self._overview.tries(query.session, _TIMELINE_UNITS, query.since, query.until)
        units = len({each["uid"] for each in tries})
        return lay_out(tries, time.time()) | {"latest": units if units >= _TIMELINE_UNITS else None}

    def failures(self, query: Query) -> Any:
        groups = self._overview.failures(query.session)
        causes = [
            {"cause": _shortened(group[0].cause), "count": len(group), "uid": group[0].uid, "name": group[0].name}
            | {"id": group[0].cause_id, "alike": all(each.cause == group[0].cause for each in group)}
            for group in groups[:_CAUSES]
        ]
        return {"causes": causes, "read": sum(map(len, groups)), "others": sum(map(len, groups[_CAUSES:]))}

    def forecast(self, query: Query) -> Any:
        return {"time_left": self._overview.time_left(query.session), "usage": self._overview.usage(query.session)}

    def units(self, query: Query) -> Any:
        chosen = (query.session, query.state.split(",") if query.state else None, query.search.strip())
        page = query.page
        rows = self._overview.units(*chosen, _PAGE, page * _PAGE, query.newest_first, query.cause)
        if page and not rows:  # Units have left the chosen state, so this page is gone.
            return self.units(msgspec.structs.replace(query, page=0))
        # A short page is the last, which saves a second search through every unit.
        total = page * _PAGE + len(rows) if len(rows) < _PAGE else self._overview.count_units(*chosen, query.cause)
        for row in rows:
            row["command"], row["reason"] = _shortened(row["command"]), _shortened(row["reason"])
        return {"rows": rows, "total": total, "page": page, "size": _PAGE}

    def unit(self, query: Query) -> Any:
        unit = self._overview.unit(query.session, query.unit)
        # The metadata is sent as text, since a browser would round large integers and refuse NaN.
        return unit | {"metadata": unit["metadata"] and json.dumps(unit["metadata"], ensure_ascii=False)}

    def pilot(self, query: Query) -> Any:
        return self._overview.pilot(query.session, query.pilot)

    def cancel(self, query: Query) -> Any:
        ((manager, uids),) = self._chosen(query).items()
        with Session(*self._store, uid=query.session) as session:
            session.get_unit_managers(manager).cancel_units(uids)

    def retry(self, query: Query) -> Any:
        """Retry the `unit`, those that failed for the `cause`, or `all`. `waiting` only starts a pilot."""
        chosen = {} if query.all or query.waiting else self._chosen(query, query.cause)
        if self._overview.session(query.session)["closed"]:
            Session(*self._store, uid=query.session, resume=True).detach()
        with Session(*self._store, uid=query.session) as session:
            get = session.get_unit_managers
            units = [unit for manager, uids in chosen.items() for unit in get(manager).get_units(uids)]
            retried = retry_session(session, None if query.all else units)
            return {"units": sum(map(len, retried.units.values())), "pilot": retried.pilot and retried.pilot.uid}

    def _chosen(self, query: Query, cause: str = "") -> dict[str, list[str]]:
        """The uids of the units that failed for the cause, or else of the query's unit, by manager."""
        search = None if cause else query.unit
        rows = self._overview.units(query.session, search=search, cause=cause, limit=None) if cause or search else []
        chosen: dict[str, list[str]] = {}
        for row in rows:
            if cause or row["uid"] == query.unit:
                chosen.setdefault(row["manager_id"], []).append(row["uid"])
        if not chosen:
            what = "that is failed for this cause" if cause else repr(query.unit)
            raise DoesNotExist(f"The Session {query.session!r} has no unit {what}.")
        return chosen


def _shortened(text: str | None) -> str | None:
    return text and text[:_CELL_LENGTH]


def create_app(overview: Overview, database_url: str | None, database_name: str | None, token: str) -> Starlette:
    api = Api(overview, database_url, database_name)
    readers = [api.sessions, api.session, api.activity, api.timeline, api.failures, api.units, api.unit]
    readers += [api.forecast, api.pilot]
    routes = [
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Mount("/static", StaticFiles(directory=_STATIC)),
        *(_route(handler, "GET") for handler in readers),
        *(_route(handler, "POST") for handler in (api.cancel, api.retry)),
    ]
    # The Host check stops a web site that has pointed its own name at loopback. Any port passes, for SSH tunnels.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[hosts, Middleware(Guard, token=token, page=_STATIC / "index.html")])


def _route(handler: Callable[[Query], Any], method: str) -> Route:
    def respond(request: Request) -> Response:
        try:
            content, status = handler(msgspec.convert(dict(request.query_params), Query, strict=False)), 200
        except msgspec.ValidationError as error:
            content, status = {"error": str(error)}, 400
        except PilotException as error:
            content = {"error": str(error)}
            status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 409)
        # The JSON is ASCII, because escapes can also carry file names that are not UTF-8.
        return Response(json.dumps(content, separators=(",", ":")), status, media_type="application/json")

    return Route(f"/api/{handler.__name__}", respond, methods=[method])
