"""The Python half of `bridge.cpp`: the runtime's calls, turned into calls on a `Backend`."""

import atexit
import contextlib
import contextvars
import ctypes
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_void_p, py_object
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etbackend import _text
from etbackend._compat import exir
from etbackend.backend import Backend, LoadContext, Weights, device
from etbackend.backend.declarations import reason_in
from etbackend.errors import EtBackendError, IncompatibleBlobError, UnavailableError, summary
from etbackend.runtime import build, events, options, threads
from etbackend.serialization.format import DTYPES, MAX_RANK

_TENSOR, _INT, _DOUBLE, _BOOL = range(4)
# ExecuTorch's error codes.
_OK, _INVALID_ARGUMENT, _INVALID_PROGRAM, INCOMPATIBLE = 0x00, 0x12, 0x23, 0x30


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


class _CompileSpec(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("data", c_void_p), ("size", c_size_t))


class _Loading(ctypes.Structure):
    _fields_ = (
        ("delegate", c_void_p),
        ("blob", c_void_p),
        ("blob_size", c_size_t),
        ("specs", POINTER(_CompileSpec)),
        ("spec_count", c_size_t),
        ("options", POINTER(options.Option)),
        ("option_count", c_size_t),
        ("handle", c_void_p),
        ("native", c_void_p),
        ("error", ctypes.c_uint32),
        ("releases_gil", c_bool),
    )


_IsAvailable = ctypes.CFUNCTYPE(None, c_char_p, POINTER(c_bool))
_Options = ctypes.CFUNCTYPE(None, c_char_p, POINTER(options.Option), c_size_t, POINTER(c_bool))
_Load = ctypes.CFUNCTYPE(None, c_char_p, POINTER(_Loading))
_Execute = ctypes.CFUNCTYPE(
    None, py_object, POINTER(_Argument), c_size_t, c_void_p, POINTER(c_bool)
)


class Runtime(NamedTuple):
    """What runs a backend's delegates: its Python `load`, or else its C++."""

    backend: Backend
    native: int | None
    """The address of a `BackendInterface`."""
    native_defaults: options.Options

    @property
    def defaults(self) -> options.Options:
        """The options that it declares."""
        return self.native_defaults if self.native else device.declared_options(self.backend)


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
    bridge.etb_is_available.argtypes, bridge.etb_is_available.restype = (c_void_p,), c_bool
    for function in (bridge.etb_read_option, bridge.etb_add_option):
        function.argtypes = (c_void_p, POINTER(options.Option))
    callbacks = _is_available, _set_options, _get_options, _load, _execute, _report_native
    addresses = [ctypes.cast(callback, c_void_p) for callback in callbacks]
    bridge.etb_start((c_void_p * len(addresses))(*addresses))
    exir.start_thread_pool()
    atexit.register(_stop, bridge)
    return bridge


def _stop(bridge: Any) -> None:
    """End the callbacks at exit, since a call into a Python that is shutting down crashes it."""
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
    elif isinstance(error, UnavailableError):  # The caller may only have been asking.
        logging.getLogger("etbackend").warning("%s", error)
    else:
        logging.getLogger("etbackend").error("%s failed.", backend_id, exc_info=error)


def runtime_of(backend_id: str) -> Runtime:
    return overrides.get().get(backend_id) or registered[backend_id]


def require_hardware(runtime: Runtime) -> None:
    """Raise an `UnavailableError` with the runtime's own reason, if it has one."""

    def unavailable(reason: object) -> UnavailableError:
        return UnavailableError(
            f"{runtime.backend.id} is not available here: {str(reason).rstrip('.')}. Run the "
            "program where its hardware is, or lower the model without this backend."
        )

    if runtime.native:
        with catching() as reasons:
            if not library().etb_is_available(runtime.native):
                raise unavailable(reasons[-1])
        return
    for check in device.marked(runtime.backend, device.hardware_check):
        try:
            answer = check()
        except Exception as error:
            raise unavailable(f"its check raised {summary(error)}") from error
        if reason := reason_in(answer, f"{type(runtime.backend).__name__}.{check.__name__}()"):
            raise unavailable(reason)


