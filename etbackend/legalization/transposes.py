"""Gets rid of the transposes that a change of layout has left, as far as that can be done."""

import itertools
import math
from collections.abc import Set

import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs
from etbackend.backend.roles import roles
from etbackend.backend.views import Views
from etbackend.backend.wiring import only_reader
from etbackend.legalization import chains, conversions, editing, integers
from etbackend.legalization.conversions import PERMUTE, VIEW
from etbackend.legalization.integers import DEQUANTIZE, QUANTIZE
from etbackend.legalization.target import Target
from etbackend.legalization.weights import Weights


def minimize(
    program: ExportedProgram, target: Target, weights: Weights, untouchable: Set[fx.Node]
) -> None:
    module = program.graph_module

    def moves() -> list[fx.Node]:
        found = filter(conversions.only_reorders, graphs.operators(module))
        return [node for node in found if node not in untouchable]

    if target.has_integers:
        _unwrap(moves())
    views_before = set(filter(conversions.is_view, moves()))
    conversions.cancel(module, set(moves()) - views_before, untouchable)
    if target.declares("aten.view_copy.default") or not target.declares(
        "aten.permute_copy.default"
    ):
        for permute in filter(conversions.is_permute, moves()):
            _shorten(permute, untouchable)
        editing.sweep(module)
    views = Views(programs.stored(program))
    for permute in filter(conversions.is_permute, moves()):
        _into_weight(permute, weights, views)
    editing.sweep(module)
    conversions.cancel(module, set(moves()) - views_before, untouchable)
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
    while conversions.only_reorders(source):
        source = source.all_input_nodes[0]
    if source.target is QUANTIZE:
        return source
    readers = list(node.users)  # The model's own input is integers.
    for reader in readers:
        if reader.target is DEQUANTIZE:
            return reader
        readers += reader.users if conversions.only_reorders(reader) else []
    return None


def _shorten(last: fx.Node, untouchable: Set[fx.Node]) -> None:
    """Replace a permute, with the views and permutes that lead to it, if fewer permutes will do."""
    chain = [last]
    while conversions.only_reorders(source := chain[0].all_input_nodes[0]):
        if source in untouchable or not _is_static(source):
            break
        chain.insert(0, source)
    for steps in (chain[start:] for start in range(len(chain))):
        source = steps[0].all_input_nodes[0]
        if not _is_static(source) or not (found := chains.shortest(steps)):
            continue
        shape, order = found
        # A permute whose result has another reader would stay.
        own = itertools.takewhile(
            lambda step: step is last or len(step.users) == 1, reversed(steps)
        )
        can_permute = len(shape) <= max(step.meta["val"].dim() for step in steps)
        if len(shape) > 1 and not (can_permute and sum(map(conversions.is_permute, own)) > 1):
            continue
        for op, argument in ((VIEW, shape), (PERMUTE, order)) * (len(shape) > 1):
            source = graphs.add_call(last, op, source, argument)
            graphs.inherit_place(source, last)
        last.target, last.args = VIEW, (source, list(last.meta["val"].shape))
        for step in reversed(steps):
            if not step.users:
                step.graph.erase_node(step)
        return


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
    return all(isinstance(size, int) and size for size in node.meta["val"].shape)
