"""Does without the views around attention's scores, which have two dynamic sizes.

A view that is not given its sizes at run time can leave only one of them open.
"""

from typing import Any

from torch import SymInt, Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import exir, fakes
from etbackend._ir import editing, graphs, meta, traits
from etbackend._ir.traits import Trait
from etbackend.legalization.writing import Sizes
from etbackend.rewrites.rule import Declined

_aten = exir.edge_ops.aten


def keep_heads_in_the_batch(
    program: ExportedProgram, refusals: meta.Refusals
) -> list[meta.Rewrite]:
    """Take the softmax in the shape that `bmm` gives, where the views around it are refused."""
    records = []
    for first in graphs.operators(program.graph_module):
        if first.target is not graphs.VIEW or not meta.is_rewritable(refusals.get(first)):
            continue
        if not (chain := _up_to_the_view_back(first)):
            continue
        *steps, last = chain
        source = first.all_input_nodes[0]
        operands = {arg for step in steps for arg in step.all_input_nodes} - {first, *steps}
        try:
            flat = {arg: _flattened(arg, first, steps) for arg in sorted(operands)}
        except Declined:
            continue
        for step in steps:
            for old, new in (flat | {first: source}).items():
                step.replace_input_with(old, new)
            if step.target is _aten._softmax.default:
                step.update_arg(1, -1)
            elif "dim_order" in step.kwargs:
                step.update_kwarg("dim_order", None)
            graphs.retrace(step)
        last.replace_all_uses_with(steps[-1] if steps else source)
        records += [graphs.rewrite_of(each, "merged with its neighbours") for each in (first, last)]
    editing.sweep(program.graph_module)
    return records


def _up_to_the_view_back(first: fx.Node) -> list[fx.Node]:
    """Return the row-wise operators after a view that splits the batch, and the view back."""
    before, shape = first.all_input_nodes[0].meta["val"].shape, first.meta["val"].shape
    dynamic = [size for size in shape if isinstance(fakes.simplified(size), SymInt)]
    if len(before) != 3 or str(before[1:]) != str(shape[-2:]) or len(dynamic) < 2:
        return []
    chain = [first]
    while node := graphs.only_reader(chain[-1]):
        chain.append(node)
        if node.target is graphs.VIEW:
            return chain[1:] if str(node.meta["val"].shape) == str(before) else []
        is_softmax = node.target is _aten._softmax.default and node.args[1] in (-1, len(shape) - 1)
        is_pointwise = traits.has(node, Trait.POINTWISE) and (
            not node.kwargs or traits.is_idle(node)
        )
        if not (is_softmax or is_pointwise) or str(node.meta["val"].shape) != str(shape):
            break
    return []


def _flattened(operand: fx.Node, view: fx.Node, readers: list[fx.Node]) -> fx.Node:
    """Return an operand that broadcasts to what `view` reads as it did to what `view` gives."""
    val, before = operand.meta["val"], min(set(operand.users).intersection(readers))
    if not isinstance(val, Tensor) or val.dim() <= 2:
        return operand
    sizes = Sizes(view.graph)

    def written(shape: Any) -> list[Any]:
        return [n if isinstance(n, int) else sizes.node(n.node.expr, before) for n in shape]

    batch = 1
    if any(str(size) != "1" for size in val.shape[:-2]):
        batch = view.all_input_nodes[0].meta["val"].shape[0]
        full = [*written(view.meta["val"].shape[:-2]), -1, -1]
        operand = graphs.add_call(before, _aten.expand_copy.default, operand, full)
    return graphs.add_call(before, graphs.VIEW, operand, written([batch, *val.shape[-2:]]))
