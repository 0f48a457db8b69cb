"""From a name that a user gives, such as `my_chip:Backend`, to the object. It needs no torch."""

import importlib
import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from etbackend._files import expanded
from etbackend.errors import EtBackendError, nearest, summary

ENTRY_POINTS = "etbackend.backends"
_EXECUTORCHS = {
    "vulkan": "executorch.backends.vulkan.partitioner.vulkan_partitioner:VulkanPartitioner",
    "xnnpack": "executorch.backends.xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner",
}


def find_backend(name: str) -> Any:
    """Return what an entry point or an import path names."""
    installed = _EXECUTORCHS | {
        entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)
    }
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
        is_file = where.endswith(".py")
        found = import_file(expanded(where)) if is_file else importlib.import_module(where)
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