class _Delegate:
    """One loaded delegate. The C++ side owns the only lasting reference."""

    def __init__(
        self, backend: Backend, blob: bytes, context: LoadContext, input_count: int, handle: int
    ) -> None:
        if input_count < 0:
            raise EtBackendError(
                f"This delegate was not compiled by an etbackend.Backend, so {backend.id} cannot "
                "tell its inputs from its outputs. Lower the model with AutoTagPartitioner."
            )
        self.id, self.input_count = backend.id, input_count
        self.handle = [handle]  # Emptied when the runtime frees it, since `Weights` may live on.
        weights = Weights(functools.partial(_weight, self.handle))
        parameter = device.context_parameter(backend.load)
        load: Any = backend.load
        if parameter is None:
            self.executor = load(blob, weights)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            self.executor = load(blob, weights, **{parameter.name: context})
        else:
            self.executor = load(blob, weights, context)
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


def _bytes(address: int, size: int) -> bytes:
    return bytes(_memory(address, size)) if size else b""


@_IsAvailable
def _is_available(name: bytes, available: Any) -> None:
    try:
        with threads.in_callback():
            require_hardware(runtime_of(name.decode()))
        available[0] = True
    except BaseException as error:
        report(error, name.decode())


@_Options
def _set_options(name: bytes, given: Any, count: int, succeeded: Any) -> None:
    backend_id = name.decode()
    try:
        options.update(backend_id, runtime_of(backend_id).defaults, options.read(given[:count]))
        succeeded[0] = True
    except BaseException as error:
        report(error, backend_id)


@_Options
def _get_options(name: bytes, wanted: Any, count: int, succeeded: Any) -> None:
    backend_id = name.decode()
    try:
        values = options.current(backend_id, runtime_of(backend_id).defaults)
        for index in range(count):
            (key,) = options.read([wanted[index]])
            device.check_key(backend_id, values, key)
            wanted[index].write(key, values[key])
        succeeded[0] = True
    except BaseException as error:
        report(error, backend_id)


@_Load
def _load(name: bytes, pointer: Any) -> None:
    backend_id, loading = name.decode(), pointer.contents
    try:
        runtime = runtime_of(backend_id)
        loading.error = _INVALID_ARGUMENT
        given = options.read(loading.options[: loading.option_count])
        values = options.at_load(backend_id, runtime.defaults, given)
        loading.error = _INVALID_PROGRAM
        if runtime.native:
            _prepare_native(runtime.native, loading, values)
        else:
            _load_python(runtime.backend, loading, values)
        loading.error = _OK
    except BaseException as error:
        if isinstance(error, IncompatibleBlobError):
            loading.error = INCOMPATIBLE
        report(error, backend_id)


def _prepare_native(native: int, loading: _Loading, values: options.Options) -> None:
    for key, value in values.items():
        option = options.Option()
        option.write(key, value)
        library().etb_add_option(loading.delegate, option)
    loading.native = native
    # A program from the stock runtime may have only the GIL to keep its calls apart.
    loading.releases_gil = _errors.get() is not None and not exir.REDIRECTS_STREAMS


def _load_python(backend: Backend, loading: _Loading, values: options.Options) -> None:
    specs = {
        spec.key.decode(errors="replace"): _bytes(spec.data, spec.size)
        for spec in loading.specs[: loading.spec_count]
    }
    input_count = int(specs.pop(device.INPUT_COUNT, -1))
    specs.pop(device.SHARED_STATE, None)
    context = LoadContext(MappingProxyType(specs), MappingProxyType(values))
    # A program that this `load` loads in turn does not get our caller's options.
    with threads.in_callback(), options.loading_with({}):
        blob = _bytes(loading.blob, loading.blob_size)
        delegate = _Delegate(backend, blob, context, input_count, loading.delegate)
    ctypes.pythonapi.Py_IncRef(py_object(delegate))
    loading.handle = id(delegate)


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
