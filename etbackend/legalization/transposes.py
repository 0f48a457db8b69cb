"""Gets rid of the transposes that a change of layout has left, as far as that can be done."""

import math
from collections.abc import Set

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend.backend.roles import roles
from etbackend.backend.views import Views
from etbackend.backend.wiring import only_reader
from etbackend.legalization import conversions, editing, integers
from etbackend.legalization.conversions import PERMUTE, VIEW
from etbackend.legalization.integers import DEQUANTIZE, QUANTIZE
from etbackend.legalization.target import Target
from etbackend.legalization.weights import Weights


def minimize(
    program: ExportedProgram, target: Target, weights: Weights, untouchable: Set[fx.Node]
) -> None:
    module = program.graph_module

    def moves() -> list[fx.Node]:
        found = (node for node in graphs.operators(module) if node.target in (PERMUTE, VIEW))
        return [node for node in found if node not in untouchable]

    if target.has_integers:
        _unwrap(moves())
    permutes = set(filter(conversions.is_permute, moves()))
    conversions.cancel(module, permutes, untouchable)
    has_views = target.declares("aten.view_copy.default")
    if has_views or not target.declares("aten.permute_copy.default"):
        for permute in filter(conversions.is_permute, moves()):
            _as_view(permute, untouchable)
    views = Views(programs.stored(program))
    for permute in filter(conversions.is_permute, moves()):
        _into_weight(permute, weights, views)
    editing.sweep(module)
    conversions.cancel(module, permutes, untouchable)
    if target.has_integers:
        wrapped = [node for node in moves() if _wrap(node)]
        programs.restore_invariants(program)
        refusals = target.refusals(program)
        for node in filter(refusals.__contains__, wrapped):
            meta.leave_in_float(node, refusals[node].reason)
        _unwrap([node for node in wrapped if node in refusals])
        editing.sweep(module)


def _unwrap(nodes: list[fx.Node]) -> None:
    """Have each move integers itself, if it stands between a dequantize and a quantize like it."""
    for node in nodes:
        dequantize, quantize = node.all_input_nodes[0], only_reader(node)
        if quantize and integers.undoes(quantize, dequantize):
            node.replace_input_with(dequantize, dequantize.all_input_nodes[0])
            graphs.retrace(node)
            quantize.replace_all_uses_with(node)
            node.graph.erase_node(quantize)
            if not dequantize.users:
                node.graph.erase_node(dequantize)


def _wrap(node: fx.Node) -> bool:
    """Undo `_unwrap`, if the integers that it moves have a scale."""
    source = node.all_input_nodes[0]
    like = None if node.meta["val"].is_floating_point() else _parameters(node)
    if like is None:
        return False
    readers = list(node.users)
    node.replace_input_with(source, integers.convert(DEQUANTIZE, source, like))
    graphs.retrace(node)
    quantize = integers.convert(QUANTIZE, node, like)
    for reader in readers:
        reader.replace_input_with(node, quantize)
    return True


def _parameters(node: fx.Node) -> fx.Node | None:
    source = node
    while source.target in (PERMUTE, VIEW):
        source = source.all_input_nodes[0]
    if source.target is QUANTIZE:
        return source
    readers = list(node.users)  # The model's own input is integers.
    for reader in readers:
        if reader.target is DEQUANTIZE:
            return reader
        readers += reader.users if reader.target in (PERMUTE, VIEW) else []
    return None


def _as_view(permute: fx.Node, untouchable: Set[fx.Node]) -> None:
    """Make a view of a permute that moves no element, alone or with one beyond some views."""
    chain = [permute]
    while (source := chain[0].all_input_nodes[0]).target in (PERMUTE, VIEW):
        if source in untouchable:
            break
        chain.insert(0, source)
        if source.target is PERMUTE:
            break
    for steps in (chain, [permute]):
        source = steps[0].all_input_nodes[0]
        if all(map(_is_static, (source, *steps))) and _keeps_the_order(source, steps):
            permute.target, permute.args = VIEW, (source, list(permute.meta["val"].shape))
            return


def _keeps_the_order(source: fx.Node, steps: list[fx.Node]) -> bool:
    strided = torch.empty(source.meta["val"].shape, device="meta")
    for step in steps:
        if step.target is PERMUTE:
            strided = strided.permute(conversions.order_of(step))
            continue
        try:
            strided = strided.view(step.meta["val"].shape)
        except (RuntimeError, ValueError):  # It would take a copy.
            return False
    return strided.is_contiguous()


def _into_weight(permute: fx.Node, weights: Weights, views: Views) -> None:
    """A layer after a `flatten` can read the features in their new order, if its weight does."""
    view, order = only_reader(permute), conversions.order_of(permute)
    if not view or view.target is not VIEW or view.meta["val"].dim() != 2 or order[0] != 0:
        return
    source = permute.all_input_nodes[0]
    sizes, reader = source.meta["val"].shape[1:], only_reader(view)
    if not all(isinstance(size, int) for size in sizes):
        return
    operand = reader if reader and reader.target is DEQUANTIZE else view
    product = only_reader(operand)
    if not product or graphs.family(product) not in ("linear", "addmm", "mm"):
        return
    role, args = roles(views.node(product)), graphs.arguments(product)
    if not role or args[role.input] is not operand or view.meta["val"].shape[1] != math.prod(sizes):
        return
    weight = args[role.weight]
    if weights.holds(weight) and all(
        len(n.users) == 1 for n in (weight, *weight.all_input_nodes[:1])
    ):
        places = torch.arange(math.prod(sizes)).view(1, *sizes).permute(order).flatten()
        if reordered := weights.with_columns(weight, 1 - role.axis, places.argsort(), product):
            graphs.set_argument(product, role.weight, reordered)
            view.replace_input_with(permute, source)


def _is_static(node: fx.Node) -> bool:
    return isinstance(node.meta["val"].numel(), int)
