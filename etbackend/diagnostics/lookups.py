"""Which of ExecuTorch's kernels a delegate looks up, which its `.pte` does not record."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points
from typing import Any

from etbackend._loading import ENTRY_POINTS
from etbackend.backend import Backend, Graph, base, device
from etbackend.errors import EtBackendError, summary
from etbackend.named_backend import NamedBackend
from etbackend.runtime import bridge, native


class Lookups:
    """Asks the backend with a delegate's id: one that is given, or else registered or installed."""

    def __init__(self, backends: Backend | Iterable[Backend]) -> None:
        given = backends if isinstance(backends, Iterable) else [backends]
        registered = [runtime.backend for runtime in bridge.registered.values()]
        known = (*registered, *map(base.instance, given))
        self._known = {backend.id: backend for backend in known}

    @functools.cached_property
    def _installed(self) -> dict[str, Backend]:
        return {backend.id: backend for backend in _installed_backends()}

    def kernels(self, backend_id: str, blob: bytes, graph: Graph | None) -> tuple[str, ...] | None:
        """Return None if there is no telling. `graph` is the blob, if it is in our format."""
        backend = self._known.get(backend_id) or self._installed.get(backend_id)
        methods = device.marked(backend, device.kernel_lookup) if backend else []
        if not methods:
            return None if graph is None else tuple(sorted(native.fallback_kernels(graph.nodes)))
        answers = []
        for method in methods:
            try:
                answer = method(blob)
                answers.append(list(answer) if isinstance(answer, Iterator) else answer)
            except EtBackendError:  # The blob is damaged, or newer than this backend.
                return None
            except Exception as error:
                raise EtBackendError(
                    f"The @kernel_lookup of {backend_id} failed ({summary(error)}). It must take "
                    "a blob, and raise EtBackendError for one that it cannot read."
                ) from error
        return tuple(sorted({name for answer in answers for name in _names(answer, backend_id)}))


def _names(answer: object, backend_id: str) -> list[str]:
    names: list[Any] = list(answer) if isinstance(answer, Iterable) else [answer]
    if not all(isinstance(name, str) and "::" in name for name in names):
        raise EtBackendError(
            f"The @kernel_lookup of {backend_id} returned {answer!r}. Return a list of names as "
            "ExecuTorch's registry has them, such as ['aten::add.out']."
        )
    return names


def _installed_backends() -> Iterator[Backend]:
    for entry in entry_points(group=ENTRY_POINTS):
        with contextlib.suppress(EtBackendError):  # One that is broken may not even be in the file.
            if backend := NamedBackend(entry.name).backend(native=False):
                yield backend
