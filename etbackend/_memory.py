"""Gives memory back between the steps of a large job."""

import contextlib
import ctypes
import gc
from collections.abc import Iterable

from torch import fx

_MANY_NODES, _MANY_BYTES = 6000, 2**28


def release(collects: bool = True) -> None:
    """glibc keeps what tensors have freed, where Python's own objects cannot use it.

    Args:
        collects: Whether to free the graphs that are garbage first, which takes seconds.
    """
    if collects:
        gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Other C libraries have none.
        ctypes.CDLL(None).malloc_trim(0)


def release_after(graphs: Iterable[fx.Graph], weights: int = 0) -> None:
    """Do so if the graphs, or the bytes of `weights`, are so large that their copies count."""
    if sum(len(graph.nodes) for graph in graphs) > _MANY_NODES or weights > _MANY_BYTES:
        release()
