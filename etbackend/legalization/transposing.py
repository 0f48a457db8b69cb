"""Gives a backend its channels last: wraps operators in transposes, and cancels those."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs, quantization
from etbackend.backend import layout as layouts
from etbackend.backend.graph import Node
from etbackend.backend.layout import Move, Order
from etbackend.backend.operators import bind_node
from etbackend.backend.units import Assume
from etbackend.backend.views import Views, describe
from etbackend.legalization import conversions, editing, transposes
from etbackend.legalization.constants import Constants
from etbackend.legalization.layouts import to_move
from etbackend.legalization.target import Target
from etbackend.legalization.weights import Weights


def move_channels(
    program: ExportedProgram, target: Target, constants: Constants
) -> ExportedProgram:
    """Return a copy with the layouts that `target` wants.

    What the backend then turns down, as `keep` may, is left as it was in the next attempt.
    """
    assert target.layout is not None
    staying: set[fx.Node] = set()
    while True:
        copy = programs.copy_program(program)
        both = (graphs.host_nodes(each.graph_module) for each in (copy, program))
        originals = dict(zip(*both, strict=True))
        planned, refusals = target.units(copy, Assume.EITHER)
        for node, refusal in refusals.items():
            if target.layout.is_spatial(graphs.op_name(node)):
                meta.leave_unmoved(node, refusal)
        units = to_move(
            copy, target, [u for u in planned if originals[u.fx] not in staying], refusals
        )
        if not units:
            return copy
        views = Views(programs.stored(copy))
        nodes = [part.fx for unit in units for part in unit.operators]
        moves = {node: move for node in nodes if (move := target.layout.move(views.node(node)))}
        mover = _Mover(copy, Weights(copy, constants, "_nhwc"), moves)
        for unit in units:
            mover.move(unit)
        mover.editor.finish()
        transposes.minimize(copy, target, mover.weights, mover.own_permutes)
        programs.drop_unread(copy)
        programs.restore_invariants(copy)
        _, refusals = target.units(copy, Assume.NOTHING)
        refused = {
            n: refusals[n] for n in nodes if n in refusals and not quantization.is_conversion(n)
        }
        if not refused:
            return copy
        for node, refusal in refused.items():
            staying.add(originals[node])
            meta.leave_unmoved(originals[node], refusal)


class _Mover:
    def __init__(
        self, program: ExportedProgram, weights: Weights, moves: Mapping[fx.Node, Move]
    ) -> None:
        self.editor, self.weights = editing.Editor(program.graph_module), weights
        self.own_permutes: set[fx.Node] = set()
        """Those that belong to a convolution or a pool."""
        self._moves = moves

    def move(self, unit: Node) -> None:
        """Transpose what enters and leaves a unit. For an integer one, those are its integers."""
        last = unit.operators[-1].fx
        quantizes = [node for node in unit.absorbed if node > last]
        ends = [r for r in graphs.tensor_results(last) if set(r.users).difference(quantizes)]
        stand_ins = [_stand_in(end) for end in (*ends, *quantizes)]
        ready: dict[fx.Node, fx.Node] = {}
        for part in unit.operators:
            self._move_operator(part.fx, unit, ready)
        for node in quantizes:
            graphs.retrace(node)
        back = layouts.inverse(self._moves[last].results)
        for stand_in in stand_ins:
            self.editor.swap(stand_in, _permute(stand_in, stand_in.all_input_nodes[0], back, last))

    def _move_operator(self, node: fx.Node, unit: Node, ready: dict[fx.Node, fx.Node]) -> None:
        move, args = self._moves[node], bind_node(node)

        def operand(given: Any, order: Order) -> Any:
            if isinstance(given, list | tuple):
                return [operand(item, order) for item in given]
            if given not in ready:
                ready[given] = self._operand(given, order, node, unit.absorbed)
            if not move.is_spatial:
                return ready[given]
            self.own_permutes.add(
                back := _permute(node, ready[given], layouts.inverse(order), node)
            )
            return back

        for name, order in move.operands.items():
            graphs.set_argument(node, name, operand(args[name], order))
        for name, value in move.arguments.items():
            graphs.set_argument(node, name, value)
        graphs.retrace(node)
        for result in graphs.tensor_results(node):
            if move.is_spatial and result.users:
                result = graphs.pass_through(result, conversions.PERMUTE, list(move.results))
                graphs.inherit_place(result, node)
                self.own_permutes.add(result)
            ready[result] = result

    def _operand(
        self, given: fx.Node, order: Order, reader: fx.Node, absorbed: Sequence[fx.Node]
    ) -> fx.Node:
        if layouts.is_alike_everywhere(describe("", given.meta["val"]), order):
            return given
        if given not in absorbed or self.weights.holds(given):
            return self._transposed(given, order, reader)
        steps = quantization.dynamic_steps(given) or [given]
        source = steps[0].all_input_nodes[0]
        moved = self._transposed(source, order, steps[0])
        for step in steps:
            step.replace_input_with(source, moved)
            graphs.retrace(step)
        return given

    def _transposed(self, node: fx.Node, order: Order, reader: fx.Node) -> fx.Node:
        shape = list(node.meta["val"].shape)
        if len(shape) < len(order):
            shape = [1] * (len(order) - len(shape)) + shape
            stored = self.weights.holds(node) and self.weights.reshaped(node, shape, reader)
            node = stored or graphs.add_call(reader, conversions.VIEW, node, shape)
            graphs.inherit_place(node, reader)
        stored = self.weights.holds(node) and self.weights.permuted(node, order, reader)
        return stored or _permute(reader, node, order, reader)


def _stand_in(result: fx.Node) -> fx.Node:
    """Return a node that has the readers of `result`, and remembers how it was laid out."""
    readers = list(result.users)
    with result.graph.inserting_after(result):
        stand_in = result.graph.call_function(graphs.CLONE, (result,))
    stand_in.meta["val"] = result.meta["val"]
    for reader in readers:
        reader.replace_input_with(result, stand_in)
    return stand_in


def _permute(before: fx.Node, source: fx.Node, order: Order, origin: fx.Node) -> fx.Node:
    node = graphs.add_call(before, conversions.PERMUTE, source, list(order))
    graphs.inherit_place(node, origin)
    return node
