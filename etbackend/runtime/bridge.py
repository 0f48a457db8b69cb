"""The Python half of `bridge.cpp`: the runtime's calls, turned into calls on a `Backend`."""

import atexit
import contextlib
import contextvars
import ctypes
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p, py_object
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etbackend import _text
from etbackend._compat import exir
from etbackend.backend import Backend, Weights
from etbackend.errors import EtBackendError
from etbackend.runtime import build, events, threads
from etbackend.serialization.format import DTYPES, MAX_RANK

_TENSOR, _INT, _DOUBLE, _BOOL = range(4)


class _Argument(ctypes.Structure):
    _fields_ = (
        ("value", c_void_p),
        ("data", c_void_p),
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_double),
        ("kind", c_int32),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("sizes", c_int32 * MAX_RANK),
        ("strides", c_int32 * MAX_RANK),
    )


_Results = (POINTER(c_void_p), POINTER(c_void_p), POINTER(c_bool))
_Load = ctypes.CFUNCTYPE(None, c_char_p, c_void_p, c_void_p, c_size_t, c_int, *_Results)
_Execute = ctypes.CFUNCTYPE(
    None, py_object, POINTER(_Argument), c_size_t, c_void_p, POINTER(c_bool)
)


class Runtime(NamedTuple):
    """What runs a backend's delegates: its Python `load`, or else its C++."""

    backend: Backend
    native: int | None
    """The address of a `BackendInterface`."""


registered: dict[str, Runtime] = {}
"""By backend id. ExecuTorch's registry is one per process, and this mirrors it."""
overrides = contextvars.ContextVar[Mapping[str, Runtime]]("overrides", default=MappingProxyType({}))
_errors = contextvars.ContextVar[list[BaseException] | None]("errors", default=None)


@functools.cache
def library() -> Any:
    """Build and start the bridge."""
    exir.load_runtime()
    sources = sorted(Path(__file__).parent.glob("bridge*.cpp"))
    bridge = ctypes.PyDLL(str(build.shared_library("bridge", sources)))
    bridge.etb_register.argtypes, bridge.etb_register.restype = (c_char_p,), c_bool
    bridge.etb_weight.argtypes = (c_void_p, c_char_p, POINTER(c_size_t))
    bridge.etb_weight.restype = c_void_p
    bridge.etb_resize.restype = c_bool
    bridge.etb_now.restype = ctypes.c_uint64
    bridge.etb_wants_outputs.argtypes, bridge.etb_wants_outputs.restype = (c_void_p,), c_bool
    event = (c_void_p, c_char_p, c_int32)
    bridge.etb_log_event.argtypes = (*event, ctypes.c_uint64)
    bridge.etb_log_tensor.argtypes = (*event, c_int32, c_int32, POINTER(c_int32), c_void_p)
    bridge.etb_start(_load, _execute, _report_native)
    exir.start_thread_pool()
    atexit.register(_stop, bridge)
    return bridge


def _stop(bridge: Any) -> None:
    """Calling into an interpreter that is shutting down crashes it."""
    bridge.etb_stop()
    threads.wait_for_callbacks(timeout=5)


@contextlib.contextmanager
def catching() -> Iterator[list[BaseException]]:
    """Collect what backends raise on this thread. An exception cannot cross the runtime itself."""
    errors: list[BaseException] = []
    token = _errors.set(errors)
    try:
        yield errors
    finally:
        _errors.reset(token)


def report(error: BaseException, backend_id: str) -> None:
    if (errors := _errors.get()) is not None:
        errors.append(error)
    else:
        logging.getLogger("etbackend").error("%s failed.", backend_id, exc_info=error)


