"""Q/DQ propagation: brings each quantize and dequantize up to its operator, changing no number.

A quantizer sees the model before `to_edge`, and need not annotate what only moves elements. Rules
and other forms add such moves too. Each that the chip takes in integers gets a dequantize before
it and a quantize after it, at the scale of its neighbour.
"""

from torch import fx

from etbackend._compat import exir
from etbackend._ir import binding, editing, graphs, meta, quantization, traits
from etbackend._ir.traits import Trait
from etbackend.backend.rules import Rules
from etbackend.forms import weights
from etbackend.forms.worklist import Worklist

_OPS = exir.edge_ops.quantized_decomposed
QUANTIZE, DEQUANTIZE = _OPS.quantize_per_tensor.default, _OPS.dequantize_per_tensor.default
_REARRANGING = Trait.RESHAPE | Trait.TRANSPOSE


def keeps_its_integers(node: fx.Node) -> bool:
    """Whether it only moves them, or pads them with 0, for which every scale has an integer."""
    if traits.has(node, Trait.PAD):
        return not binding.arguments(node)["value"]
    return traits.has(node, Trait.MOVEMENT)


def reading_integers(module: fx.GraphModule) -> set[fx.Node]:
    """Return the operators that read a dequantize, directly or through what only moves elements."""
    carriers, found = set[fx.Node](), set[fx.Node]()
    for node in graphs.host_nodes(module):
        if quantization.is_dequantize(node):
            carriers.add(node)
        elif not carriers.isdisjoint(node.all_input_nodes) and not quantization.is_conversion(node):
            found.add(node)
            if graphs.is_getitem(node) or keeps_its_integers(node):
                carriers.add(node)
    return found


def commutes(conversion: fx.Node) -> bool:
    """Whether it has one scale. The quantize of a move that requantizes must stay with that."""
    if conversion.target is not QUANTIZE:
        return conversion.target is DEQUANTIZE
    move = conversion.all_input_nodes[0]
    before = move.all_input_nodes[0] if traits.has(move, _REARRANGING) else move
    return before is move or before.target is not DEQUANTIZE or _undoes(conversion, before)


def fold_into_weight(dequantize: fx.Node, work: Worklist) -> None:
    """Store an integer weight in the shape and the order in which an operator reads it."""
    if not weights.is_dequantized_weight(dequantize, work):
        return
    for move in [user for user in dequantize.users if traits.has(user, _REARRANGING)]:
        if move in work.made or (work.folds_weights and _leads_to_the_chip(move, work)):
            if traits.has(move, Trait.RESHAPE):
                change = graphs.VIEW, list(move.meta["val"].shape)
            else:
                change = graphs.PERMUTE, list(graphs.order_of(move))
            if folded := weights.fold(dequantize, move, work, *change):
                work.replace(move, folded)


def cancel_round_trip(quantize: fx.Node, work: Worklist) -> None:
    """Drop a quantize that undoes a dequantize, or that repeats another."""
    if quantize.target is not QUANTIZE:
        return
    dequantize = quantize.all_input_nodes[0]
    if not _undoes(quantize, dequantize):
        work.share(quantize)
    elif editing.can_bypass(quantize, dequantize.all_input_nodes[0]):
        work.replace(quantize, dequantize.all_input_nodes[0])


def propagate(conversion: fx.Node, declared: Rules, work: Worklist) -> None:
    """Carry a dequantize's scale past the moves after it, or a quantize's past the one before."""

    def may_pass(move: fx.Node) -> bool:
        if move in work.made or move in work.enclosed:
            return move in work.enclosed
        return keeps_its_integers(move) and _is_taken_in_integers(move, declared, work)

    if conversion.target is DEQUANTIZE:
        for move in list(filter(may_pass, conversion.users)):
            for result in graphs.tensor_results(move):
                if not all(map(quantization.is_quantize, result.users)):
                    _add_round_trip(result, conversion, list(result.users), work)
    elif conversion.target is QUANTIZE:
        if may_pass(move := conversion.all_input_nodes[0]):
            _quantize_earlier(move, work)
    elif steps := quantization.dynamic_steps(conversion):
        for move in [user for user in conversion.users if user in work.enclosed]:
            _quantize_later(steps, move, work)


def finish(declared: Rules, work: Worklist) -> None:
    """Make each unit's conversions its own, and then see to what the chip still refuses."""
    module = work.program.graph_module
    _separate(module)
    operators = graphs.operators(module)
    fused = filter(_is_fused_clamp, operators)
    clamps = [node for node in fused if _is_taken_in_integers(node, declared, work)]
    moves = [node for node in operators if node in work.disposable and _is_wrapped_move(node)]
    refusals = work.target.refusals(work.program) if clamps or moves else {}
    for clamp in filter(refusals.__contains__, clamps):
        _quantize_earlier(clamp, work)  # No pattern takes it with its layer.
    if not work.changed:
        for move in filter(refusals.__contains__, moves):
            meta.leave_in_float(move, refusals[move].reason)
            _move_the_integers_themselves(move)


