"""`pilot rm`."""

import contextlib
import re
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

import pilot as library
from pilot import BadParameter, DoesNotExist
from pilot.cli.options import option, session_argument
from pilot.cli.output.formats import counted, size
from pilot.cli.output.rows import unfinished
from pilot.cli.output.terminal import say
from pilot.cli.store import Store

if TYPE_CHECKING:
    from pilot import Overview


def rm(
    store: Store,
    names: Annotated[list[str] | None, session_argument("Their names.")] = None,
    done: Annotated[bool, Option("--done", help="All that have finished, also with failures.")] = False,
    older_than: Annotated[str | None, option(None, "TIME", "All that finished this long ago, such as 30d.")] = None,
    force: Annotated[bool, Option("--force", "-f", help="Cancel unfinished units first.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print their names and delete nothing.")] = False,
) -> None:
    """Delete Sessions, with their records and stored output, and give their disk back."""
    age = _seconds(older_than) if older_than is not None else 0.0 if done else None
    if not names and age is None:
        raise BadParameter("Name the Sessions to delete, or give --done or --older-than.")
    chosen = [store.require(name) for name in dict.fromkeys(names)] if names else store.names()
    with store.overview() as overview:
        if not names:  # A job may be using a Session's file.
            readable = {row["uid"] for row in overview.sessions()}
            chosen = [name for name in chosen if name in readable]
        urls = store.urls_of(chosen)
        for name in () if force or age is not None else chosen:
            if count := unfinished(overview.session(name)["units"]):
                raise BadParameter(f"{name} has {counted(count, 'unfinished unit')}. Add --force to cancel them.")
        if not sum(_delete(store, overview, name, age, dry_run) for name in chosen):
            say(f"No Session has finished{f' {older_than} ago or earlier' if older_than else ''}.")
    for url in () if dry_run else urls or [store.db]:
        library.compact_store(url, store.db_name)


def _delete(store: Store, overview: "Overview", name: str, age: float | None, dry_run: bool) -> bool:
    def is_due() -> bool:
        return age is None or ((finished := overview.finish_time(name)) is not None and time.time() - finished >= age)

    with contextlib.suppress(DoesNotExist):  # Another process may have deleted it.
        if not is_due():
            return False
        if dry_run:
            print(name)
            return True
        taken = overview.size(name)
        if is_due():  # It may have been given work while its files were counted.
            with store.open(name) as session:
                session.close(cleanup=True)
            say(f"{name}: deleted ({size(taken)})")
            return True
    return False


def _seconds(text: str) -> float:
    """Refuse `30` and `6m`. A user who means days or months would otherwise lose nearly every finished Session."""
    if re.fullmatch(r"[\d. ]+m", text.strip(), re.IGNORECASE):
        raise BadParameter(f"--older-than {text} could mean minutes or months. Write the time as 30min or as 180d.")
    with contextlib.suppress(BadParameter):
        if text.strip() == "0" or not text.strip().replace(".", "").isdecimal():
            return library.timeout_seconds(text) or 0.0
    raise BadParameter(f"--older-than takes a time with its unit, such as 30d or 12h, not {text!r}.")
