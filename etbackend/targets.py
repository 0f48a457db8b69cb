"""From what a user names, such as `my_chip:Backend`, to a partitioner and a runtime."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from etbackend.errors import EtBackendError, nearest, summary

ENTRY_POINTS = "etbackend.backends"


def find_backend(name: str) -> Any:
    """Return what an entry point or an import path names."""
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if name not in installed and ":" not in name and "." not in name:
        raise EtBackendError(
            f"No installed backend is named {name!r}.{nearest(name, installed)} Give one of "
            f"{sorted(installed)}, or an import path such as my_chip:MyBackend."
        )
    return find(installed.get(name, name))


def find(path: str) -> Any:
    """Return the object at `module:name`, `module.name` or `file.py:name`."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    if not where or not name or path.endswith(".py"):
        raise EtBackendError(f"{path!r} names no object. Write module:name or file.py:name.")
    try:
        found = (
            import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
        )
    except EtBackendError:
        raise
    except Exception as error:
        raise EtBackendError(
            f"Cannot import {where!r} ({summary(error)}). "
            "Check that it is installed or in the current folder, and that it imports."
        ) from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise EtBackendError(f"{where!r} has no {name!r}.{nearest(part, dir(found))}")
        found = getattr(found, part)
    return found


def import_file(file: Path, name: str | None = None) -> ModuleType:
    """Import a Python file once. It can import its neighbours."""
    if not file.is_file():
        raise EtBackendError(f"There is no file {str(file)!r}. Check the path.")
    file, name = file.resolve(), name or file.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(file):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.path.append(str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class Target:
    """A backend as a user names it.

    Args:
        given: A `Backend`, a partitioner, a class or function that returns one, a `BackendDetails`
            subclass, or a name for `find_backend`.
    """

    def __init__(self, given: Any) -> None:
        from executorch.exir.backend.backend_details import BackendDetails
        from executorch.exir.backend.partitioner import Partitioner

        found = find_backend(given) if isinstance(given, str) else given
        self.name = given if isinstance(given, str) else _name(found)
        is_details = isinstance(found, type) and issubclass(found, BackendDetails)
        is_factory = callable(found) and not is_details and not isinstance(found, Partitioner)
        self._make: Any = found if is_factory else lambda: found
        self._takes_exclude = is_factory and "exclude" in _parameters(found)
        made = self._made()
        self.can_exclude = self._takes_exclude or not isinstance(made, Partitioner)
        self.partitioner()

    def partitioner(self, exclude: Iterable[str] = ()) -> Any:
        from executorch.exir.backend.backend_details import BackendDetails
        from executorch.exir.backend.partitioner import Partitioner

        from etbackend.backend import Backend
        from etbackend.partitioning import AutoTagPartitioner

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

    def backend(self, native: bool) -> Any:
        """Return its `Backend`, or None if its runtime is part of ExecuTorch's."""
        from etbackend.backend import Backend

        partitioner = self.partitioner()
        backend = getattr(getattr(partitioner, "inner", partitioner), "backend", None)
        if isinstance(backend, Backend):
            return backend
        if native:
            raise EtBackendError(
                f"{self.name} has no etbackend.Backend whose C++ sources could be built. "
                "Leave `native` off: its runtime must already be part of ExecuTorch's."
            )
        return None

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


def _name(found: Any) -> str:
    return getattr(found, "__name__", type(found).__name__)


def _parameters(function: Any) -> Iterable[str]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some built-in classes have no signature.
        return ()
