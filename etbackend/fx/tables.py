"""Store a quantized table once when several nodes read slices of it."""

import functools
import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from etbackend._ir.quantization import PER_CHANNEL, PER_TENSOR, is_quantize, operator_name
from etbackend.fx.attributes import add_tensor, fetch, install, read_before, tensor_reads
from etbackend.fx.matching import has_values
from etbackend.fx.quantized import SLICES, apply_to, dequantizers, stored

_CODES = re.compile(r"(.+)_quantized(?:_\d+)?$|_frozen_param\d+$")


@dataclass
class Piece:
    """A stored quantized tensor, as the rows from `start` on of a table."""

    source: str | None
    nodes: list[Node]  # Its dequantize nodes.
    # By argument position: the codes, and the scales and zero points if there is one per row.
    tensors: dict[int, Tensor]
    start: int = 0

    @property
    def rows(self) -> int:
        return len(self.tensors[0])

    @functools.cached_property
    def heads(self) -> dict[tuple[int, ...], list[int]]:
        """The rows, indexed by their first few codes, starting with row 0."""
        heads: dict[tuple[int, ...], list[int]] = {}
        for row, head in enumerate(self.tensors[0].flatten(1)[:, :8].tolist()):
            heads.setdefault(tuple(head), []).append(row)
        return heads


def source_name(target: str) -> str | None:
    """Return "w" for "w_quantized" or "w_quantized_1"."""
    match = _CODES.match(target)
    return match[1] if match else None


def find_tables(module: GraphModule) -> list[list[Piece]]:
    """Return each set of quantized tensors that are overlapping rows of one table, on one grid."""
    groups: dict[str, list[Piece]] = {}
    for target, reads in tensor_reads(module).items():
        piece = _piece(module, reads) if _CODES.match(target) else None
        if piece is not None:
            layout = [(at, t.dtype, t.shape[1:]) for at, t in piece.tensors.items()]
            key = repr((layout, _literals(piece.nodes[0])))
            groups.setdefault(key, []).append(piece)
    return [table for pieces in groups.values() for table in _overlapping(pieces)]


def _literals(node: Node) -> list[object]:
    return [node.target, node.kwargs, *(a for a in node.args if not isinstance(a, Node))]


def _piece(module: GraphModule, reads: list[Node]) -> Piece | None:
    nodes = dequantizers(reads)
    if not nodes or len(nodes) != sum(len(read.users) for read in reads):
        return None
    first = nodes[0]
    grids = {repr([_literals(n), [read.target for read in n.all_input_nodes]]) for n in nodes}
    per_row = operator_name(first) == PER_CHANNEL and first.args[3] == 0
    per_tensor = operator_name(first) == PER_TENSOR and len(first.all_input_nodes) == 1
    if len(grids) > 1 or not (per_row or per_tensor):
        return None
    tensors = {at: t for at, a in enumerate(first.args) if (t := stored(module, a)) is not None}
    if not has_values(tensors[0]) or tensors[0].ndim < 2:
        return None
    return Piece(source_name(str(reads[0].target)), nodes, tensors)


def _overlapping(pieces: list[Piece]) -> list[list[Piece]]:
    tables = []
    waiting = sorted(pieces, key=lambda piece: -piece.rows)
    while waiting:
        table = [waiting.pop(0)]
        for member in table:  # It grows as pieces join.
            for piece in list(waiting):
                offset = _offset(member, piece)
                if offset is None:
                    continue
                piece.start = member.start + offset
                if all(_agree(other, piece, piece.start - other.start) for other in table):
                    table.append(piece)
                    waiting = [other for other in waiting if other is not piece]
                else:
                    piece.start = 0
        if len(table) > 1:
            tables.append(table)
    return tables


def _offset(base: Piece, piece: Piece) -> int | None:
    """Return the row of `base` at which `piece` starts, which is negative if it starts earlier."""
    for sign, first, second in ((1, base, piece), (-1, piece, base)):
        for row in first.heads.get(next(iter(second.heads)), ()):
            if row == 0 and base.rows == piece.rows and base.source != piece.source:
                continue  # Equal weights of two layers keep their own names.
            shared = second.tensors[0][: first.rows - row]
            # Unrelated tensors can have a row of zeros in common.
            if _agree(first, second, row) and shared.min() != shared.max():
                return sign * row
    return None


