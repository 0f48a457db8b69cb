"""Ties a delegate's events to the model's operators, by the handles that the Inspector reads."""

from collections import Counter
from collections.abc import Mapping

from etbackend._ir import meta
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph, Node, members
from etbackend.backend.layout import Layout
from etbackend.compiling.outcomes import Places, operators


def debug_handles(
    backend: Backend, graph: Graph, events: Mapping[str | int, Places]
) -> dict[str | int, tuple[int, ...]]:
    """Return the handles of each event.

    `calculate_numeric_gap` compares an event's results with those of its last handles, as many as
    the whole delegate has outputs, and passes over a handle that no operator has. So such handles
    fill those places, but for the last if the event's result is the model's own.
    """
    every, has_layout = operators(graph), Layout.of(backend) is not None
    uses = Counter(h for node in graph.nodes for each in members(node) for h in meta.handles(each))
    found, outputs = {}, len(graph.outputs) + len(graph.state)
    for name, places in events.items():
        nodes = [every[place] for place in places]
        own = Counter(handle for node in nodes for handle in meta.handles(node.fx))
        handles = sorted(own)
        if handles:
            blanks = [-(handles[-1] << 16) - n for n in range(outputs)]
            is_whole = all(uses[handle] == count for handle, count in own.items())
            if is_whole and not has_layout and _is_as_in_the_model(nodes[-1]):
                handles[-1:-1] = blanks[1:]
            else:
                handles += blanks
        found[name] = tuple(handles)
    return found


def _is_as_in_the_model(node: Node) -> bool:
    return not (node.scheme or meta.is_rewritten(node.fx) or meta.arrangement(node.fx))
