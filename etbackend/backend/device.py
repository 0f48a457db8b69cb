"""What a backend can say about its runtime: its options, its hardware and the kernels it needs.

As with `@op`, a declaration counts for what it is, and may have any name in the class. So none can
be mistaken for an attribute that a backend has for its own purposes.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from etbackend.backend.base import Backend
from etbackend.errors import EtBackendError, nearest

OptionValue = bool | int | str
Method = TypeVar("Method", bound=Callable[..., Any])

KEY_BYTES, TEXT_BYTES = 64, 256  # ExecuTorch's limits, each with a final zero.
INPUT_COUNT = "etbackend.inputs"  # A compile spec: the runtime does not say where outputs start.
SHARED_STATE = "etbackend.state"  # Another, for each buffer that the runtime keeps for the methods.
OWN_SPECS = (INPUT_COUNT, SHARED_STATE)
PROGRAM_KEY = "etbackend.program"  # Named data, by which that runtime tells programs apart.
_ROLE = "__etbackend_role__"


@dataclass(frozen=True)
class LoadContext:
    """Given to a `Backend.load` whose third parameter is required, or is annotated with this."""

    compile_specs: Mapping[str, bytes]
    """Those that the partitioner was given."""
    options: Mapping[str, Any]
    """Each of the backend's `RuntimeOptions`, with its value at the time of this load."""


class RuntimeOptions:
    """Declares a Python runtime's options: `options = RuntimeOptions(cores=1, mode="fast")`.

    Each default, a bool, an int or a str, also gives the type. Several declarations add up.
    """

    def __init__(self, **defaults: OptionValue) -> None:
        for key, value in defaults.items():
            if not key or not _fits(key, KEY_BYTES):
                raise EtBackendError(
                    f"ExecuTorch cannot name an option {key!r}. Use 1 to {KEY_BYTES - 1} bytes."
                )
            _check_value(key, value)
        self.defaults: Mapping[str, OptionValue] = defaults


def hardware_check(method: Method) -> Method:
    """Mark the method that says whether the Python runtime's hardware is there.

    It takes no arguments, and returns True or `Unsupported(reason)`. ExecuTorch asks before it
    loads each delegate.
    """
    setattr(method, _ROLE, hardware_check.__name__)
    return method


def kernel_lookup(method: Method) -> Method:
    """Mark the method that says which of ExecuTorch's kernels a delegate looks up, for `inspect`.

    It takes a blob, and returns names such as `aten::add.out`.
    """
    setattr(method, _ROLE, kernel_lookup.__name__)
    return method


def marked(backend: Backend, decorator: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Return the backend's methods that have this decorator, or that override one that has."""
    names = {
        name: None
        for name, member in _class_members(backend)
        if inspect.isfunction(member) and getattr(member, _ROLE, None) == decorator.__name__
    }
    return [getattr(backend, name) for name in names]


def declared_options(backend: Backend) -> dict[str, OptionValue]:
    """Return the defaults of the Python runtime's options."""
    defaults: dict[str, OptionValue] = {}
    for _, member in (*_class_members(backend), *vars(backend).items()):
        if isinstance(member, RuntimeOptions):
            defaults.update(member.defaults)
    return defaults


def check_key(backend_id: str, defaults: Mapping[str, OptionValue], key: object) -> None:
    if key in defaults:
        return
    remedy = f"Its options are {', '.join(sorted(defaults))}."
    if not defaults:
        remedy = "Its runtime declares none, so leave it out."
    raise EtBackendError(
        f"{backend_id} has no option {key!r}.{nearest(str(key), defaults)} {remedy}"
    )


def check_options(backend_id: str, defaults: Mapping[str, OptionValue], given: object) -> None:
    """Refuse an option that is not declared, and a value that is not of its default's type."""
    if not isinstance(given, Mapping):
        raise EtBackendError(f"The options of {backend_id} must be a dict, not {given!r}.")
    for key, value in given.items():
        check_key(backend_id, defaults, key)
        if type(value) is not type(defaults[key]):
            raise EtBackendError(
                f"The option {key!r} of {backend_id} cannot be {value!r}. Give it a value of type "
                f"{type(defaults[key]).__name__}, like its default, {defaults[key]!r}."
            )
        _check_value(key, value)


def context_parameter(load: Callable[..., Any]) -> inspect.Parameter | None:
    """Return the parameter of a bound `load` that asks for a `LoadContext`.

    One that merely has a default is the backend's own.
    """
    try:
        parameters = list(inspect.signature(load, follow_wrapped=False).parameters.values())
        if any(each.kind is each.VAR_POSITIONAL for each in parameters):  # A plain decorator.
            parameters = list(inspect.signature(load).parameters.values())
    except ValueError:  # A function from an extension module may have no signature.
        return None
    for each in parameters[2:3]:
        is_required = each.default is each.empty
        is_single = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_single and (is_required or LoadContext.__name__ in str(each.annotation)):
            return each
    return None


def _class_members(backend: Backend) -> Iterator[tuple[str, Any]]:
    for base in reversed(type(backend).__mro__):
        yield from vars(base).items()


def _fits(text: str, room: int) -> bool:
    return "\0" not in text and len(text.encode(errors="surrogateescape")) < room


def _check_value(key: str, value: Any) -> None:
    is_number = type(value) in (bool, int) and -(1 << 31) <= value < 1 << 31
    if not is_number and not (type(value) is str and _fits(value, TEXT_BYTES)):
        raise EtBackendError(
            f"ExecuTorch cannot carry {value!r} as the option {key!r}. Give a bool, an int of 32 "
            f"bits, or a str of at most {TEXT_BYTES - 1} bytes without a zero among them."
        )
