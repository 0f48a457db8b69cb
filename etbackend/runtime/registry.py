"""`register()`: makes a backend known to ExecuTorch's runtime in this process."""

from etbackend.backend.base import Backend, instance
from etbackend.errors import EtBackendError
from etbackend.runtime import bridge
from etbackend.runtime.native import open_runtime


def register(backend: Backend, native: bool = False) -> None:
    """Make stock `executorch.runtime.Runtime` able to run `backend`.

    Calling it again is harmless. Programs loaded afterwards use the latest instance with that id,
    and those loaded before keep the runtime that they have.

    Args:
        native: Run its C++ sources rather than its Python `load`.
    """
    backend = instance(backend)
    with bridge.lock:
        library = bridge.library()
        interface = open_runtime(backend) if native else None
        if not library.etb_register(backend.id.encode(), interface):
            raise EtBackendError(
                f"The runtime cannot take {backend.id!r}: it has another backend of that name, or "
                "it is full. It holds 16 and cannot drop one. Change the `id`, or restart Python."
            )
        bridge.backends[backend.id] = backend
