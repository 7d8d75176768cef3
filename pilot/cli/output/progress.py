"""A progress line that stays below the units' output."""

import os
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Self, TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from pilot import FINAL, PilotException, State

from .formats import duration, tally
from .terminal import plain, sanitised, say, write_output

_REDRAW = 0.1
_LOG_EVERY = 60.0  # Progress is logged this often if stderr is not a terminal.
_SAMPLES = 200  # The rate is measured over this many changes of the finished count.
_MAX_HELD_BYTES = 1 << 20


class Progress:
    """Polls `counts` for the units by state, and `note` for why none is running, in a thread of its own."""

    def __init__(self, counts: Callable[[], Mapping[Any, int]], note: Callable[[], str], quiet: bool) -> None:
        self._counts, self._note, self._quiet = counts, note, quiet
        console = Console(stderr=True)
        self._live = None
        if not quiet and sys.stderr.isatty() and not console.is_dumb_terminal:
            options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
            self._live = Live(console=console, **options)  # type: ignore[arg-type]
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._held, self._lock = bytearray(), threading.RLock()
        self._piped = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
        self._drawn = self._written = 0.0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if self._live is not None:
            self._live.start()
        if not self._quiet:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._live is not None:
            self._thread.join(2)
            self._flush()
            self._live.stop()

    def write(self, stream: TextIO, data: bytes) -> None:
        if not data:
            return
        if stream.isatty() and not data.endswith(b"\n"):
            data += b"\n"
        if self._live is None or not stream.isatty():
            self._clear_line()
            write_output(stream, data)
            return
        with self._lock:  # Output waits for the next redraw, as drawing for every unit would slow a quick sweep.
            self._held += data
            if len(self._held) > _MAX_HELD_BYTES:
                self._flush()

    def _clear_line(self) -> None:
        """Clear the progress line for a moment. The reader of the pipe, such as tee, may print to the same terminal."""
        if self._live is not None and self._piped:
            with self._lock:
                if self._drawn > self._written:
                    self._live.update("", refresh=True)
                self._written = time.monotonic()

    def _flush(self) -> None:
        with self._lock:
            if self._held and self._live is not None:
                text = sanitised(self._held.decode(errors="surrogateescape"))
                self._live.console.print(Segments([Segment(text)]), crop=False)
                self._held.clear()

    def _tick(self) -> None:
        logged = time.monotonic()
        while not self._stop.wait(_REDRAW if self._live else 1):
            try:
                counts = self._counts()
                finished, total = sum(counts.get(state, 0) for state in FINAL), sum(counts.values())
                running = bool(counts.get(State.EXECUTING))
                forecast = (not running and self._note()) or self._rate_and_time_left(finished, total)
            except PilotException:  # If the error lasts, the wait in the main thread reports it.
                continue
            text = "  ".join(filter(None, [f"{finished:,}/{total:,}", tally(counts), plain(forecast)]))
            if self._live is not None:
                line = Table.grid(padding=(0, 1))
                line.add_column(width=(width := self._live.console.width // 7))
                line.add_column(width=self._live.console.width - width - 2)
                line.add_row(ProgressBar(total, finished), Text(text, no_wrap=True, overflow="ellipsis"))
                with self._lock:
                    self._flush()
                    if (now := time.monotonic()) - self._written > _REDRAW or now - self._drawn > 1:
                        self._live.update(line, refresh=True)
                        self._drawn = now
            elif time.monotonic() - logged > _LOG_EVERY:
                logged = time.monotonic()
                say(f"pilot: {text}")

    def _rate_and_time_left(self, finished: int, total: int) -> str:
        now, samples = time.monotonic(), self._samples
        if not samples or samples[-1][1] != finished:
            samples.append((now, finished))
        # The rate is measured up to the last change, so that it does not fall while long units run.
        (since, before), (until, _) = samples[0], samples[-1]
        if finished <= before:
            return ""
        rate = (finished - before) / (until - since)
        per, unit = next(((n, unit) for n, unit in ((1, "s"), (60, "min")) if rate * n >= 1), (3600, "h"))
        left = (total - finished) / rate - (now - until)
        return f"{rate * per:,.{int(rate * per < 10)}f}/{unit}" + (
            f", {duration(round(left))} left" if left >= 1 else ""
        )
