"""One status line for long work, on a terminal or in a notebook. A pipe gets nothing."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

_DELAY = 1.0  # Work that ends sooner shows nothing.
_status: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("status", default=None)


def report(text: str) -> None:
    """Say what is happening now. Does nothing outside `showing`."""
    if (status := _status.get()) is not None:
        status[0] = text


def conclude(text: str) -> None:
    """Leave one line where progress would have been shown."""
    if _is_watched() and _status.get() is None:
        print(text, file=sys.stderr)


@contextlib.contextmanager
def showing(title: str) -> Iterator[None]:
    """Show the latest `report` and the elapsed time until the block ends."""
    stream = sys.stderr
    if not _is_watched() or _status.get() is not None:
        yield
        return
    status, done, start = ["starting"], threading.Event(), time.monotonic()

    def draw() -> None:
        width, pause = 0, _DELAY
        while not done.wait(pause):
            line = f"{title}: {status[0]} ({time.monotonic() - start:.0f} s)"
            print("\r" + line.ljust(width), end="", file=stream, flush=True)
            width, pause = max(width, len(line)), 0.5
        if width:
            print("\r" + " " * width + "\r", end="", file=stream, flush=True)

    # A notebook finds the cell that a write belongs to through the context.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(draw,), daemon=True)
    token = _status.set(status)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _status.reset(token)


def _is_watched() -> bool:
    stream = sys.stderr
    return bool(stream) and (stream.isatty() or type(stream).__module__.startswith("ipykernel"))
