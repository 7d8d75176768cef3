"""The dashboard's token check and security headers."""

import secrets
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_REFUSAL = "This needs the dashboard's token. Open the whole address that `pilot dashboard` printed."


class Guard:
    """Middleware that demands the token for everything except the static files.

    The token is not kept in a cookie, because a browser would also send that to other users' servers on this host's
    other ports.
    """

    def __init__(self, app: ASGIApp, token: str, page: Path) -> None:
        self._app, self._token, self._page = app, token.encode(), page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # The page is a static file with no data in it. Without the token it asks for the new address.
        refusal = FileResponse(self._page, 403) if scope["path"] == "/" else PlainTextResponse(_REFUSAL, 403)
        app = self._app if self._admits(Request(scope)) else refusal
        await app(scope, receive, send_with_headers)

    def _admits(self, request: Request) -> bool:
        path = request.scope["path"]
        if path == "/":
            given = request.query_params.get("token", "")
        else:
            given = request.headers.get("Authorization", "").removeprefix("Bearer ")
        return path.startswith("/static/") or secrets.compare_digest(given.encode(), self._token)
