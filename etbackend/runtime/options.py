"""The values of backends' runtime options, and their form on the way through bridge.cpp.

Python keeps them for C++ runtimes too, since several ids can share one library.
"""

import contextlib
import contextvars
import ctypes
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType

from etbackend.backend.device import KEY_BYTES, TEXT_BYTES, OptionValue, check_options

Options = Mapping[str, OptionValue]
_TYPES = (bool, int, str)  # In the order of ExecuTorch's variant.

_set: dict[str, Options] = {}
"""What has been set for each backend id. Like ExecuTorch's registry, it is one per process."""
_for_this_load = contextvars.ContextVar[Mapping[str, Options]](
    "options", default=MappingProxyType({})
)


class Option(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_char * KEY_BYTES),
        ("text", ctypes.c_char * TEXT_BYTES),
        ("integer", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )

    def write(self, key: str, value: OptionValue) -> None:
        self.key, self.type = key.encode(errors="surrogateescape"), _TYPES.index(type(value))
        if isinstance(value, str):
            self.text = value.encode(errors="surrogateescape")
        else:
            self.integer = value


def read(options: Iterable[Option]) -> dict[str, OptionValue]:
    found = {}
    for option in options:
        kind, text = _TYPES[option.type], option.text.decode(errors="surrogateescape")
        key = option.key.decode(errors="surrogateescape")
        found[key] = text if kind is str else kind(option.integer)
    return found


def current(backend_id: str, defaults: Options) -> dict[str, OptionValue]:
    """Return every option's value. A value that was set for an earlier runtime may not apply."""
    values = dict(defaults)
    for key, value in _set.get(backend_id, {}).items():
        if type(value) is type(defaults.get(key)):
            values[key] = value
    return values


def update(backend_id: str, defaults: Options, given: Options) -> None:
    """Set all of the options, or none."""
    check_options(backend_id, defaults, given)
    _set[backend_id] = {**_set.get(backend_id, {}), **given}


@contextlib.contextmanager
def loading_with(options: Mapping[str, Options]) -> Iterator[None]:
    """Give load-time options to this thread's delegates. ExecuTorch 1.5's bindings take none."""
    token = _for_this_load.set(options)
    try:
        yield
    finally:
        _for_this_load.reset(token)


def at_load(backend_id: str, defaults: Options, runtime_specs: Options) -> Options:
    """Return the values for a delegate that is loading now."""
    given = {**_for_this_load.get().get(backend_id, {}), **runtime_specs}
    check_options(backend_id, defaults, given)
    return current(backend_id, defaults) | given
