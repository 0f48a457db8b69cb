"""Gives memory back between the steps of a large job."""

import contextlib
import ctypes
import gc


def release(collects: bool = True) -> None:
    """glibc keeps what tensors have freed, where Python's own objects cannot use it.

    Args:
        collects: Whether to free the graphs that are garbage first, which takes seconds.
    """
    if collects:
        gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Other C libraries have none.
        ctypes.CDLL(None).malloc_trim(0)
