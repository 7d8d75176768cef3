"""Runs the dashboard's web server, and opens the browser."""

import contextlib
import os
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn

from pilot import BadParameter, Overview
from pilot.frontend import Phrase, Topic

from .app import create_app


def run(database_url: str | None, database_name: str | None, port: int, open_browser: bool) -> None:
    with _listen(port) as listener, Overview(database_url, database_name, _for_page) as overview:
        token, port = secrets.token_urlsafe(24), listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}/?token={token}"
        app = create_app(overview, database_url, database_name, token)
        # The access log is off, because the page's address holds the token.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=2
        )
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:

            def announce() -> None:
                if open_browser:
                    stack.enter_context(_browser(url))
                print(f"The dashboard is at {url}")
                if "SSH_CONNECTION" in os.environ:
                    tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}"
                    print(f"To reach it from your own machine: {tunnel}")
                print("Ctrl-C stops it; your Sessions go on.", flush=True)

            _Server(config, announce).run([listener])


class _Server(uvicorn.Server):
    """Announces itself only once it handles Ctrl-C, which would otherwise break into the making of the event loop."""

    def __init__(self, config: uvicorn.Config, announce: Callable[[], None]) -> None:
        super().__init__(config)
        self._announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()


def _for_page(phrase: Phrase) -> str:
    """The page has a button for what a script does with a Python call."""
    words = {Topic.NO_LIVE_PILOT: "no pilot is running", Topic.ADD_PILOT: 'Use "Start a pilot" above, or `pilot add`'}
    return words.get(phrase.topic, phrase.text)


def _listen(port: int) -> socket.socket:
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port < 1 << 16:
        raise BadParameter(f"port must be a whole number from 0 to 65535, not {port!r}.")
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise BadParameter(f"Port {port} cannot be used: {why}. Choose another, or 0 for any free one.") from None


@contextlib.contextmanager
def _browser(url: str) -> Iterator[None]:
    """Open `url` by way of a private file: every user of this machine can read a browser's command line."""
    with tempfile.NamedTemporaryFile("w", prefix="pilot-dashboard-", suffix=".html") as page:
        print(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}">', file=page, flush=True)
        # Without a display, `webbrowser` would take over the terminal with a text browser.
        if any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")):
            threading.Thread(target=webbrowser.open, args=[Path(page.name).as_uri()], daemon=True).start()
        yield