def _agree(base: Piece, piece: Piece, offset: int) -> bool:
    """Whether the rows in common are identical, when `piece` starts `offset` rows into `base`."""
    if offset < 0:
        return _agree(piece, base, -offset)
    count = max(0, min(base.rows - offset, piece.rows))
    return all(
        torch.equal(tensor[offset : offset + count], piece.tensors[at][:count])
        for at, tensor in base.tensors.items()
    )


def merge_table(module: GraphModule, pieces: list[Piece]) -> None:
    """Make the pieces' readers dequantize one table and slice the result, in place.

    Slicing the codes instead would let constant folding store each slice again.
    """
    first = min(piece.start for piece in pieces)
    rows = max(piece.start + piece.rows for piece in pieces) - first
    targets = {}
    for at, longest in pieces[0].tensors.items():
        whole = longest
        if len(whole) < rows:
            whole = longest.new_empty(rows, *longest.shape[1:])
            for piece in pieces:
                whole.narrow(0, piece.start - first, piece.rows).copy_(piece.tensors[at])
        targets[at] = _store(module, pieces, at, whole)

    for piece in pieces:
        for node in piece.nodes:
            replaced = node.all_input_nodes
            for at, target in targets.items():
                node.update_arg(at, read_before(node, target))
            for read in replaced:
                if not read.users:
                    module.graph.erase_node(read)
            if piece.rows < rows:
                _slice_after(node, piece.start - first, piece.rows)


def _store(module: GraphModule, pieces: list[Piece], at: int, whole: Tensor) -> str:
    """Store one of the table's tensors under the plainest name, and return that name."""
    nodes = {node for piece in pieces for node in piece.nodes}
    reads = [node.args[at] for node in nodes]
    names = {str(read.target) for read in reads if isinstance(read, Node)}
    stem = pieces[0].source or ""
    target = min(names, key=lambda name: (not name.startswith(stem), len(name), name))
    if fetch(module, target) is whole:
        return target
    if any(not nodes.issuperset(read.users) for read in tensor_reads(module)[target]):
        return add_tensor(module, target, whole)
    install(module, target, whole)
    return target


def _slice_after(node: Node, start: int, rows: int) -> None:
    users = list(node.users)
    with node.graph.inserting_after(node):
        part = node.graph.call_function(torch.ops.aten.slice.Tensor, (node, 0, start, start + rows))
    part.meta = dict(node.meta)
    node.meta.pop("val", None)
    node.meta.pop("tensor_meta", None)
    for user in users:
        user.replace_input_with(node, part)


def find_unfolded(module: GraphModule) -> dict[Node, str]:
    """Map each quantize node of a parameter that is quantized more than once to that parameter.

    `convert_pt2e(fold_quantize=False)` leaves these.
    """
    found: dict[Node, str] = {}
    for target, reads in tensor_reads(module).items():
        if not isinstance(fetch(module, target), nn.Parameter):
            continue
        parts, nodes = list(reads), []
        for part in parts:
            for user in part.users:
                others = user.all_input_nodes[1:]
                if user.all_input_nodes[0] is part and all(n.op == "get_attr" for n in others):
                    if is_quantize(user):
                        nodes.append(user)
                    elif operator_name(user) in SLICES:
                        parts.append(user)
        if len(nodes) > 1:
            found.update(dict.fromkeys(nodes, target))
    return found


def fold_quantize(module: GraphModule, node: Node, target: str) -> None:
    """Replace one of the nodes from `find_unfolded` with its value, in place."""
    chain = [node]
    while chain[-1].op != "get_attr":
        chain.append(chain[-1].all_input_nodes[0])
    value = fetch(module, target).detach()
    for step in reversed(chain[:-1]):
        value = apply_to(module, step, value)
    node.replace_all_uses_with(read_before(node, add_tensor(module, f"{target}_quantized", value)))
    for step in chain:
        if not step.users:
            module.graph.erase_node(step)
