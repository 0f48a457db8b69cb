"""`register()`: makes a backend known to ExecuTorch's runtime in this process."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping

from etbackend.backend.base import Backend, instance
from etbackend.backend.device import OptionValue
from etbackend.errors import EtBackendError, nearest
from etbackend.runtime import bridge, build, options
from etbackend.runtime.native import open_runtime

_registering = threading.Lock()
_unasked: set[str] = set()
"""The ids that `using` registered. The user has chosen no instance for those."""


def register(backend: Backend, native: bool = False) -> None:
    """Make stock `executorch.runtime.Runtime` able to run `backend`.

    Calling it again is harmless. Programs loaded afterwards use the latest instance with that id,
    and those loaded before keep the runtime that they have.

    Args:
        native: Run its C++ sources rather than its Python `load`.
    """
    backend = instance(backend)
    runtime = _runtime(backend, native)
    with _registering:
        if not bridge.library().etb_register(backend.id.encode()):
            raise EtBackendError(
                f"The runtime cannot take {backend.id!r}: it has another backend of that name, or "
                "it is full. It holds 16 and cannot drop one. Change the `id`, or restart Python."
            )
        bridge.registered[backend.id] = runtime
        _unasked.discard(backend.id)


def set_options(backend: Backend | str, values: Mapping[str, OptionValue]) -> None:
    """Set options of a registered backend, or of its id, for the programs that are loaded later.

    This is ExecuTorch's `set_option`. If one is unknown or of the wrong type, none is set.
    """
    runtime = registered_runtime(backend)
    options.update(runtime.backend.id, runtime.defaults, values)


def get_options(backend: Backend | str) -> dict[str, OptionValue]:
    """Return every option of a registered backend, or of its id, with its current value."""
    runtime = registered_runtime(backend)
    return options.current(runtime.backend.id, runtime.defaults)


def registered_runtime(backend: Backend | str) -> bridge.Runtime:
    backend_id = backend if isinstance(backend, str) else instance(backend).id
    if backend_id not in bridge.registered:
        raise EtBackendError(
            f"No etbackend.Backend is registered as {backend_id!r}."
            f"{nearest(backend_id, bridge.registered)} Call etbackend.runtime.register() with it "
            "first. One of ExecuTorch's own backends takes its options through ExecuTorch's API."
        )
    return bridge.runtime_of(backend_id)


@contextlib.contextmanager
def using(backends: Iterable[Backend], native: bool | None) -> Iterator[None]:
    """Choose the runtimes of the programs that this thread loads in the block. None: as registered.

    A backend that is not yet registered stays so afterwards, on its Python runtime if it has one.
    """
    chosen = {}
    for backend in backends:
        current = bridge.registered.get(backend.id)
        # Another type under the same id is a notebook's earlier definition of the class.
        if current is None or type(current.backend) is not type(backend):
            register(backend, native=bool(native) and type(backend).load is Backend.load)
            _unasked.add(backend.id)
        if native is not None:
            chosen[backend.id] = _runtime(backend, native)
        elif backend.id in _unasked:
            chosen[backend.id] = bridge.registered[backend.id]._replace(backend=backend)
    token = bridge.overrides.set(chosen)
    try:
        yield
    finally:
        bridge.overrides.reset(token)


def _runtime(backend: Backend, native: bool) -> bridge.Runtime:
    build.require_supported_system()
    with _registering:  # The first use builds and starts the bridge.
        return open_runtime(backend) if native else bridge.Runtime(backend, None, {})
