"""Rank: the views and permutes in which a rule wraps an operator, to give it other dimensions."""

from torch import fx

from etbackend._ir import graphs, meta
from etbackend.forms.form import Form
from etbackend.forms.worklist import Worklist


class Rank(Form):
    name = "rank"

    def converts(self, node: fx.Node) -> bool:
        return only_reorders(node)

    def merge(self, conversion: fx.Node, work: Worklist) -> None:
        first = work.previous(conversion)
        if first.target is not conversion.target or not work.may_merge(first, conversion):
            return
        if conversion.target is graphs.VIEW:
            work.skip_previous(conversion, conversion.args[1])
        else:
            inner, outer = graphs.order_of(first), graphs.order_of(conversion)
            work.skip_previous(conversion, [inner[dim] for dim in outer])


def only_reorders(node: fx.Node) -> bool:
    return node.target is graphs.VIEW or node.target is graphs.PERMUTE


def reorderings_to(last: fx.Node) -> list[fx.Node]:
    """Return the views and permutes that end in `last`, and whose results nothing else reads."""
    steps: list[fx.Node] = []
    while only_reorders(last) and (not steps or len(last.users) == 1):
        steps.insert(0, last)
        last = last.all_input_nodes[0]
    return steps


def note_arrangement(node: fx.Node, steps: list[fx.Node]) -> None:
    """Record how to bring a result into the form that the model has it in. The steps may cancel."""
    found = []
    for step in steps:
        if step.target is graphs.VIEW:
            found.append(("view", [n if type(n) is int else -1 for n in step.meta["val"].shape]))
        else:
            found.append(("permute", list(graphs.order_of(step))))
    meta.ARRANGEMENT.put(node, found)
