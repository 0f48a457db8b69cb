"""Hashes of what decides a blob: a graph, and a backend's code, version and `cache_key()`."""

import dataclasses
import hashlib
import inspect
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from etbackend._compat import OpOverload, OpOverloadPacket, exir
from etbackend._ir import tensors
from etbackend.backend import code
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph, Node, Value
from etbackend.errors import EtBackendError, summary

_COUNT = re.compile(r"_?\d+(?=[^.]*$)")  # What a generated name of a constant is told apart by.


def of_graph(graph: Graph) -> str:
    """Return the hash of a graph and its weights, without the names that were generated.

    Those are counted through the whole model, so that an edit anywhere can change them.
    """
    numbers: dict[Value, int] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, Value):
            if item in numbers:
                return "value", numbers[item]
            numbers[item] = len(numbers)
            name = _COUNT.sub("", item.name) if item.is_constant else None
            return _fields(item, name=item.name if item in graph.state else name)
        if isinstance(item, Node):
            return _fields(item, name=None, fx=None, absorbed=None)
        return _plain(item)

    return _digest(_fields(graph, weights=None), plain)


def of_code(backend: Backend) -> str:
    """Return the hash of a backend's packages, and of its methods, which may be in no file."""
    classes = [cls for cls in type(backend).__mro__ if cls not in Backend.__mro__]
    compiled = [[*_functions(cls), *_helpers_without_a_file(cls)] for cls in classes]
    names = [cls.__qualname__ for cls in classes]
    return _digest((sorted(code.hashes(type(backend)).items()), names, compiled), _plain)


def of_options(backend: Backend) -> str:
    name, given = type(backend).__name__, backend.cache_key()
    if given is None:
        options = [f"self.{key}" for key in vars(backend) if not key.startswith("_")][:4]
        raise EtBackendError(
            f"A cache needs {name} to say what decides its bytes. Give the class a method such as "
            f"`def cache_key(self): return [{', '.join(options)}]`, with every option that "
            "compile() reads, the outside compiler's version, and a Path for each file of "
            "settings. Or lower without a cache."
        )
    try:
        return _digest((backend.id, backend.version, given), _plain)
    except Exception as error:
        raise EtBackendError(
            f"The cache cannot read what {name}.cache_key() returns ({summary(error)}). Return "
            "plain values, such as texts, numbers, lists, dicts and the Paths of files."
        ) from error


def _functions(cls: type) -> Iterator[types.CodeType]:
    for member in vars(cls).values():
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            yield function.__code__


def _helpers_without_a_file(cls: type) -> Iterator[types.CodeType]:
    """Yield the code of the functions and classes of a notebook."""
    module = sys.modules.get(cls.__module__)
    for value in [] if hasattr(module, "__file__") else getattr(module, "__dict__", {}).values():
        if inspect.isfunction(value) and value.__module__ == cls.__module__:
            yield value.__code__
        elif inspect.isclass(value) and value.__module__ == cls.__module__:
            yield from _functions(value)


class _Hasher(pickle.Pickler):
    """What it writes is hashed, and never stored or unpickled."""

    def __init__(self, digest: Any, plain: Callable[[Any], Any]) -> None:
        super().__init__(types.SimpleNamespace(write=digest.update), protocol=5)
        self.fast = True  # No memo, so that equal objects need not be the same one.
        self._plain = plain

    def persistent_id(self, item: Any) -> Any:
        return self._plain(item)


def _digest(value: object, plain: Callable[[Any], Any]) -> str:
    _Hasher(digest := hashlib.sha256(), plain).dump(value)
    return digest.hexdigest()


def _fields(item: Any, **changes: object) -> list[tuple[str, object]]:
    found = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return list((found | changes).items())


def _plain(item: Any) -> Any:
    """Return what stands for an object that pickle would take wrongly, or not at all."""
    if isinstance(item, Tensor):
        return "tensor", str(item.dtype), [*item.shape], hashlib.sha256(tensors.raw(item)).digest()
    if isinstance(item, Path):
        return "path", str(item), _contents(item.expanduser())
    if isinstance(item, set | frozenset):
        return "set", sorted(_digest(each, _plain) for each in item)
    if isinstance(item, type):
        return "class", item.__module__, item.__qualname__
    if isinstance(exir.unwrap(item), OpOverload | OpOverloadPacket):
        return "operator", str(exir.unwrap(item))
    if isinstance(item, types.CodeType):
        return "code", item.co_code, item.co_consts, item.co_names
    if isinstance(item, types.MappingProxyType):
        return "mapping", dict(item)
    return None


def _contents(path: Path) -> object:
    if path.is_dir():
        return sorted(path.iterdir())
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
