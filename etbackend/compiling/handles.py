"""Ties a delegate's events to the model's operators, by the debug handles that the Inspector reads.

Its `calculate_numeric_gap` compares an event's results with those of the event's last handles, and
takes as many of those as the whole delegate has outputs. Only the very last can be right, and only
if the event ends where an operator of the model does. It passes over a handle that no operator has,
so such blanks fill the other places.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from etbackend._ir import meta
from etbackend.backend.base import Backend
from etbackend.backend.graph import Graph, Node, members
from etbackend.compiling.outcomes import Places, operators
from etbackend.forms import forms_of


def debug_handles(
    backend: Backend, graph: Graph, events: Mapping[str | int, Places]
) -> dict[str | int, tuple[int, ...]]:
    """Return the handles of each event."""
    every, compared = operators(graph), len(graph.outputs) + len(graph.state)
    may_be_encoded = any(form.is_exact for form in forms_of(backend))  # Then any result may be.
    uses = Counter(h for node in graph.nodes for each in members(node) for h in meta.handles(each))
    found = {}
    for name, places in events.items():
        nodes = [every[place] for place in places]
        handles = sorted({handle for node in nodes for handle in meta.handles(node.fx)})
        if not handles:
            found[name] = tuple(handles)
        elif not may_be_encoded and _gives_the_models_result(nodes, uses):
            found[name] = (*handles[:-1], *_blanks(handles[-1], compared)[1:], handles[-1])
        else:
            found[name] = (*handles, *_blanks(handles[-1], compared))
    return found


def _blanks(handle: int, count: int) -> list[int]:
    """Return handles that no operator has, and that differ from those made of another handle."""
    return [-(handle << 16) - number for number in range(count)]


def _gives_the_models_result(nodes: Sequence[Node], uses: Counter[int]) -> bool:
    own = Counter(handle for node in nodes for handle in meta.handles(node.fx))
    has_every_part = all(uses[handle] == count for handle, count in own.items())
    last = nodes[-1]
    is_in_another_form = (
        last.scheme or meta.REWRITTEN.is_on(last.fx) or meta.ARRANGEMENT.of(last.fx)
    )
    return has_every_part and not is_in_another_form
