"""Keeps a backend's cache key the same when `compile` adds to a count or a log on the backend.

Such an attribute is no option. For the rest of the process, its new value gets the old one's key.
"""

import weakref
from enum import Enum

from etbackend.backend.base import Backend
from etbackend.compiling import keys

_SETTINGS = (str, bytes, bool, tuple, Enum)  # If `compile` changes one of these, it is an option.

_shared: dict[str, str] = {}
_own: dict[int, dict[str, str]] = {}


def key_of(backend: Backend) -> keys.Parts:
    parts = keys.of_backend(backend)
    return {part: _originals(backend, *part).get(key, key) for part, key in parts.items()}


def note(backend: Backend, before: keys.Parts) -> None:
    """Remember what has changed since `key_of` gave `before`."""
    for (name, kind), now in keys.of_backend(backend).items():
        is_tally = name != keys.GIVEN and not issubclass(kind, _SETTINGS)
        if is_tally and before.get((name, kind), now) != now:
            _originals(backend, name, kind)[now] = before[name, kind]


def _originals(backend: Backend, name: str, kind: type) -> dict[str, str]:
    """Return the table from an attribute's new keys to its old ones.

    Several backends can share a log, so all use one table. An instance has its own for numbers.
    """
    if name not in vars(backend) or not issubclass(kind, int | float):
        return _shared
    if id(backend) not in _own:  # A backend need not be hashable.
        weakref.finalize(backend, _own.pop, id(backend), None)
    return _own.setdefault(id(backend), {})
