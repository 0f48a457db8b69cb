"""`register()`: makes a backend known to ExecuTorch's runtime in this process."""

import importlib

from etbackend.backend.base import Backend, instance
from etbackend.errors import EtBackendError
from etbackend.runtime import bridge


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
        load_quantized_kernels()
        if not library.etb_register(backend.id.encode(), None):
            raise EtBackendError(
                f"The runtime cannot take {backend.id!r}: it has another backend of that name, or "
                "it is full. It holds 16 and cannot drop one. Change the `id`, or use a new process."
            )
        bridge.backends[backend.id] = backend


def load_quantized_kernels() -> None:
    """Lowering may leave a quantize or a dequantize on the host."""
    importlib.import_module("executorch.runtime")
    importlib.import_module("executorch.kernels.quantized")