class _Delegate:
    """One loaded delegate. The C++ side owns the only lasting reference."""

    def __init__(self, backend: Backend, blob: bytes, input_count: int, handle: int) -> None:
        if input_count < 0:
            raise EtBackendError(
                f"This delegate was not compiled by an etbackend.Backend, so {backend.id} cannot "
                "tell its inputs from its outputs. Lower the model with AutoTagPartitioner."
            )
        self.id, self.input_count = backend.id, input_count
        self.handle = [handle]  # Emptied when the runtime frees it, since `Weights` may live on.
        self.executor = backend.load(blob, Weights(functools.partial(_weight, self.handle)))
        if not callable(self.executor):
            raise EtBackendError(f"{self.id}.load() must return the function that runs the blob.")

    def __del__(self) -> None:
        getattr(self, "handle", []).clear()

    def run(self, arguments: Sequence[_Argument]) -> None:
        outputs = arguments[self.input_count :]
        with torch.no_grad():
            results = self.executor(*map(_value, arguments[: self.input_count]))
            results = [results] if isinstance(results, Tensor) else results
            if not isinstance(results, list | tuple) or len(results) != len(outputs):
                got = len(results) if isinstance(results, list | tuple) else repr(results)
                raise EtBackendError(
                    f"{self.id} must return {_text.count(len(outputs), 'tensor')}, one for each "
                    f"of Graph.outputs, and returned {got}."
                )
            for index, (result, output) in enumerate(zip(results, outputs, strict=True)):
                self._fit(index, result, output)
                _value(output).copy_(result)

    def _fit(self, index: int, result: object, output: _Argument) -> None:
        """Resize a dynamic output, and refuse a result that `copy_` would cast or broadcast."""
        dtype, shape = DTYPES[output.dtype], output.sizes[: output.rank]
        got = f"a {type(result).__name__}"
        if isinstance(result, Tensor):
            got = _text.signature(result.dtype, result.shape)
            if result.dtype == dtype and result.dim() == output.rank:
                output.sizes[: output.rank] = result.shape
                if list(result.shape) == shape or library().etb_resize(ctypes.byref(output)):
                    return
        raise EtBackendError(
            f"{self.id} returned {got} as output {index}, where the program has room for a "
            f"tensor of {_text.signature(dtype, shape)}. Return what Graph.outputs describes."
        )


def _weight(handle: list[int], key: str) -> memoryview | None:
    if not handle:
        raise EtBackendError("These weights went with their program. Keep the program loaded.")
    size = c_size_t()
    address = library().etb_weight(handle[0], key.encode(), ctypes.byref(size))
    return _memory(address, size.value) if address else None


def _memory(address: int, size: int) -> memoryview:
    # ctypes keeps an array type for each distinct length, so borrow one long type for all.
    return memoryview(_Memory.from_address(address)).cast("B")[:size]


_Memory = ctypes.c_ubyte * (1 << 46)


def _value(argument: _Argument) -> Any:
    """Return a number, or a tensor that shares the runtime's memory."""
    if argument.kind != _TENSOR:
        numbers = {_INT: argument.integer, _DOUBLE: argument.real, _BOOL: bool(argument.integer)}
        return numbers.get(argument.kind)
    dtype, rank = DTYPES[argument.dtype], argument.rank
    sizes, strides = argument.sizes[:rank], argument.strides[:rank]
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    flat = torch.frombuffer(_memory(argument.data, span * dtype.itemsize), dtype=dtype)
    return flat.as_strided(sizes, strides)


@_Load
def _load(name: bytes, handle: int, blob: int, size: int, input_count: int, *results: Any) -> None:
    python, native, releases_gil = results
    try:
        backend, native[0] = overrides.get().get(name.decode()) or registered[name.decode()]
        if native[0]:
            # A program from the stock runtime may have only the GIL to keep its calls apart.
            releases_gil[0] = _errors.get() is not None and not exir.REDIRECTS_STREAMS
            return
        with threads.in_callback():
            data = bytes(_memory(blob, size)) if size else b""
            delegate = _Delegate(backend, data, input_count, handle)
        ctypes.pythonapi.Py_IncRef(py_object(delegate))
        python[0] = id(delegate)
    except BaseException as error:
        report(error, name.decode())


@_Execute
def _execute(delegate: _Delegate, arguments: Any, count: int, tracer: int, succeeded: Any) -> None:
    try:
        traced = events.Tracer(library(), tracer) if tracer else None
        with threads.in_callback(), events.tracing(traced):
            delegate.run([arguments[index] for index in range(count)])
        succeeded[0] = True
    except BaseException as error:
        report(error, delegate.id)


@ctypes.CFUNCTYPE(None, c_char_p)
def _report_native(message: bytes) -> None:
    report(EtBackendError(message.decode(errors="replace")), "A C++ runtime")
