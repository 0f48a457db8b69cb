"""`event()`: profiling events and intermediate outputs from a Python runtime."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from etbackend.errors import EtBackendError
from etbackend.serialization.format import DTYPE_CODES, MAX_RANK

_NO_NUMBER = -1  # ExecuTorch's kUnsetDelegateDebugIntId.
# Any other dtype would leave half an entry in the ETDump.
_FLOATS = (torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Tracer:
    """ExecuTorch's `EventTracer` for one call of a delegate, reached through bridge_events.cpp."""

    def __init__(self, bridge: Any, address: int) -> None:
        self.bridge, self.address = bridge, address
        self.wants_outputs: bool = bridge.etb_wants_outputs(address)


class _Thread(threading.local):
    tracer: Tracer | None = None


_thread = _Thread()


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    """Send this thread's events to `tracer`. An executor may run another program in turn."""
    outer, _thread.tracer = _thread.tracer, tracer
    try:
        yield
    finally:
        _thread.tracer = outer


class Event:
    """What `event` returns. Its `with` block is what is timed."""

    def __init__(self, id: str | int) -> None:
        self._name: bytes | None = None
        self._number = _NO_NUMBER
        if isinstance(id, str) and id and "\0" not in id:
            self._name = id.encode(errors="replace")
        elif type(id) is int and 0 <= id < 1 << 31:
            self._number = id
        else:
            raise EtBackendError(
                f"An event cannot be called {id!r}. Give it a name, such as node.label, or a "
                "number from 0 to 2**31 - 1."
            )
        self._tracer = _thread.tracer

    def _live_tracer(self) -> Tracer | None:
        """A tracer is not thread-safe, and may be gone once its call has returned."""
        return self._tracer if self._tracer is _thread.tracer else None

    def __enter__(self) -> Self:
        tracer = self._tracer = _thread.tracer
        if tracer:
            self._start = tracer.bridge.etb_now()
        return self

    def __exit__(self, *exception: object) -> None:
        if tracer := self._live_tracer():
            tracer.bridge.etb_log_event(tracer.address, self._name, self._number, self._start)

    def log(self, *tensors: Tensor) -> None:
        """Record intermediate outputs under this event's id, if the program has a debug buffer.

        Call it after the block to keep the copying out of the time. ETDump lacks some dtypes, so
        narrow floats become float32, wide unsigned integers int64, and complex numbers pairs.
        """
        tracer = self._live_tracer()
        if not tracer or not tracer.wants_outputs:
            return
        for tensor in map(_loggable, tensors):
            sizes = (ctypes.c_int32 * MAX_RANK)(*tensor.shape)
            described = DTYPE_CODES[tensor.dtype], tensor.dim(), sizes, tensor.data_ptr()
            tracer.bridge.etb_log_tensor(tracer.address, self._name, self._number, *described)


def event(id: str | int) -> Event:
    """Time part of an executor as an ETDump event: `with event(node.label) as e: e.log(result)`.

    It records only on the thread that the runtime called, and only if the program is traced.

    Args:
        id: A name or a number. `Compiled.source_map` says which nodes it stands for, and by
            default each node's `label` stands for that node.
    """
    return Event(id)


def _loggable(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise EtBackendError(f"log() takes tensors, not a {type(tensor).__name__}. Convert it.")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dim() > MAX_RANK:
        raise EtBackendError(f"log() takes at most {MAX_RANK} dimensions. Reshape the tensor.")
    if tensor.dtype not in (*_FLOATS, *_INTEGERS):
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return tensor.contiguous()
