"""From any way of naming a backend to its partitioner."""

import inspect
from collections.abc import Iterable
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from etbackend._loading import find_backend
from etbackend.backend.base import Backend, rules
from etbackend.backend.rules import Rules
from etbackend.errors import EtBackendError, summary
from etbackend.partitioning import AutoTagPartitioner
from etbackend.partitioning.partitioner import backend_of


class Host(Partitioner):
    """Delegates nothing, so that ExecuTorch's own kernels can be put to the test."""

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})


class NamedBackend:
    """A backend as a user names it.

    Args:
        given: A `Backend`, a partitioner, a class or function that returns one, a `BackendDetails`
            subclass, "host", or a name for `find_backend`.
    """

    def __init__(self, given: Any) -> None:
        self.is_host = given == "host"
        found = Host if self.is_host else find_backend(given) if isinstance(given, str) else given
        self.name = (
            given if isinstance(given, str) else getattr(found, "__name__", type(found).__name__)
        )
        is_details = isinstance(found, type) and issubclass(found, BackendDetails)
        is_factory = callable(found) and not is_details and not isinstance(found, Partitioner)
        self._make: Any = found if is_factory else lambda: found
        self._takes_exclude = is_factory and "exclude" in _parameters(found)
        made = self._made()
        self.can_exclude = self._takes_exclude or not isinstance(made, Partitioner)
        self.partitioner()

    def partitioner(self, exclude: Iterable[str] = ()) -> Any:
        exclude = tuple(exclude)
        if exclude and not self.can_exclude:
            raise EtBackendError(
                f"{self.name} cannot be told to exclude operators. Name the backend instead, or a "
                "class or function that takes `exclude`."
            )
        made = self._made(exclude)
        if isinstance(made, Partitioner):
            return made
        if isinstance(made, Backend) or BackendDetails in getattr(made, "__bases__", ()):
            return AutoTagPartitioner(made, exclude=exclude)
        raise EtBackendError(
            f"{self.name} gives a {type(made).__name__}. Name a Backend, a partitioner or a "
            "BackendDetails subclass."
        )

    def backend(self, native: bool) -> Backend | None:
        """Return its `Backend`, or None if its runtime is part of ExecuTorch's."""
        if backend := backend_of(self.partitioner()):
            return backend
        if native:
            raise EtBackendError(
                f"{self.name} has no etbackend.Backend whose C++ sources could be built. "
                "Leave `native` off: its runtime must already be part of ExecuTorch's."
            )
        return None

    def rules(self) -> Rules | None:
        """Return the declarations of its `Backend`, if it has one."""
        backend = self.backend(native=False)
        return rules(backend) if backend else None

    def _made(self, exclude: tuple[str, ...] = ()) -> Any:
        try:
            return self._make(exclude=exclude) if self._takes_exclude else self._make()
        except EtBackendError:
            raise
        except Exception as error:
            raise EtBackendError(
                f"Calling {self.name}() failed ({summary(error)}). If it needs arguments, name an "
                "instance, or a function that returns one."
            ) from error


def _parameters(function: Any) -> Iterable[str]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some built-in classes have no signature.
        return ()
