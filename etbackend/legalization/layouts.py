"""Decides which operators have their channels last, so that the fewest transposes remain.

That is a minimum cut. Convolutions and pools are tied to one side, the host and the operators
that cannot move to the other, and each tensor costs a transpose if its ends are on both.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import networkx
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, quantization
from etbackend.backend import layout as layouts
from etbackend.backend.graph import Node, members
from etbackend.backend.layout import Layout
from etbackend.backend.units import Assume
from etbackend.backend.views import Views, describe
from etbackend.backend.wiring import only_reader
from etbackend.legalization import conversions, costs
from etbackend.legalization.target import Refusals, Target

_FIRST, _LAST = "channels first", "channels last"
_TRANSPOSE = 1 << 48  # Dearer than any number of bytes, which only decide between equal counts.


def to_move(
    program: ExportedProgram, target: Target, planned: Sequence[Node], refusals: Refusals
) -> list[Node]:
    """Return the units that are to have their channels last, in the order of the graph."""
    assert target.layout is not None
    units = [unit for unit in planned if not _has_moved(unit)]
    if not any(unit.channels_last for unit in units):
        return []
    views = Views(stored := programs.stored(program))
    moved: dict[fx.Node, object] = {}
    for body in graphs.bodies(program.graph_module):
        moved |= target.check(body.graph, views, Assume.MOVED)
    free = [u for u in units if isinstance(m := moved[u.fx], Node) and members(m) == members(u)]
    # What the host quantizes may be in either layout too.
    free += [views.node(node) for node in refusals if _can_move_on_host(node, views, target.layout)]
    sides: dict[fx.Node, Hashable] = {node: unit for unit in free for node in members(unit)}
    sides |= {node: _LAST for unit in units if unit.channels_last for node in members(unit)}
    moves = {n: u.fx for u in units if conversions.only_reorders(u.fx) for n in members(u)}
    moves |= {node: node for node in refusals if conversions.only_reorders(node)}

    ends: dict[fx.Node, set[Hashable]] = defaultdict(set)
    for value, node, is_reader in _ends(program):
        source = quantization.integers_read(value)
        if source in stored and not stored[source].is_state:
            continue
        if node in moves:
            ends[value].update(_side_of_move(moves[node], is_reader))
        else:
            ends[value].add(sides.get(node, _FIRST))
    # A mean over an image is a pool by another name, which chips also do best in NHWC.
    leaning = [unit for unit in free if unit.op == "aten.mean.dim" and _pools(unit)]
    chosen = _on_the_last_side(ends, [sides[unit.fx] for unit in leaning])
    found = [unit for unit in {*units, *free} if sides.get(unit.fx) in chosen]
    place = {node: n for n, node in enumerate(graphs.host_nodes(program.graph_module))}
    return sorted(found, key=lambda unit: place[unit.operators[-1].fx])


def _has_moved(unit: Node) -> bool:
    return any(map(conversions.is_permute, unit.absorbed))


def _can_move_on_host(node: fx.Node, views: Views, layout: Layout) -> bool:
    is_plain = quantization.is_per_tensor(node) and len(node.all_input_nodes) == 1
    return is_plain and layout.move(views.node(node)) is not None


def _ends(program: ExportedProgram) -> Iterator[tuple[fx.Node, fx.Node, bool]]:
    """Yield each tensor that has channels, with each node that makes it or reads it."""
    for value in graphs.host_nodes(program.graph_module):
        if isinstance(val := value.meta.get("val"), Tensor) and val.dim() >= 3:
            producer = graphs.producer(value)
            operands = [arg.meta.get("val") for arg in producer.all_input_nodes]
            is_reduced = any(isinstance(x, Tensor) and x.dim() > val.dim() for x in operands)
            # A reduction that drops an axis gives an ordinary tensor, as a placeholder does.
            yield value, producer.graph.output_node() if is_reduced else producer, False
            yield from ((value, reader, True) for reader in value.users)


def _pools(mean: Node) -> bool:
    rank = len(mean.inputs[0].shape)
    return rank == 4 and {dim % rank for dim in mean.args["dim"] or ()} == {2, 3}


def _side_of_move(move: fx.Node, is_reader: bool) -> Sequence[str]:
    """A permute takes in any transpose beside it, also beyond views, and two kinds may cancel."""
    if conversions.is_view(move):
        node = move
        while node and (conversions.is_view(node) or quantization.is_per_tensor(node)):
            node = only_reader(node) if is_reader else node.all_input_nodes[0]  # type: ignore[assignment]
        return [] if node and conversions.is_permute(node) else [_FIRST]
    order = conversions.order_of(move)
    last = layouts.last(len(order))
    if order == last:
        return [_LAST] if is_reader else [_FIRST]
    if order == layouts.inverse(last):
        return [_FIRST] if is_reader else [_LAST]
    return []


def _on_the_last_side(
    ends: dict[fx.Node, set[Hashable]], leaning: Sequence[Hashable]
) -> set[Hashable]:
    """Return what gets its channels last: of the minimum cuts, the one that moves the least."""
    network = networkx.DiGraph()
    network.add_nodes_from((_FIRST, _LAST))
    network.add_edges_from(((side, _LAST) for side in leaning if side != _LAST), capacity=2)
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