def _undoes(second: fx.Node | None, first: fx.Node) -> bool:
    """Whether a quantize gives back the very integers that a dequantize read."""
    if second is None or (first.target, second.target) != (DEQUANTIZE, QUANTIZE):
        return False
    return first.args[1:] == second.args[1:]


def _is_taken_in_integers(node: fx.Node, declared: Rules, work: Worklist) -> bool:
    is_free = node not in work.fixed and not meta.why_in_float(node)
    return is_free and declared.takes_integers(graphs.op_name(node))


def _leads_to_the_chip(node: fx.Node, work: Worklist) -> bool:
    if not traits.has(node, _REARRANGING):
        return work.target.declares(graphs.op_name(node))
    return node not in work.fixed and any(_leads_to_the_chip(user, work) for user in node.users)


def _is_fused_clamp(node: fx.Node) -> bool:
    return traits.has(node, Trait.CLAMP) and not quantization.is_dequantize(node.all_input_nodes[0])


def _is_wrapped_move(node: fx.Node) -> bool:
    is_move = traits.has(node, _REARRANGING)
    return is_move and _undoes(graphs.only_reader(node), node.all_input_nodes[0])


def _add_round_trip(value: fx.Node, like: fx.Node, readers: list[fx.Node], work: Worklist) -> None:
    """Give `readers` the value after a quantize and a dequantize with the parameters of `like`."""
    result = value
    for op in (QUANTIZE, DEQUANTIZE):
        kwargs = like.kwargs if op is like.target else {}
        result = graphs.add_call(graphs.place_after(result), op, result, *like.args[1:], **kwargs)
        graphs.inherit_place(result, like)
    for reader in readers:
        reader.replace_input_with(value, result)
    work.touch(result)


def _quantize_earlier(node: fx.Node, work: Worklist) -> None:
    """Rounding before a move or a clamp, at the scale of its result, gives the same integers."""
    source, quantize = node.all_input_nodes[0], graphs.only_reader(node)
    if not quantize or quantize.target is not QUANTIZE or quantization.is_conversion(source):
        return
    if node in work.enclosed or (len(source.users) == 1 and _comes_from_integers(source)):
        _add_round_trip(source, quantize, [node], work)


def _comes_from_integers(node: fx.Node) -> bool:
    """Whether it is computed from dequantized values, and has not been quantized since."""
    waiting, seen = [node], {node}
    for each in waiting:
        if quantization.is_dequantize(each):
            return True
        if not quantization.is_conversion(each):
            waiting += set(each.all_input_nodes) - seen
            seen.update(each.all_input_nodes)
    return False


def _quantize_later(steps: list[fx.Node], move: fx.Node, work: Worklist) -> None:
    """Put a move ahead of the steps that quantize its operand at a scale chosen on each call."""
    source = steps[0].all_input_nodes[0]
    move.replace_all_uses_with(steps[-1])
    move.update_arg(0, source)
    steps[0].prepend(move)
    for step in steps:
        step.replace_input_with(source, move)
        graphs.retrace(step)
    work.enclosed.remove(move)
    work.touch(move)


def _move_the_integers_themselves(move: fx.Node) -> None:
    """The host has no need to dequantize what it only moves."""
    dequantize, (quantize,) = move.all_input_nodes[0], move.users
    move.update_arg(0, dequantize.args[0])
    graphs.retrace(move)
    quantize.replace_all_uses_with(move)
    editing.erase_unread(quantize)
    editing.erase_unread(dequantize)


def _separate(module: fx.GraphModule) -> None:
    """Give each reader its own dequantize, and its own choice of a dynamic scale."""
    for node in filter(quantization.is_dequantize, graphs.operators(module)):
        for dequantize in graphs.copy_for_each_reader(node):
            steps = quantization.dynamic_steps(dequantize)
            if steps and len(steps[1].users) > 1:
                _copy_dynamic_steps(*steps)


def _copy_dynamic_steps(choose: fx.Node, quantize: fx.Node, dequantize: fx.Node) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    with dequantize.graph.inserting_before(dequantize):
        for node in (choose, *choose.users, quantize):
            copies[node] = dequantize.graph.node_copy(node, lambda arg: copies.get(arg, arg))
    for old in copies.keys() & set(dequantize.all_input_nodes):
        dequantize.replace_input_with(old, copies[old])
