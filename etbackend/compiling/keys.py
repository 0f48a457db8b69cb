"""Hashes of all that `compile` can see: a graph, and a backend's code, version and options."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import os
import pickle
import types
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from etbackend._compat import OpOverload, OpOverloadPacket, exir
from etbackend._ir import feedback, tensors
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph, Node, Value
from etbackend.backend.weights import WeightStore
from etbackend.errors import EtBackendError, summary

# What locks, logs and open files hold decides nothing, and changes all the time.
_PLUMBING = ("_thread", "threading", "multiprocessing", "concurrent", "queue", "logging", "_io")
# The graph is hashed as the passes leave it, and `compile` does not read the C++.
_NOT_OPTIONS = ("passes", "native_sources", "_rules", "_abc_impl")

GIVEN = "cache_key()"  # The name of the part that stands for all the options.
Parts = dict[tuple[str, type], str]
"""A hash for each thing that decides what a backend compiles, by its name and its type."""


def of_graph(graph: Graph, *, by_name: bool = True) -> str:
    """Return the hash of a graph and its weights.

    Without `by_name`, a node is known by its origin, since names differ between attempts.
    """
    numbers: dict[Value, int] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, Value):
            if item in numbers:
                return "value", numbers[item]
            numbers[item] = len(numbers)
            return _fields(item, **{} if by_name or item.data is not None else {"name": None})
        if isinstance(item, Node):
            name = item.name if by_name else feedback.number(item.fx)
            return _fields(item, name=name, fx=None, absorbed=None)
        return _plain(item)

    return _digest(_fields(graph, weights=None), plain)


def of_backend(backend: Backend) -> Parts:
    classes = [cls for cls in type(backend).__mro__ if cls not in Backend.__mro__]

    def plain(item: Any) -> Any:
        return "the backend" if item is backend else _plain(item)

    try:
        given = backend.cache_key()
        parts = _attributes(backend, classes) if given is None else {GIVEN: given}
        parts["its code"] = backend.version, version("etbackend"), [*map(_source, classes)]
        owner = backend.id, getattr(backend.compile, "__code__", None)
        return {(k, type(v)): _digest((owner, k, v), plain) for k, v in sorted(parts.items())}
    except Exception as error:
        raise EtBackendError(
            f"The cache cannot tell the options of one {type(backend).__name__} from another's "
            f"({summary(error)}). Give the class a cache_key(self) that returns them as plain "
            "values, or lower without a cache."
        ) from error


def _attributes(backend: Backend, classes: Sequence[type]) -> dict[str, object]:
    found = {name: value for cls in reversed(classes) for name, value in vars(cls).items()}
    slots = [name for name, value in found.items() if isinstance(value, types.MemberDescriptorType)]
    found |= {name: getattr(backend, name, None) for name in slots} | vars(backend)
    return {k: v for k, v in found.items() if k not in _NOT_OPTIONS and not k.startswith("__")}


class _Walker(pickle.Pickler):
    """Pickle can walk any object. What it writes is hashed, and never stored or unpickled."""

    def __init__(self, digest: Any, plain: Callable[[Any], Any]) -> None:
        super().__init__(types.SimpleNamespace(write=digest.update), protocol=5)
        self.fast = True  # No memo, so that equal objects need not be the same one.
        self._plain = plain

    def persistent_id(self, item: Any) -> Any:
        return self._plain(item)


def _digest(value: object, plain: Callable[[Any], Any]) -> str:
    _Walker(digest := hashlib.sha256(), plain).dump(value)
    return digest.hexdigest()


def _fields(item: Any, **changes: object) -> list[tuple[str, object]]:
    found = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return list((found | changes).items())


def _plain(item: Any) -> Any:
    """Return what stands for an object that pickle takes by name, or in no fixed order."""
    if isinstance(item, Tensor):
        return "tensor", str(item.dtype), [*item.shape], hashlib.sha256(tensors.raw(item)).digest()
    if isinstance(item, set | frozenset):
        return "set", sorted(_digest(each, _plain) for each in item)
    if isinstance(item, type | types.ModuleType):
        return "name", getattr(item, "__module__", ""), item.__name__
    if isinstance(exir.unwrap(item), OpOverload | OpOverloadPacket):
        return "operator", str(exir.unwrap(item))
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return "function", item.__code__, item.__defaults__, item.__kwdefaults__, cells
    if isinstance(item, types.CodeType):
        return "code", item.co_code, item.co_consts, item.co_names
    if isinstance(item, staticmethod | classmethod):
        return "method", item.__func__
    if isinstance(item, property | functools.cached_property):
        return "property", item.fget if isinstance(item, property) else item.func
    if isinstance(item, types.MappingProxyType | os._Environ):
        return "mapping", dict(item)
    is_from_a_graph = isinstance(item, fx.Node | WeightStore)  # In a log of what was compiled.
    if is_from_a_graph or type(item).__module__.partition(".")[0] in _PLUMBING:
        return "plumbing", type(item).__name__
    if inspect.isroutine(item) and hasattr(item, "__wrapped__"):  # Such as functools.cache.
        return "wrapper", item.__wrapped__
    return None


def _source(cls: type) -> bytes | None:
    """Return the file that defines a class, which also holds its helpers. A notebook has none."""
    functions = filter(inspect.isfunction, vars(cls).values())
    for function in map(inspect.unwrap, functions):
        with contextlib.suppress(OSError):
            return Path(function.__code__.co_filename).read_bytes()
    return None
