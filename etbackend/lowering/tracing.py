"""The conditions under which torch can trace."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator

import torch

from etbackend import _compat
from etbackend._compat import exir

_turn = threading.RLock()


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Let one thread trace at a time, since tracing patches torch for the whole process.

    It leaves inference mode, in which export cannot see what is mutated.
    """
    with_grad = torch.is_grad_enabled()  # Leaving inference mode turns it on.
    with (
        _turn,
        _collecting_seldom(),
        torch.inference_mode(False),
        torch.set_grad_enabled(with_grad),
        exir.quiet(),
        _compat.discarding_generated_code(),
    ):
        yield


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes many small objects, and each full collection walks all of torch's too."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 50_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextlib.contextmanager
def room_for(depth: int) -> Iterator[None]:
    """Let torch recurse into containers that are nested so deep, at a few frames to a level."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 4 * depth)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _renew() -> None:
    """A forked child lacks the thread that may have had the turn."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_renew)
