"""Calls somebody else's partitioner so that the call leaves no trace on it, or in the log."""

import contextlib
import copy
import enum
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from executorch.exir.backend.backend_api import to_backend
from executorch.exir.backend.partitioner import Partitioner
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs

_SHARED = (fx.Node, fx.Graph, nn.Module, Tensor, ExportedProgram, enum.Enum, logging.Logger)


class BlackBox:
    """Each call goes to a copy, since a partitioner may count its tags or cache a graph."""

    def __init__(self, partitioner: Partitioner) -> None:
        self._pristine = _copied(partitioner, {})
        self.backends: set[str] = set()
        """The ids of those that it has delegated to so far."""

    def tags(self, program: ExportedProgram) -> list[str | None] | None:
        """Return the tag of each node of a program that is of no further use. None if it raises."""
        count = len(list(graphs.host_nodes(program.graph_module)))
        with _silently(), contextlib.suppress(Exception):
            result = exir.to_edge_transform_and_lower(_copied(self._pristine, {}), program)
            nodes = graphs.host_nodes(result.tagged_exported_program.graph_module)
            tags = [node.meta.get(meta.TAG) for node in nodes]
            self.backends.update(spec.backend_id for spec in result.partition_tags.values())
            if len(tags) == count:
                return [tag if tag in result.partition_tags else None for tag in tags]
        return None

    def compiles(self, program: ExportedProgram) -> bool:
        """Whether its backend compiles what it tags."""
        partitioner = _copied(self._pristine, {})
        with _silently(), contextlib.suppress(Exception):
            to_backend(programs.copy_program(program), _OnItsRoute(partitioner))
            return True
        return False


class _OnItsRoute(Partitioner):
    def __init__(self, inner: Partitioner) -> None:
        super().__init__()
        self._inner = inner

    def partition(self, exported_program: ExportedProgram) -> Any:
        return exir.to_edge_transform_and_lower(self._inner, exported_program)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Copy containers and plain objects. `deepcopy` would also copy graphs, and fail at a lock."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict | list | set):
        result = copies[id(value)] = copy.copy(value)
        if isinstance(result, list):
            result[:] = [_copied(each, copies) for each in result]
        elif isinstance(result, dict):
            result.update({key: _copied(each, copies) for key, each in result.items()})
        return result
    is_plain = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _SHARED)
    if not is_plain and not isinstance(value, Partitioner):
        return value
    try:
        result = copies[id(value)] = copy.copy(value)
    except Exception:  # Such as a module, or a handle of the vendor's library.
        return value
    if result is not value:
        vars(result).update({name: _copied(each, copies) for name, each in vars(value).items()})
    return result


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
