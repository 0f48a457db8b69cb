"""Tells the nodes that a pass has made where they come from."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import fx

from etbackend import _compat
from etbackend._ir import graphs, meta

Replaced = Mapping[tuple[fx.Graph, str], fx.Node]
"""For a graph and the name of a node in it, the operator whose readers that node took over."""


@contextlib.contextmanager
def replacements(modules: Sequence[fx.GraphModule]) -> Iterator[Replaced]:
    replaced = {}

    def note(old: fx.Node, new: str, user: fx.Node) -> None:
        replaced[old.graph, new] = graphs.producer(old)

    with contextlib.ExitStack() as stack:
        for body in {body for module in modules for body in graphs.bodies(module)}:
            stack.enter_context(_compat.on_replace(body, note))
        yield replaced


def inherit(added: Sequence[fx.Node], present: Collection[fx.Node], replaced: Replaced) -> None:
    """Give an origin to each of the `added` nodes that has none.

    The parts of an operator that is gone get all its metadata, with its refusals. Any other node
    gets the source line, the module and the debug handle of a neighbour.
    """
    sources: dict[fx.Node, fx.Node] = {}
    for node in reversed(added):
        if node.op != "call_function" or any(key in node.meta for key in meta.PLACE):
            continue
        candidates = [
            replaced.get((node.graph, node.name)),
            *(sources.get(user, user) for user in node.users if user.op != "output"),
            *node.all_input_nodes,
        ]
        if source := next(filter(None, candidates), None):
            sources[node] = source
            keys = meta.PLACE if source in present else source.meta.keys() - meta.RESULT
            node.meta = {key: source.meta[key] for key in keys if key in source.meta} | node.meta
