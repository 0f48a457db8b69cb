"""Lets separate programs run side by side, as far as ExecuTorch's bindings allow.

On 1.5, a call points C++'s standard streams at Python until it returns, so two calls that overlap
restore them in the wrong order. There, one thread at a time is inside the runtime, and gives up its
turn while a backend's Python runs: bridge.cpp has lifted the redirection by then.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from etbackend._compat import exir

_turn = threading.RLock()
_thread = threading.local()
_callbacks: list[None] = []  # One item for each that is running.


@contextlib.contextmanager
def in_runtime() -> Iterator[None]:
    """Surround a call into ExecuTorch's runtime."""
    with _turn if exir.REDIRECTS_STREAMS else contextlib.nullcontext():
        _thread.has_turn = exir.REDIRECTS_STREAMS
        try:
            yield
        finally:
            _thread.has_turn = False


@contextlib.contextmanager
def in_callback() -> Iterator[None]:
    """Surround a backend's Python. The caller may be the stock runtime, which takes no turn."""
    had_turn, _thread.has_turn = getattr(_thread, "has_turn", False), False
    _callbacks.append(None)
    if had_turn:
        _turn.release()
    try:
        yield
    finally:
        if had_turn:
            _turn.acquire()
        _thread.has_turn = had_turn
        _callbacks.pop()


def wait_for_callbacks(timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while _callbacks and time.monotonic() < deadline:
        time.sleep(0.01)
