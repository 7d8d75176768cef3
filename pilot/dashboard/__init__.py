"""A live page of a store's Sessions, served on loopback."""

from importlib.util import find_spec

from pilot import PilotException

__all__ = ["serve"]


def serve(
    database_url: str | None = None, database_name: str | None = None, port: int = 0, open_browser: bool = True
) -> None:
    """Serve the dashboard on 127.0.0.1 until Ctrl-C, and print its address, which holds the access token.

    `database_url` and `database_name` choose the store, as for `Session`. With `port=0` any free port is taken.
    """
    if missing := [name for name in ("starlette", "uvicorn") if find_spec(name) is None]:
        raise PilotException(
            f"The dashboard needs {' and '.join(missing)}. Install its extra: pip install 'pilot-jobs[dashboard]'"
        )
    from .server import run  # It needs the optional libraries.

    run(database_url, database_name, port, open_browser)
