"""One call of `Backend.compile`, and its answer in a form that can outlive the graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

from etbackend.backend.base import Backend, Compiled
from etbackend.backend.declarations import Unsupported
from etbackend.backend.graph import Graph, Node
from etbackend.backend.weights import Spool, WeightStore
from etbackend.errors import EtBackendError

Places = tuple[int, ...]
"""Some of a graph's operators, by their places in `operators(graph)`."""


@dataclass(frozen=True)
class Accepted:
    blob: bytes
    named_data: Any
    events: Mapping[str | int, Places]
    artifacts: Mapping[str, bytes]


@dataclass(frozen=True)
class Rejected:
    reason: str
    places: Places

    def blamed(self, graph: Graph) -> list[Node]:
        """Return the operators that the compiler named, or else all of them."""
        every = operators(graph)
        return [every[place] for place in self.places] or every


Outcome = Accepted | Rejected


def operators(graph: Graph) -> list[Node]:
    """Return the nodes, with each pattern's parts in its place."""
    return [part for node in graph.nodes for part in node.operators]


def call(backend: Backend, graph: Graph, spool: Spool) -> Outcome:
    weights, who = WeightStore(spool), f"{type(backend).__name__}.compile()"
    result: object = backend.compile(replace(graph, weights=weights))
    known = {part.fx: place for place, part in enumerate(operators(graph))}

    def places(nodes: Any) -> Places:
        given = list(nodes) if isinstance(nodes, Iterable) else [nodes]
        for node in given:
            if not isinstance(node, Node) or any(part.fx not in known for part in node.operators):
                raise EtBackendError(
                    f"{who} named {node!r}, which is no node of its graph. Give a list of items of "
                    "graph.nodes, or of their parts."
                )
        return tuple(sorted({known[part.fx] for node in given for part in node.operators}))

    if isinstance(result, Unsupported):
        return Rejected(str(result.reason) or "it gave no reason", places(result.nodes))
    if not isinstance(result, Compiled):
        result = Compiled(result)  # type: ignore[arg-type]
    if not isinstance(result.blob, bytes | bytearray):
        raise EtBackendError(
            f"{who} returned a {type(result.blob).__name__}. Return bytes, Compiled(bytes) or "
            "Unsupported(reason)."
        )
    source_map = result.source_map
    if source_map is None:
        source_map = {node.label: [node] for node in graph.nodes}
    if not isinstance(source_map, Mapping) or not _are_event_names(source_map):
        raise EtBackendError(
            f"{who} returned a source_map that ExecuTorch cannot use. Give a dict whose keys are "
            "all names, or all whole numbers from 0 up."
        )
    events = {name: places(nodes) for name, nodes in source_map.items()}
    return Accepted(bytes(result.blob), weights.output(), events, _files(result.artifacts, who))


def _are_event_names(keys: Iterable[object]) -> bool:
    are_numbers = all(type(key) is int and 0 <= key < 2**31 for key in keys)
    return are_numbers or all(isinstance(key, str) and key for key in keys)


def _files(artifacts: object, who: str) -> dict[str, bytes]:
    if not isinstance(artifacts, Mapping):
        raise EtBackendError(f"{who} returned artifacts that are not a dict by file name.")
    for name, data in artifacts.items():
        is_name = isinstance(name, str) and name.strip(".") and name.isprintable()
        is_plain = is_name and PureWindowsPath(name).name == name  # It knows both separators.
        if not is_plain:
            raise EtBackendError(
                f"{who} named an artifact {name!r}. Give a file name with no folder in it."
            )
        if not isinstance(data, bytes | bytearray | str):
            raise EtBackendError(
                f"{who} returned the artifact {name!r} as a {type(data).__name__}. "
                "Give bytes or text."
            )
    return {k: v.encode() if isinstance(v, str) else bytes(v) for k, v in artifacts.items()}
