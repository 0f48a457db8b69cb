"""Lets a pattern take an activation that a rewrite or a decomposition has parted from its layer."""

from collections.abc import Collection, Iterator

from torch import fx

from etbackend._ir import graphs, traits
from etbackend._ir.meta import Refusals, is_rewritable
from etbackend.forms import rank
from etbackend.target import Target


def candidates(
    module: fx.GraphModule, target: Target, refusals: Refusals, rewritten: Collection[fx.Node]
) -> Iterator[fx.Node]:
    """Yield the activations that read a view, a permute or what is to be rewritten."""
    for node in graphs.operators(module) if target.rewriting.is_enabled else ():
        is_free = is_rewritable(refusals.get(node)) or node not in refusals
        if graphs.op_name(node) in target.rewriting.fused and is_free and _is_activation(node):
            (source,) = node.all_input_nodes
            if len(source.users) == 1 and (source in rewritten or rank.only_reorders(source)):
                yield node


def hoist(activation: fx.Node) -> None:
    """Apply it ahead of the views and permutes that lead to it."""
    steps = rank.reorderings_to(activation.all_input_nodes[0])
    if not steps:
        return
    source = steps[0].all_input_nodes[0]
    rank.note_arrangement(activation, steps)
    activation.replace_all_uses_with(steps[-1])
    activation.replace_input_with(steps[-1], source)
    steps[0].replace_input_with(source, activation)
    steps[0].prepend(activation)
    graphs.retrace(activation)


def _is_activation(node: fx.Node) -> bool:
    if len(node.all_input_nodes) != 1 or not traits.has(node, traits.Trait.POINTWISE):
        return False
    return node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype
