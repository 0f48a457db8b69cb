"""Decides which operators have their channels last, so that the fewest transposes remain.

That is a minimum cut. Convolutions and pools are tied to one side, the host and the operators
that cannot move to the other, and each tensor costs a transpose if its ends are on both.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import networkx
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import costs, graphs, quantization, tensors, traits
from etbackend.backend.graph import Node, members
from etbackend.backend.views import describe
from etbackend.forms import transposes
from etbackend.forms.form import Choices
from etbackend.forms.rank import only_reorders
from etbackend.forms.worklist import Worklist

_FIRST, _LAST = "channels first", "channels last"
_TRANSPOSE = 1 << 48  # Dearer than any number of bytes, which only decide between equal counts.


def choose(choices: Choices, work: Worklist) -> list[Node]:
    """Return the units that are to have their channels last."""
    # What the host quantizes may be in either layout too.
    sides: dict[fx.Node, Hashable] = {n: n for n in choices.refusals if work.commutes(n)}
    sides |= {node: unit for unit in choices.optional for node in members(unit)}
    sides |= {node: _LAST for unit in choices.required for node in members(unit)}
    moves = {n: u.fx for u in choices.units if only_reorders(u.fx) for n in members(u)}
    moves |= {node: node for node in choices.refusals if only_reorders(node)}

    ends: dict[fx.Node, set[Hashable]] = defaultdict(set)
    for value, node, is_reader in _ends(work.program):
        if quantization.integers_read(value) in work.constants:
            continue
        if node in moves and node not in sides:
            ends[value].update(_side_of_move(moves[node], is_reader, work))
        else:
            ends[value].add(sides.get(node, _FIRST))
    # A mean over an image is a pool by another name, which chips also do best in NHWC.
    leaning = [unit for unit in choices.optional if unit.op == "aten.mean.dim" and _pools(unit)]
    chosen = _on_the_last_side(ends, leaning)
    return [*choices.required, *(unit for unit in choices.optional if unit in chosen)]


def _ends(program: ExportedProgram) -> Iterator[tuple[fx.Node, fx.Node, bool]]:
    """Yield each tensor that has channels, with each node that makes it or reads it."""
    for value in graphs.host_nodes(program.graph_module):
        if isinstance(val := value.meta.get("val"), Tensor) and val.dim() >= 3:
            producer = graphs.producer(value)
            operands = [arg.meta.get("val") for arg in producer.all_input_nodes]
            drops_axes = any(isinstance(x, Tensor) and x.dim() > val.dim() for x in operands)
            # A reduction that drops an axis gives an ordinary tensor, as a placeholder does.
            is_reduced = drops_axes and not traits.has(producer, traits.Trait.RESHAPE)
            yield value, producer.graph.output_node() if is_reduced else producer, False
            yield from ((value, reader, True) for reader in value.users)


def _pools(mean: Node) -> bool:
    rank = len(mean.inputs[0].shape)
    return rank == 4 and {dim % rank for dim in mean.args["dim"] or ()} == {2, 3}


def _side_of_move(move: fx.Node, is_reader: bool, work: Worklist) -> Sequence[str]:
    """A permute takes in any transpose beside it, also beyond views, and two kinds may cancel."""
    if move.target is graphs.VIEW:
        if is_reader and transposes.layer_after(move, work):
            return []  # The layer's weight takes it in.
        node: fx.Node | None = move
        while node and node.target is graphs.VIEW:
            node = work.only_reader(node) if is_reader else work.previous(node)
        return [] if node and node.target is graphs.PERMUTE else [_FIRST]
    order = graphs.order_of(move)
    last = transposes.channels_last(len(order))
    if order == last:
        return [_LAST] if is_reader else [_FIRST]
    if order == tensors.inverse(last):
        return [_FIRST] if is_reader else [_LAST]
    return []


def _on_the_last_side(
    ends: dict[fx.Node, set[Hashable]], leaning: Sequence[Hashable]
) -> set[Hashable]:
    """Return what gets its channels last: of the minimum cuts, the one that moves the least."""
    network = networkx.DiGraph()
    network.add_nodes_from((_FIRST, _LAST))
    network.add_edges_from(((side, _LAST) for side in leaning), capacity=2)
    for value, sides in ends.items():
        if len(sides) > 1:  # An edge without a capacity cannot be cut.
            network.add_edge((value, "in"), (value, "out"), capacity=_cost(value))
            network.add_edges_from((side, (value, "in")) for side in sides)
            network.add_edges_from(((value, "out"), side) for side in sides)
    return networkx.minimum_cut(network, _FIRST, _LAST)[1][1]


def _cost(value: fx.Node) -> int:
    _, channels, *plane = describe("", value.meta["val"]).shape
    is_a_view = channels == 1 or set(plane) == {1}
    return 1 if is_a_view else _TRANSPOSE + costs.nbytes(value)
