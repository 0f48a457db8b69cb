"""`register()`: makes a backend known to ExecuTorch's runtime in this process."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

from etbackend.backend.base import Backend, instance
from etbackend.errors import EtBackendError
from etbackend.runtime import bridge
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
    with _registering:  # The first use builds and starts the bridge.
        return bridge.Runtime(backend, open_runtime(backend) if native else None)
