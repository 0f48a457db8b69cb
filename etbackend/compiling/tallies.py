"""Keeps a count or a log that `compile` adds to on a backend from being taken for an option.

Its new value is given the key of its old one, for the rest of the process.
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
    """Backends can share a log, but another's number is only what its author gave it."""
    if name not in vars(backend) or not issubclass(kind, int | float):
        return _shared
    if id(backend) not in _own:  # A backend need not be hashable.
        weakref.finalize(backend, _own.pop, id(backend), None)
    return _own.setdefault(id(backend), {})
