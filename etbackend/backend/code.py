"""Hashes of the source of a backend's packages, as this process has imported it.

Python keeps no record of that. So the files are read when a class with a `cache_key` is defined,
and again for each lowering, and a module keeps its hash for as long as it is not imported anew.
"""

import hashlib
import secrets
import sys
import threading
from pathlib import Path
from types import ModuleType

_lock = threading.Lock()
_seen: dict[Path, tuple[object, str]] = {}
"""For each file, its last import, if there was one, and the hash that stands for it."""


def hashes(cls: type) -> dict[str, str]:
    """Return a hash for each Python file in the packages of a class and of its bases."""
    modules = {sys.modules.get(base.__module__) for base in cls.__mro__}
    roots = {_root(module) for module in modules if module and _file(module)}
    tops = {root.stem for root in roots} | {module.__name__ for module in modules if module}
    tops = {name.partition(".")[0] for name in tops}
    loaded = [m for name, m in sys.modules.copy().items() if name.partition(".")[0] in tops]
    imports = {_file(module): module.__spec__ or module for module in loaded if _file(module)}
    found = {}
    with _lock:
        for root in roots:
            for file in filter(Path.is_file, root.rglob("*.py") if root.is_dir() else [root]):
                found[file.relative_to(root.parent).as_posix()] = _hash(file, imports.get(file))
    return found


def _hash(file: Path, imported: object) -> str:
    now = hashlib.sha256(file.read_bytes()).hexdigest()
    imported_before, before = _seen.get(file, (None, now))
    if imported is not None and imported is imported_before:
        return before
    if imported is not None and now != before:
        # It was edited and it was imported, in an order that nothing tells. So nothing equals it.
        now = secrets.token_hex(32)
    _seen[file] = imported, now
    return now


def _root(module: ModuleType) -> Path:
    """Return the folder of a module's outermost package, or its file if it is in none."""
    names = module.__name__.split(".")
    for depth in range(1, len(names) + 1):
        package = sys.modules.get(".".join(names[:depth]))
        if hasattr(package, "__path__") and (file := _file(package)):
            return file.parent
    file = _file(module)
    assert file is not None
    return file.parent if names[1:] else file


def _file(module: object) -> Path | None:
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name).absolute() if isinstance(name, str) and Path(name).is_file() else None
